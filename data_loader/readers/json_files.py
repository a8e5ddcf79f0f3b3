"""JSON Lines, and JSON as a list of records, as columns, or as splits of either."""

import itertools
from collections.abc import Iterator
from typing import Literal

from data_loader.readers.json_stream import DECODER, JsonStream, broken
from data_loader.readers.records import Record, choose_split, cleaned, name_splits
from utils.errors import DataError, listing, shorten
from utils.text_files import TextFile

_MAX_COLUMNS = 100  # each is read through a file handle of its own
_MAX_KEYS = 100 * _MAX_COLUMNS

_Kind = Literal["records", "list", "object", "value"]  # "records" is a list that starts with an object
_Members = dict[str, _Kind]  # what each member of a JSON object is
_Keys = tuple[str, ...]  # the way from the top of a document to a value inside it


def _record(value: object, text: TextFile, line: int) -> Record:
    """A row is an object, or a bare string, which is its text."""
    if isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, dict):
        found = "a list" if isinstance(value, list) else shorten(repr(value))
        raise DataError(f'{text.path}, line {line}: expected a JSON object such as {{"text": ...}}, found {found}.')
    return cleaned(Record(value, text.path, line))


def read_json_lines(text: TextFile) -> Iterator[Record]:
    first_line = text.head.lstrip().partition("\n")[0].strip()
    if first_line.startswith("[") or first_line == "{":  # ordinary JSON under this extension
        yield from read_json(text, None)
        return
    for number, line in text.lines():
        line = line.strip().lstrip("\ufeff")  # files joined end to end have byte-order marks inside
        if not line:
            continue
        try:
            value = DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise broken(text.path, number, error) from None
        yield _record(value, text, number)


def splits_of(text: TextFile) -> list[str]:
    """Which of train, valid and test the document holds."""
    members = _top_level_members(text)
    return list(name_splits(_container_keys(members)))


def read_json(text: TextFile, split: str | None) -> Iterator[Record]:
    keys, members = _find_table(text, split)
    is_by_column = members and "value" not in members.values()
    if is_by_column:
        yield from _read_columns(text, keys, list(members))
        return

    stream = _open_at(text, keys)
    while stream.peek():  # several values in a row are JSON Lines under another name
        if stream.peek() == "[":
            for _ in stream.entries():
                line = stream.line
                yield _record(stream.value(), text, line)
        else:
            line = stream.line
            yield _record(stream.value(), text, line)
        if keys:  # what follows is the rest of the enclosing object
            return


def _find_table(text: TextFile, split: str | None) -> tuple[_Keys, _Members]:
    """Where the rows are, and the members of the object that is there. It has none if it is a list."""
    keys: _Keys = ()
    members = _top_level_members(text)

    # {"train": ..., "test": ...}
    containers = _container_keys(members)
    if name_splits(containers):
        keys = (choose_split(text.path, containers, split),)
        members = _survey(_open_at(text, keys))

    # {"version": 1, "data": [{...}, ...]}
    record_lists = [key for key, kind in members.items() if kind == "records"]
    if len(record_lists) == 1 and "list" not in members.values():
        return (*keys, record_lists[0]), {}
    return keys, members


def _open_at(text: TextFile, keys: _Keys) -> JsonStream:
    """A new stream, standing just before the value that `keys` lead to."""
    stream = JsonStream(text)
    for wanted in keys:
        for key in stream.entries():
            if key == wanted:
                break
            stream.skip()
    return stream


def _top_level_members(text: TextFile) -> _Members:
    """Those of the document's one object. Empty if it is a list, or several values in a row."""
    stream = JsonStream(text)
    members = _survey(stream)
    if stream.peek():
        return {}
    return members


def _survey(stream: JsonStream) -> _Members:
    """Pass over the object that comes next, noting what its members are. Any other value is left unread."""
    members: _Members = {}
    if stream.peek() != "{":
        return members
    for key in stream.entries():
        if key in members:
            raise broken(stream.path, stream.line, f"the key {shorten(str(key))!r} is repeated")
        if len(members) == _MAX_KEYS:
            raise DataError(f"{stream.path}, line {stream.line}: this object has too many keys to be a table.")
        members[str(key)] = _skip_value(stream)
    return members


def _skip_value(stream: JsonStream) -> _Kind:
    """Pass over the next value, and say what it was."""
    opener = stream.peek()
    if opener != "[":
        stream.skip()
        return "object" if opener == "{" else "value"
    kind: _Kind = "list"
    for index, _ in enumerate(stream.entries()):
        if index == 0 and stream.peek() == "{":
            kind = "records"
        stream.skip(0)
    return kind


def _container_keys(members: _Members) -> list[str]:
    """The members that could hold a split."""
    return [key for key, kind in members.items() if kind != "value"]


def _read_cells(text: TextFile, keys: _Keys) -> Iterator[tuple[int, str | None, object]]:
    """(line, row name, value) down one column. Rows have names where pandas wrote the column as an object."""
    stream = _open_at(text, keys)
    for row_name in stream.entries():
        yield stream.line, row_name, stream.value()


def _read_columns(text: TextFile, keys: _Keys, names: list[str]) -> Iterator[Record]:
    """Read all the columns side by side, so that none has to fit in memory."""
    if len(names) > _MAX_COLUMNS:
        raise DataError(f"{text.path}: over {_MAX_COLUMNS} columns. Save it as a list of records, or as JSON Lines.")
    columns = [_read_cells(text, (*keys, name)) for name in names]
    for number, cells in enumerate(itertools.zip_longest(*columns), 1):
        if None in cells:
            ended = [repr(name) for name, cell in zip(names, cells, strict=True) if cell is None]
            raise DataError(
                f"{text.path}: the columns differ in length: {listing(ended)} ends after {number - 1} rows."
            )
        lines, row_names, values = zip(*cells, strict=True)
        if len(set(row_names)) > 1:
            raise DataError(f"{text.path}, line {lines[0]}: the columns do not list the same rows in the same order.")
        row = zip(names, values, strict=True)
        yield cleaned(Record(row, text.path, number, "row"))
