"""A tokenizer's chat template: writing messages with it, and what trials show of how it opens and ends a turn."""

import contextlib
import datetime
import inspect
import json
import re

from options.tokens.special import end_token_id
from recipes.generation.conversations import Conversation
from recipes.generation.turns import Arguments, function_of, unknown_key, with_function
from utils.errors import ConfigError, DataError, one_line
from utils.log import log
from utils.pretrained import Tokenizer
from utils.types import JsonObject

# For a model that has none. It needs no new tokens.
DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% if tools %}Tools:\n{{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token or sep_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
MAX_CHARACTERS = 2**22  # in what the template writes, as a tokenizer needs a hundred bytes or more for each
QUESTION = {"role": "user", "content": "QUESTION"}

_ANSWER = {"role": "assistant", "content": "ANSWER"}
_FUNCTION = {"name": "FUNCTION", "arguments": {"KEY": "VALUE"}}
_CALL = _ANSWER | {"content": "", "tool_calls": [{"id": "123456789", "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "RESULT", "name": "FUNCTION", "tool_call_id": "123456789"}
_SCHEMA = {"type": "object", "properties": {"KEY": {"type": "string", "description": "A key"}}, "required": ["KEY"]}
_TOOL = {"type": "function", "function": {"name": "FUNCTION", "description": "A tool", "parameters": _SCHEMA}}
_ASKS_FOR_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, options: JsonObject | None = None, date: str | None = None) -> None:
        """`options` are for the template. If it writes the day's date, it is told `date`, as in 2030-12-31."""
        if not tokenizer.chat_template:
            tokenizer.chat_template = DEFAULT_TEMPLATE
            log.info('The tokenizer has no chat template, so it gets one with "User:" and "Assistant:" lines.')
        if isinstance(tokenizer.chat_template, dict):
            tokenizer.chat_template = _as_one_template(tokenizer.chat_template)
        if not tokenizer.is_fast:
            raise ConfigError("tokenizer: conversations need a fast one, which says where its tokens are.")
        self.tokenizer = tokenizer
        self.source: str = tokenizer.chat_template
        self.date = None
        if _ASKS_FOR_DATE.search(self.source):
            self.date = date or self._today()
            self.source = _with_date(self.source, self.date)

        # An option must be a name in the template, and none that transformers takes for itself.
        reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self.option_names = set(re.findall(r"\w+", self.source)) - reserved
        self.options = options or {}
        for name in self.options.keys() - self.option_names:
            raise ConfigError(f"data_loader.args.chat_template_kwargs: the chat template has no option {name!r}.")

        self.added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.content.strip()}
        self.own_tokens: set[int] = set()  # the added tokens that it writes in the trials
        self.takes_json_text = False  # as a call's arguments
        try:
            self._study_answers()
        except DataError as error:
            raise ConfigError(str(error)) from None
        self._study_calls()

    def _today(self) -> str:
        """By the clock that templates read."""
        template = "{{ strftime_now('%Y-%m-%d') }}"
        return self.tokenizer.apply_chat_template([QUESTION], chat_template=template, tokenize=False)

    # Writing

    def write(self, conversation: Conversation, messages: list[JsonObject], for_reply: bool = False) -> str:
        """Return the text of `messages`, with the conversation's tools and options."""
        for name in conversation.options.keys() - self.option_names:
            raise unknown_key(conversation.place, name, "in chat_template_kwargs is no option of the chat template")
        try:
            text = self.tokenizer.apply_chat_template(
                list(map(self._as_taken, messages)),
                tools=conversation.tools,
                chat_template=self.source,
                add_generation_prompt=for_reply,
                tokenize=False,
                **self.options | conversation.options,
            )
        except Exception as error:  # a template can fail in any way
            roles = ", ".join(message["role"] for message in messages[:12])
            problem = f"the chat template refuses these turns ({roles}): {one_line(error)}"
            raise DataError(f"{conversation.place}: {problem}") from None
        if len(text) > MAX_CHARACTERS:
            raise DataError(
                f"{conversation.place}: its text has over {MAX_CHARACTERS:,} characters, which is the limit. "
                "Shorten it or its tools, or lower data_loader.args.max_length."
            )
        return text

    def _as_taken(self, message: JsonObject) -> JsonObject:
        """Return the message in the form that this template takes."""
        message = {key: value for key, value in message.items() if key != "weight"}
        if "tool_calls" in message and self.takes_json_text:
            message["tool_calls"] = [with_function(call, arguments=_json_text(call)) for call in message["tool_calls"]]
        return message

    def encode(self, text: str) -> list[int]:
        """The template writes the special tokens itself."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids, and the character at which each ends."""
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]

    def shared_length(self, prompt: str, text: str) -> int:
        """Return how much of a prompt `text` begins with. Half a token, as of <think> and </think>, is no match."""
        shared = common_length(prompt, text)
        if shared == len(prompt):
            return shared
        return max((end for end in self.tokenize(prompt)[1] if end <= shared), default=0)

    # Trials

    def _try(self, *messages: JsonObject, for_reply: bool = False) -> str:
        text = self.write(
            Conversation([], "tokenizer", [_TOOL] if _CALL in messages else None), list(messages), for_reply
        )
        self.own_tokens.update(self._added_in(text))
        return text

    def _added_in(self, text: str) -> list[int]:
        return [token for token in self.encode(text) if token in self.added]

    def _study_answers(self) -> None:
        """Find what comes before an answer, and the tokens that end one."""
        asked = self._try(QUESTION)
        prompt = self._try(QUESTION, for_reply=True)
        answered = self._try(QUESTION, _ANSWER)
        continued = self._try(QUESTION, _ANSWER, QUESTION)
        if "ANSWER" not in answered:
            raise ConfigError("tokenizer: its chat template does not write the assistant's content.")
        start = self.shared_length(prompt, answered)
        self.header = answered[common_length(asked, prompt) : start]
        self.lead = answered[start:].partition("ANSWER")[0]  # such as an empty thinking block

        # A last answer may end with another token than an earlier one, or with none until the next turn opens.
        after = answered.partition("ANSWER")[2]
        last = self._added_in(after)
        earlier = self._added_in(continued.partition("ANSWER")[2].partition("QUESTION")[0])
        shared = last[: common_length(last, earlier)]
        if asked == prompt:  # it always writes its prompt, which may open like any other turn
            shared = shared[:1]
        last, earlier = (shared[-1:], []) if shared else (last[:1], earlier[:1])
        self.closes_turns = bool(last)
        self.end = self.call_end = [*last, *earlier, end_token_id(self.tokenizer)][0]
        # Some close the answer before they close the turn.
        self.tail = after.partition(self.tokenizer.decode(self.end))[0].strip() if len(shared) > 1 else ""
        self.turn_ends = {self.end, end_token_id(self.tokenizer), *earlier}

        # A reply does not stop at one that may also end its reasoning.
        reasoned = ""
        with contextlib.suppress(DataError):
            reasoned = self._try(QUESTION, _ANSWER | {"reasoning_content": "REASONING"})
        inside = self._added_in(reasoned.partition("REASONING")[2].partition("ANSWER")[0])
        self.stops = {self.end, *self.turn_ends.difference(inside)}

    def _study_calls(self) -> None:
        """Find the form in which the template takes a tool call, and the token that ends one."""
        for takes_json_text in (False, True):
            self.takes_json_text = takes_json_text
            with contextlib.suppress(DataError):
                called = self._try(QUESTION, _CALL)
                if "VALUE" in called and "{'KEY'" not in called:
                    break
        else:
            self.takes_json_text = False
            return

        after = self._added_in(called.partition("VALUE")[2])
        if self.closes_turns:
            ends = [token for token in after if token in self.stops] or after[-1:]
        else:  # it is the token that opens the result
            ends = []
            with contextlib.suppress(DataError):
                ends = self._added_in(self._try(QUESTION, _CALL, _RESULT).partition("VALUE")[2])[len(after) :]
        self.call_end = next(iter(ends), self.end)
        self.turn_ends.add(self.call_end)
        self.stops.add(self.call_end)


def common_length(one: str | list[int], other: str | list[int]) -> int:
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def _json_text(call: JsonObject) -> str:
    arguments = function_of(call).get("arguments", {})
    return arguments.text if isinstance(arguments, Arguments) else json.dumps(arguments, ensure_ascii=False)


def _with_date(source: str, date: str) -> str:
    """Return the template with the answer in place of each question for the date."""
    try:
        day = datetime.date.fromisoformat(date)
    except (TypeError, ValueError):
        raise ConfigError("data_loader.args.template_date: expected a date such as 2030-12-31.") from None
    return _ASKS_FOR_DATE.sub(lambda match: f"{match[1]}{day.strftime(match[2])}{match[1]}", source)


def _as_one_template(named: dict[str, str]) -> str:
    """A checkpoint keeps only one. transformers takes "tool_use" for a conversation with tools."""
    if "default" not in named:
        raise ConfigError("tokenizer: none of its chat templates is the default. Set tokenizer.args.chat_template.")
    if "tool_use" not in named:
        return named["default"]
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"
