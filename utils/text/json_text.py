"""Parsing JSON strictly, for configs and data alike."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator

from utils.errors import shorten
from utils.types import Json, JsonObject

MAX_NESTING = 100  # levels of lists and objects
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined end to end have byte-order marks inside


def parse_json(text: str | bytes) -> Json:
    """Return the value of a JSON text. A repeated key, or nesting past the limit, raises ValueError."""
    with _limiting_depth():
        return _check_depth(json.loads(text, object_pairs_hook=_without_repeats, strict=False))


def parse_json_values(text: str) -> Iterator[Json]:
    """Yield each of the JSON values that follow one another in a text."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
    end = 0
    while start := _NOT_SPACE.search(text, end):
        with _limiting_depth():
            value, end = decoder.raw_decode(text, start.start())
            yield _check_depth(value)


@contextlib.contextmanager
def _limiting_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ValueError(f"nested more than {MAX_NESTING} levels deep") from None


def _without_repeats(pairs: list[tuple[str, Json]]) -> JsonObject:
    """Left to itself, json would keep the last of a repeated key in silence."""
    members = dict(pairs)
    if len(members) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {shorten(key)!r} is repeated")
    return members


def _check_depth(value: Json, levels: int = MAX_NESTING) -> Json:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)
    return value


def explain_json_error(error: ValueError, first_line: int = 1) -> str:
    """Return the place and the cause of an error from `parse_json`, for a text that starts on `first_line`."""
    if not isinstance(error, json.JSONDecodeError):
        return f"line {first_line} or below: {error}."
    place = f"line {first_line + error.lineno - 1}, column {error.colno}"
    rules = 'JSON has no comments and no trailing comma, and needs straight double quotes (")'
    return f"{place}: broken JSON: {error.msg.removesuffix(' at')}. {rules}."
