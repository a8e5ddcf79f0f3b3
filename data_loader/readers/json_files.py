"""JSON Lines, and JSON as a list of records, as columns, or as splits of either."""

import itertools
from collections.abc import Iterator
from typing import Any

from data_loader.readers.json_stream import DECODER, JsonStream, broken
from data_loader.readers.records import Record, choose_split, cleaned, name_splits
from utils.errors import DataError, listing, shorten
from utils.text_files import TextFile

_MOST_COLUMNS = 100  # each is read through a file handle of its own


def _record(value: Any, text: TextFile, line: int) -> Record:
    if not isinstance(value, dict | str):
        found = "a list" if isinstance(value, list) else shorten(repr(value))
        raise DataError(f'{text.path}, line {line}: expected a JSON object such as {{"text": ...}}, found {found}.')
    return cleaned(Record({"text": value} if isinstance(value, str) else value, text.path, line))


def read_json_lines(text: TextFile) -> Iterator[Record]:
    if text.head.lstrip().startswith("[") or text.head.lstrip().partition("\n")[0].strip() == "{":
        yield from read_json(text, None)  # ordinary JSON under this extension
        return
    for number, line in text.lines():
        if line := line.strip().lstrip("\ufeff"):
            try:
                value = DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise broken(text.path, number, error) from None
            yield _record(value, text, number)


def _open_at(text: TextFile, keys: tuple[str, ...]) -> JsonStream:
    stream = JsonStream(text)
    for wanted in keys:
        for key in stream.entries():
            if key == wanted:
                break
            stream.skip()
    return stream


def _survey(stream: JsonStream) -> dict[str, str]:
    """What each member of an object is: "records", a "list", an "object" or a "value"."""
    kinds: dict[str, str] = {}
    for key in stream.entries():
        if key in kinds:
            raise broken(stream.path, stream.line, f"the key {shorten(str(key))!r} is repeated")
        if len(kinds) == 100 * _MOST_COLUMNS:
            raise DataError(f"{stream.path}, line {stream.line}: this object has too many keys to be a table.")
        kind = {"[": "list", "{": "object"}.get(stream.peek(), "value")
        if kind == "list":
            for index, _ in enumerate(stream.entries()):
                kind = "records" if index == 0 and stream.peek() == "{" else kind
                stream.skip(0)
        else:
            stream.skip()
        kinds[str(key)] = kind
    return kinds


def _top_level(text: TextFile) -> dict[str, str] | None:
    """The survey of the document's one object. None if it is a list, or several values in a row."""
    stream = JsonStream(text)
    kinds = _survey(stream) if stream.peek() == "{" else None
    return None if stream.peek() else kinds


def _split_keys(kinds: dict[str, str] | None) -> list[str]:
    return [key for key, kind in (kinds or {}).items() if kind != "value"]


def splits_of(text: TextFile) -> list[str]:
    return list(name_splits(_split_keys(_top_level(text))))


def read_json(text: TextFile, split: str | None) -> Iterator[Record]:
    kinds = _top_level(text)
    keys: tuple[str, ...] = ()
    if name_splits(_split_keys(kinds)):
        keys = (choose_split(text.path, _split_keys(kinds), split),)
        kinds = _survey(stream) if (stream := _open_at(text, keys)).peek() == "{" else None
    holders = [key for key, kind in (kinds or {}).items() if kind == "records"]
    if kinds and len(holders) == 1 and "list" not in kinds.values():  # {"version": 1, "data": [{...}, ...]}
        keys, kinds = (*keys, holders[0]), None
    if kinds and "value" not in kinds.values():
        yield from _columns(text, keys, list(kinds))
        return
    stream = _open_at(text, keys)
    while stream.peek():  # several values in a row are JSON Lines under another name
        for _ in stream.entries() if stream.peek() == "[" else [None]:
            line = stream.line
            yield _record(stream.value(), text, line)
        if keys:
            return


def _column(text: TextFile, keys: tuple[str, ...]) -> Iterator[tuple[int, str | None, Any]]:
    stream = _open_at(text, keys)
    for row_name in stream.entries():  # pandas writes a column as an object, keyed by row
        yield stream.line, row_name, stream.value()


def _columns(text: TextFile, keys: tuple[str, ...], names: list[str]) -> Iterator[Record]:
    if len(names) > _MOST_COLUMNS:
        raise DataError(f"{text.path}: over {_MOST_COLUMNS} columns. Save it as a list of records, or as JSON Lines.")
    for number, cells in enumerate(itertools.zip_longest(*(_column(text, (*keys, name)) for name in names)), 1):
        if None in cells:
            short = listing(repr(name) for name, cell in zip(names, cells, strict=True) if cell is None)
            raise DataError(f"{text.path}: the columns differ in length: {short} ends after {number - 1} rows.")
        if len({row_name for _, row_name, _ in cells}) > 1:
            raise DataError(
                f"{text.path}, line {cells[0][0]}: the columns do not list the same rows in the same order."
            )
        yield cleaned(
            Record({name: cell[2] for name, cell in zip(names, cells, strict=True)}, text.path, number, "row")
        )
