"""Reading conversations, in any of their usual layouts, as the messages that a chat template takes."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from data_loader.readers import Record, is_empty
from data_loader.sample_data import AREAS, docstrings, split_of
from data_loader.text_loader import text_of
from utils.errors import DataError, format_names, shorten
from utils.text.records import look_up
from utils.types import Json, JsonObject

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
_LISTS_OF_TURNS = ("messages", "conversations", "conversation")


@dataclass
class Conversation:
    messages: list[JsonObject]  # each has a role and a content, and perhaps tool_calls and the like
    place: str  # the file and line, for messages
    tools: list[Json] | None = None
    record: Record | None = field(default=None, repr=False)

    def last_reply(self) -> int | None:
        """The number of its last assistant turn."""
        numbers = [number for number, message in enumerate(self.messages) if message["role"] == "assistant"]
        return max(numbers, default=None)


@dataclass
class Columns:
    """The loader's settings, for files with names of their own."""

    messages: str | None = None
    input: str | None = None
    target: str | None = None


def conversation_of(record: Record, columns: Columns, is_input: bool = False) -> Conversation:
    """An input to predict on needs no answer, and may be a plain `text`."""
    row = record.with_values(dict(record.raw or record))  # texts are neither trimmed nor normalised
    messages = _messages_of(row, columns, is_input)
    if not messages:
        raise DataError(f"{record.place}: the conversation is empty.")
    if messages[0]["role"] != "system":
        messages = _turns(row, "system", "system") + messages
    tools = _list_in(row, "tools")
    return Conversation(messages, record.place, tools or None, record)


def _messages_of(row: Record, columns: Columns, is_input: bool) -> list[JsonObject]:
    for name in [columns.messages] if columns.messages else _LISTS_OF_TURNS:
        if not _is_missing(turns := look_up(row, name)):
            return as_messages(_parsed(turns, list, row.place, name), row.place)

    question = columns.input or "prompt"
    answer = columns.target or "completion"
    if not columns.input and look_up(row, "instruction") is not None:
        question = "instruction"
        answer = columns.target or "output"
    elif is_input and look_up(row, question) is None:
        question = "text"
    if look_up(row, question) is None or (not is_input and look_up(row, answer, missing=...) is ...):
        raise DataError(
            f"{row.place}: found no conversation in the columns {format_names(row)}. It may be under messages or "
            "conversations, prompt and completion, or instruction, input and output. For other names, set "
            "data_loader.args.messages_column, or input_column and target_column."
        )

    messages = _turns(row, question, "user")
    if question == "instruction":
        messages = _alpaca_turns(row, messages)
    return messages + _turns(row, answer, "assistant")


def _alpaca_turns(row: Record, instruction: list[JsonObject]) -> list[JsonObject]:
    """The input follows the instruction after a blank line. `history` holds earlier [question, answer] pairs."""
    turns = []
    for pair in _list_in(row, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(f"{row.place}: 'history' should hold [question, answer] pairs.")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    text = "\n\n".join(message["content"] for message in instruction + _turns(row, "input", "user"))
    return as_messages([*turns, {"role": "user", "content": text}], row.place)


def _turns(row: Record, column: str, role: str) -> list[JsonObject]:
    """A column's text as one turn, or the turns that it lists."""
    value = look_up(row, column)
    if isinstance(value, list):
        return as_messages(value, row.place)
    if _is_missing(value):
        return []
    return [{"role": role, "content": text_of(row.with_values({column: value}), column)}]


def _list_in(row: Record, column: str) -> list[Json]:
    """Empty if the row has none."""
    value = look_up(row, column)
    if _is_missing(value):
        return []
    return _parsed(value, list, row.place, column)


def _is_missing(value: Json) -> bool:
    return is_empty(value) or value != value  # pandas writes NaN


def _parsed(value: Json, kind: type, place: str, name: str) -> Json:
    """A table's cell holds it as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise DataError(f"{place}: {name!r} should be {expected}, or JSON for one, but is {shorten(repr(value))}.")
    return value


def as_messages(turns: list[Json], place: str) -> list[JsonObject]:
    return [_message(turn, f"{place}, turn {number}") for number, turn in enumerate(turns, 1)]


def _message(turn: Json, place: str) -> JsonObject:
    """From {"role", "content"} or ShareGPT's {"from", "value"}. Other keys go to the template as they are."""
    if not isinstance(turn, dict):
        raise DataError(f"{place}: expected an object with a role and a content, got {shorten(repr(turn))}.")
    # Parquet gives each turn every key, and pandas writes NaN for what is missing.
    message = {key: value for key, value in turn.items() if value is not None and value == value}
    speaker = message.pop("role", None) or message.pop("from", None)
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise DataError(f"{place}: unknown role {shorten(repr(speaker))}. The roles are {format_names(ROLES, 20)}.")

    content = message.pop("content") if "content" in message else message.pop("value", None)
    if speaker == "function_call":
        is_list = isinstance(content, list) or str(content).lstrip().startswith("[")
        functions = _parsed(content, list, place, "value") if is_list else [content]
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        content = None
    if call := message.pop("function_call", None):  # OpenAI's older form
        message["tool_calls"] = [{"type": "function", "function": call}]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_tool_call(call, place) for call in _parsed(calls, list, place, "tool_calls")]
    elif content is None:
        raise DataError(f"{place}: it has no content.")
    return {"role": role, "content": _text(content, role, place), **message}


def _tool_call(call: Json, place: str) -> JsonObject:
    """Templates take the arguments as an object, where OpenAI's files have them as JSON."""
    call = _parsed(call, dict, place, "tool_calls")
    function = _parsed(call.get("function", call), dict, place, "function")
    if isinstance(function.get("arguments"), str):
        function = function | {"arguments": _parsed(function["arguments"] or "{}", dict, place, "arguments")}
    if "function" in call:
        return call | {"function": function}
    return function


def _text(content: Json, role: str, place: str) -> str:
    if content is None:
        return ""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(str(part.get("text") or "") for part in content)
    if isinstance(content, dict | list) and role == "tool":
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, dict | list | bytes):
        raise DataError(f"{place}: its content should be text, but is {shorten(repr(content))}.")
    return str(content)


def sample_chat(folder: Path) -> None:
    """sample://chat: the user describes a function, and asks for its name and then for its area."""
    rows: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    seen = set()
    for area, modules in AREAS.items():
        for name, text in docstrings(modules.split()):
            sentence = text.partition(". ")[0].rstrip(".") + "."
            if not name.islower() or name.startswith("_") or len(sentence) > 60 or sentence in seen:
                continue
            seen.add(sentence)
            messages = [
                {"role": "user", "content": f"Name this function: {sentence}"},
                {"role": "assistant", "content": f"Call it `{name}`."},
                {"role": "user", "content": "And its area?"},
                {"role": "assistant", "content": f"It is about {area}."},
            ]
            rows[split_of(sentence)].append(json.dumps({"messages": messages}) + "\n")
    for split, lines in rows.items():
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
