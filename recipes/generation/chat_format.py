"""A conversation as the tokens of its chat template, and which of them are the assistant's.

Few templates mark the assistant's turns, and many rewrite the earlier ones, so rendering a conversation turn by turn
would give other tokens. It is rendered whole, and then once more with a mark after each message to find the turns.
"""

import bisect
import contextlib
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from options.tokens.special import end_token_id
from recipes.generation.conversations import Conversation
from utils.errors import ConfigError, DataError, one_line
from utils.log import log
from utils.pretrained import Tokenizer
from utils.types import Json, JsonObject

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
_MARK = "xMARKx{}xMARKx"  # letters and digits, which no filter escapes
_ANY_MARK = re.compile(_MARK.format(r"(\d+)"))
_QUESTION = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "ANSWER"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": {"name": "FUNCTION", "arguments": {}}}],
}


@dataclass
class Rendering:
    ids: list[int]
    is_learnt: list[bool]  # for each token
    last_reply: str  # as the template writes it


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            tokenizer.chat_template = DEFAULT_TEMPLATE
            log.info('The tokenizer has no chat template, so it gets one with "User:" and "Assistant:" lines.')
        if isinstance(tokenizer.chat_template, dict):
            tokenizer.chat_template = _as_one_template(tokenizer.chat_template)
        self.tokenizer = tokenizer
        self.unwritten = Counter[str]()  # the kinds of message that the template has passed over
        try:
            self._study_template()
        except DataError as error:
            raise ConfigError(str(error)) from None

    def _study_template(self) -> None:
        """What comes before and after an answer, from trials."""
        trial = Conversation([], "tokenizer")
        asked = self._render(trial, [_QUESTION])
        prompt = self._render(trial, [_QUESTION], for_reply=True)
        answered = self._render(trial, [_QUESTION, _ANSWER])
        continued = self._render(trial, [_QUESTION, _ANSWER, _QUESTION])
        if "ANSWER" not in answered:
            raise ConfigError("tokenizer: its chat template does not write the assistant's content.")

        start = _common_length(prompt, answered)
        self.header = answered[_common_length(asked, prompt) : start]
        self.lead = answered[start:].partition("ANSWER")[0]  # such as an empty thinking block

        last, earlier = (self._first_added_token(text.partition("ANSWER")[2]) for text in (answered, continued))
        if last is None:
            log.warning("The chat template ends an answer with no special token, so the model cannot learn to stop.")
        self.end = end_token_id(self.tokenizer) if last is None else last
        self.stops = {self.end, end_token_id(self.tokenizer)}
        if last is not None and earlier is not None:
            self.stops.add(earlier)

        # Some templates close a tool call with a token of its own.
        self.call_end: int | None = None
        with contextlib.suppress(DataError):
            called = self._render(trial, [_QUESTION, _CALL]).partition("FUNCTION")[2]
            tokens = self._added_tokens(called)
            if tokens and self.stops.isdisjoint(tokens):
                self.call_end = tokens[-1]

    def _added_tokens(self, text: str) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        return [token for token in self.encode(text) if token in added and added[token].content.strip()]

    def _first_added_token(self, text: str) -> int | None:
        return next(iter(self._added_tokens(text)), None)

    def encode(self, text: str) -> list[int]:
        """The template writes the special tokens itself."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _render(self, conversation: Conversation, messages: list[JsonObject], for_reply: bool = False) -> str:
        options: dict[str, Json] = {"tools": conversation.tools, "add_generation_prompt": for_reply}
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template can fail in any way
            roles = ", ".join(message["role"] for message in messages[:12])
            problem = f"the chat template refuses these turns ({roles}): {one_line(error)}"
            raise DataError(f"{conversation.place}: {problem}") from None

    # Training

    def render(self, conversation: Conversation) -> Rendering:
        messages = conversation.messages
        text = self._render(conversation, messages)
        ids, token_ends = self._tokenize(text)
        # Equal messages get one mark, as a template may compare them.
        marks = [messages.index(message) for message in messages]
        marked = list(map(_with_mark, messages, marks))
        content_ends = _find_marks(self._render(conversation, marked), text, marks)
        self._note_unwritten(messages, text, content_ends)

        rendering = Rendering(ids, [False] * len(ids), "")
        done = 0  # characters, to the end of the last turn that was found
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                done = max(done, content_ends.get(number, 0))
                continue
            start = self._start_of_turn(conversation, marked[:number], text, content_ends, done)
            content_end = max(start, content_ends.get(number, 0))
            limit = min((end for end in content_ends.values() if end > content_end), default=len(text))

            # A token belongs to the turn if any of its characters does. An end token inside the content ends nothing.
            first = bisect.bisect_right(token_ends, start)
            after_content = bisect.bisect_right(token_ends, content_end)
            stop = self._end_of_turn(message, ids, range(after_content, bisect.bisect_right(token_ends, limit)))
            after = after_content if stop is None else stop + 1
            if after <= first and (message["content"].strip() or message.get("tool_calls")):
                self.unwritten["assistant turns"] += 1
            rendering.is_learnt[first:after] = [True] * (after - first)
            reply_end = content_end if stop is None else max(content_end, token_ends[stop - 1])
            rendering.last_reply = text[start:reply_end].strip().removeprefix(self.lead.strip()).strip()
            done = max(start, token_ends[after - 1])
        rendering.is_learnt[0] = False  # nothing comes before it to predict it from
        return rendering

    def _end_of_turn(self, message: JsonObject, ids: list[int], places: range) -> int | None:
        """Which of `places`, between this turn's content and the next one's, holds its last token."""
        end = None
        for place in places:
            if ids[place] in self.stops:
                return place if end is None else end
            if ids[place] == self.call_end and message.get("tool_calls"):
                end = place
        return end

    def _tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and the character at which each ends."""
        if not self.tokenizer.is_fast:
            raise ConfigError("tokenizer: conversations need a fast one, which says where its tokens are.")
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]

    def _start_of_turn(
        self, conversation: Conversation, earlier: list[JsonObject], text: str, content_ends: dict[int, int], done: int
    ) -> int:
        """Where the prompt for this turn would end. `earlier` are the marked messages before it."""
        previous = len(earlier) - 1
        if previous in content_ends and earlier[-1]["role"] != "assistant":
            prompt = self._render(conversation, earlier, for_reply=True)
            after_content = _ANY_MARK.split(prompt)[-1]
            start = content_ends[previous]
            shared = _common_length(after_content, text[start : start + len(after_content)])
            if shared < len(after_content):  # the prompt goes on, as with <think>, and half a token is no match
                shared = max((end for end in self._tokenize(after_content)[1] if end <= shared), default=0)
            return start + shared

        # It opens the conversation, follows another of the assistant's, or follows a message with no text.
        header = text.find(self.header, done)
        if header < 0 or not self.header:
            raise DataError(
                f"{conversation.place}: cannot tell where the chat template begins turn {len(earlier) + 1}. "
                "Put a user's turn with some text before it."
            )
        return header + len(self.header)

    def _note_unwritten(self, messages: list[JsonObject], text: str, content_ends: dict[int, int]) -> None:
        for number, message in enumerate(messages):
            is_missing = content_ends and number not in content_ends and message["content"].strip() not in text
            if is_missing and message["role"] != "assistant":
                self.unwritten[f"{message['role']} turns"] += 1
            for call in message.get("tool_calls", []):
                if str(call.get("function", call).get("name")) not in text:
                    self.unwritten["tool calls"] += 1

        # It is usual to drop the thinking of earlier turns, but not that of the last.
        thought, has_thought, _ = messages[-1]["content"].partition("</think>")
        if has_thought and messages[-1]["role"] == "assistant" and thought.split("<think>")[-1].strip() not in text:
            self.unwritten["thinking blocks of last turns"] += 1

    # Generating

    def prompt(self, conversation: Conversation, turns: int, limit: int) -> tuple[list[int], bool]:
        """The ids that ask for a reply to the first `turns`, and whether they were cut. The oldest turns go first."""
        messages = conversation.messages[:turns]
        system = [message for message in messages[:1] if message["role"] == "system"]
        questions = [number for number, message in enumerate(messages) if message["role"] == "user"]
        for first in [len(system), *questions[1:]]:
            # A last space is tokenized with the reply's first word.
            ids = self.encode(self._render(conversation, system + messages[first:], for_reply=True).rstrip(" "))
            if len(ids) <= limit:
                return ids, first > len(system)
        return ids[-limit:], True


def _with_mark(message: JsonObject, number: int) -> JsonObject:
    """Before any last white space, which the template may trim."""
    content = message["content"]
    kept = content.rstrip()
    if not kept and message["role"] != "user":  # a template may well ask whether those are empty
        return message
    return message | {"content": kept + _MARK.format(number) + content[len(kept) :]}


def _find_marks(marked: str, text: str, marks: list[int]) -> dict[int, int]:
    """Where in `text` each message's content ends. Empty if the marks have changed what the template wrote."""
    pieces = _ANY_MARK.split(marked)  # text, a mark's number, text and so on
    if "".join(pieces[::2]) != text:
        return {}
    places = defaultdict(list)
    length = 0
    for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        places[int(mark)].append(length)

    ends: dict[int, int] = {}
    for mark, found in places.items():
        numbers = [number for number, own in enumerate(marks) if own == mark]
        if len(numbers) == len(found):
            ends |= dict(zip(numbers, found, strict=True))
    return ends


def _as_one_template(named: dict[str, str]) -> str:
    """A checkpoint keeps only one. transformers takes "tool_use" for a conversation with tools."""
    if "default" not in named:
        raise ConfigError("tokenizer: none of its chat templates is the default. Set tokenizer.args.chat_template.")
    if "tool_use" not in named:
        return named["default"]
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"


def _common_length(one: str, other: str) -> int:
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))
