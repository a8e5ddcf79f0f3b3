"""One turn of a conversation, in any of its usual forms, as the message that a chat template takes.

A message has a `role` and a `content`, and perhaps `tool_calls`, `reasoning_content`, and a `weight` of 0 if it is
not to be learnt. Any other key stays on it, for chat_format.py to refuse unless the template reads it.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from data_loader.readers import is_empty
from utils.errors import DataError, format_names, shorten
from utils.text.json_text import parse_json
from utils.text.records import fold
from utils.types import Json, JsonObject

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "bing", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
REASONING = ("reasoning_content", "thinking", "reasoning")
MARKS = ("weight", "loss_weight", "loss", "train", "training", "label", "kto_tag", "masked")  # whether to learn it
HARMLESS = ("id", "index", "name", "tool_call_id", "timestamp", "annotations", "cache_control", "signature")
KNOWN = ("role", "content", "tool_calls", "reasoning_content", "weight", *HARMLESS)  # on a message

_PAIR_ROLES = ROLES | {"input": "user", "output": "assistant"}  # the keys of a whole exchange in one object
_TEXT_PARTS = ("text", "input_text", "output_text")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Arguments(JsonObject):
    """A call's arguments that came as JSON text, which is kept for the templates that take them so."""

    text = ""


@dataclass
class TurnReader:
    ignored: Collection[str] = ()  # data_loader.args.ignore_keys, in lower case
    is_strict: bool = True  # false for a run that began before unknown keys were refused

    def messages(self, turns: list[Json], place: str) -> list[JsonObject]:
        single_turns = (each for turn in turns for each in _split_exchange(turn))
        return [self._message(turn, f"{place}, turn {number}") for number, turn in enumerate(single_turns, 1)]

    def fields(self, value: Mapping[str, Json]) -> JsonObject:
        """Return the fields that count. Parquet gives each object every key, and pandas writes NaN for a gap."""
        return {key: item for key, item in value.items() if fold(key) not in self.ignored and not _is_null(item)}

    def is_wanted(self, fields: JsonObject, place: str) -> bool:
        """Remove the marks of a turn or a row, and return whether they let it be learnt."""
        wanted = True
        for key in MARKS:
            if is_missing(value := fields.pop(key, None)):
                continue
            flag = _FLAGS.get(str(value).strip().lower())
            if flag is None:
                raise unknown_key(place, key, f"is {shorten(repr(value))}, and only 0, 1, true or false is followed")
            wanted &= flag != (key == "masked")
        return wanted

    def _refuse_others(self, keys: Iterable[str], place: str) -> None:
        for key in keys:
            if self.is_strict and key not in HARMLESS:
                raise unknown_key(place, key)

    def _message(self, turn: Json, place: str) -> JsonObject:
        """From {"role", "content"} or ShareGPT's {"from", "value"}."""
        if not isinstance(turn, dict):
            raise DataError(f"{place}: expected an object with a role and a content, got {shorten(repr(turn))}.")
        fields = self.fields({fold(key): value for key, value in turn.items()})
        speaker = _take(fields, "role", "from")
        role = ROLES.get(fold(str(speaker)))
        if role is None:
            raise DataError(f"{place}: unknown role {shorten(repr(speaker))}. The roles are {format_names(ROLES, 20)}.")

        content = _take(fields, "content", "value", "text")
        calls = parsed(fields.pop("tool_calls", None) or [], list, place, "tool_calls")
        functions = [call] if (call := fields.pop("function_call", None)) else []  # OpenAI's older form
        if speaker == "function_call":
            is_list = isinstance(content, list) or str(content).lstrip().startswith("[")
            functions += parsed(content, list, place, "value") if is_list else [content]
            content = None
        calls = [*calls, *({"type": "function", "function": function} for function in functions)]
        if content is None and not calls:
            raise DataError(f"{place}: it has no content.")

        text, reasoning = self._texts(content, role, place)
        message: JsonObject = {"role": role, "content": text}
        if calls:
            message["tool_calls"] = [self._call(call, place) for call in calls]
        fields = {key: value for key, value in fields.items() if value not in ("", [], {})}
        if reasoning := reasoning or _plain(_take(fields, *REASONING), place, "reasoning"):
            message["reasoning_content"] = reasoning
        if not self.is_wanted(fields, place) and role == "assistant":
            message["weight"] = 0
        return message | fields

    def _texts(self, content: Json, role: str, place: str) -> tuple[str, str]:
        """Return the text and the reasoning of a content, which may be a list of parts."""
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
        if role == "tool" and isinstance(content, dict | list):
            is_text = is_parts and all(part["type"] in _TEXT_PARTS for part in content)
            if not is_text or not content:
                return json.dumps(content, ensure_ascii=False), ""
        if not is_parts:
            return _plain(content, place, "content"), ""

        text = reasoning = ""
        for part in content:
            fields = self.fields(part)
            kind = fields.pop("type", None)
            if kind not in (*_TEXT_PARTS, *REASONING):
                raise DataError(f"{place}: its content should be text, but has a part of type {shorten(repr(kind))}.")
            piece = _plain(_take(fields, "text", "value", "content", kind), place, "content")
            self._refuse_others(fields, f"{place}, a part of its content")
            if kind in REASONING:
                reasoning += piece
            else:
                text += piece
        return text, reasoning

    def _call(self, call: Json, place: str) -> JsonObject:
        """With its arguments as an object, where OpenAI's files have them as JSON."""
        call = self.fields(parsed(call, dict, place, "tool_calls"))
        function = self.fields(parsed(call.get("function", call), dict, place, "function"))
        self._refuse_others({*call, *function} - {"type", "function", "arguments"}, f"{place}, a tool call")
        if not isinstance(function.get("name"), str):
            raise DataError(f"{place}: a tool call has no name.")
        if isinstance(text := function.get("arguments"), str):
            function["arguments"] = Arguments(parsed(text or "{}", dict, place, "arguments"))
            function["arguments"].text = text or "{}"
        return call | {"function": function} if "function" in call else function


def is_learnt(message: JsonObject) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_turn(value: Json) -> bool:
    """Return whether it is a message, or a whole exchange such as {"human": ..., "assistant": ...}."""
    keys = set(map(fold, value)) if isinstance(value, dict) else set()
    has_speaker_and_text = keys & {"role", "from"} and keys & {"content", "value", "text", "tool_calls"}
    return bool(has_speaker_and_text) or {"user", "assistant"} <= {_PAIR_ROLES.get(key) for key in keys}


def function_of(call: JsonObject) -> JsonObject:
    return call.get("function", call)


def with_function(call: JsonObject, **changes: Json) -> JsonObject:
    """Return the call with another name or other arguments."""
    return call | {"function": call["function"] | changes} if "function" in call else call | changes


def unknown_key(place: str, key: str, problem: str = "would have no effect") -> DataError:
    return DataError(
        f"{place}: {shorten(key)!r} {problem}. To go on without it, list it in data_loader.args.ignore_keys."
    )


def is_missing(value: Json) -> bool:
    return is_empty(value) or _is_null(value)


def parsed(value: Json, kind: type, place: str, name: str) -> Json:
    """Return the list or object that `value` is, or that it holds as JSON, as a table's cell does."""
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except json.JSONDecodeError:
            pass
        except ValueError as error:
            raise DataError(f"{place}: {error}, in {name!r}.") from None
    if not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise DataError(f"{place}: {name!r} should be {expected}, or JSON for one, but is {shorten(repr(value))}.")
    return value


def _is_null(value: Json) -> bool:
    return value is None or value != value


def _take(fields: JsonObject, *keys: str) -> Json:
    """Remove and return the value under the first of `keys` that there is. Copies of it under the others go too."""
    value = next((fields[key] for key in keys if key in fields), None)
    for key in keys:
        if key in fields and fields[key] == value:
            del fields[key]
    return value


def _plain(value: Json, place: str, name: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise DataError(f"{place}: its {name} should be text, but is {shorten(repr(value))}.")
    return "" if value is None else str(value)


def _split_exchange(turn: Json) -> list[Json]:
    """Return the turns of [question, answer] or of {"human": ..., "assistant": ...}. The last gets any other keys."""
    if isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn):
        turn = {"user": turn[0], "assistant": turn[1]}
    if not isinstance(turn, dict) or {"role", "from"} & set(map(fold, turn)):
        return [turn]
    turns = [
        {"role": role, "content": text}
        for role in ("system", "user", "assistant")
        for key, text in turn.items()
        if _PAIR_ROLES.get(fold(key)) == role and not is_missing(text)
    ]
    others = {key: value for key, value in turn.items() if _PAIR_ROLES.get(fold(key), "tool") == "tool"}
    return [*turns[:-1], turns[-1] | others] if turns else [turn]
