"""JSON Lines, and JSON as a list of records, as records by id, as columns, or as splits of any of those."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from data_loader.readers.advice import SAMPLE_ROWS, NoHeader
from data_loader.readers.json_stream import DECODER, JsonStream, broken
from data_loader.readers.records import Record, choose_split, cleaned, fold, name_splits
from utils.errors import DataError, listing, shorten
from utils.text_files import TextFile

_MAX_COLUMNS = 100  # each is read through a file handle of its own
_MAX_KEYS = 100 * _MAX_COLUMNS

_Kind = Literal["records", "list", "object", "value"]  # "records" is a list that starts with an object
_Members = dict[str, _Kind]  # what each member of a JSON object is
_Keys = tuple[str, ...]  # the way from the top of a document to a value inside it


def _record(value: object, text: TextFile, line: int, header: Sequence[str] | None) -> Record:
    """A row is an object, a list of values for the names in `header`, or a bare string, which is its text."""
    if isinstance(value, str):
        value = {"text": value}
    if isinstance(value, list):
        place = f"{text.path}, line {line}"
        if not header:
            raise NoHeader(place, _first_lists(text, len(value)) or [value])
        if len(value) != len(header):
            raise DataError(f"{place}: this row has {len(value)} values, and data_loader.args.columns {len(header)}.")
        value = dict(zip(header, value, strict=True))
    if not isinstance(value, dict):
        found = shorten(repr(value))
        raise DataError(f'{text.path}, line {line}: expected a JSON object such as {{"text": ...}}, found {found}.')
    return cleaned(Record(value, text.path, line))


def _first_lists(text: TextFile, width: int) -> list[list[object]]:
    """Some rows, for advice on what to call their columns."""
    rows = []
    with contextlib.suppress(DataError):
        records = read_json(text, "train", header=[f"column_{place}" for place in range(width or 1)])
        for record in itertools.islice(records, SAMPLE_ROWS):
            rows.append(list(record.values()))
    return rows


def read_json_lines(
    text: TextFile, needed: Sequence[str] = (), header: Sequence[str] | None = None
) -> Iterator[Record]:
    first_line = text.head.lstrip().partition("\n")[0].strip()
    is_document = first_line.startswith("[") or first_line == "{"  # ordinary JSON under this extension
    if is_document and not _has_a_list_a_line(text, needed, header):
        yield from read_json(text, None, needed, header)
        return
    for number, line in text.lines():
        line = line.strip().lstrip("\ufeff")  # files joined end to end have byte-order marks inside
        if not line:
            continue
        try:
            value = DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise broken(text.path, number, error) from None
        yield _record(value, text, number, header)


def _has_a_list_a_line(text: TextFile, needed: Sequence[str], header: Sequence[str] | None) -> bool:
    """Whether each list is a row. Lists of objects, and lists of texts where one column is wanted, hold rows."""
    if not header and len(needed) < 2:
        return False
    stream = JsonStream(text)
    if stream.peek() != "[":
        return False
    stream.take("[")
    if stream.peek() == "{":
        return False
    stream = JsonStream(text)
    stream.skip()
    return bool(stream.peek())


def splits_of(text: TextFile) -> list[str]:
    """Which of train, valid and test the document holds."""
    members = _top_level_members(text)
    return list(name_splits(_container_keys(members)))


def read_json(
    text: TextFile, split: str | None, needed: Sequence[str] = (), header: Sequence[str] | None = None
) -> Iterator[Record]:
    if _has_a_list_a_line(text, needed, header):
        yield from read_json_lines(text, needed, header)
        return
    keys, members = _find_table(text, split)
    if _is_keyed_by_id(text, keys, members, needed):
        yield from _read_by_id(text, keys)
        return
    is_by_column = members and "value" not in members.values()
    if is_by_column:
        yield from _read_columns(text, keys, list(members))
        return

    stream = _open_at(text, keys)
    while stream.peek():  # several values in a row are JSON Lines under another name
        if stream.peek() == "[":
            for _ in stream.entries():
                line = stream.line
                yield _record(stream.value(), text, line, header)
        else:
            line = stream.line
            yield _record(stream.value(), text, line, header)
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


def _is_keyed_by_id(text: TextFile, keys: _Keys, members: _Members, needed: Sequence[str]) -> bool:
    """{"id1": {"text": ...}, ...}, as opposed to pandas' columns, {"text": {"0": ...}, ...}."""
    if set(members.values()) != {"object"}:
        return False
    wanted = {fold(name.partition(".")[0]) for name in needed} | set(map(fold, needed))
    if wanted & set(map(fold, members)):
        return False
    stream = _open_at(text, (*keys, next(iter(members))))
    return not str(next(stream.entries(), "0")).isdecimal()


def _read_by_id(text: TextFile, keys: _Keys) -> Iterator[Record]:
    """The key becomes the column "id", or "key" where the records have an id of their own."""
    for line, key, value in _read_cells(text, keys):
        if isinstance(value, dict):
            value = {"key" if "id" in value else "id": key} | value
        yield _record(value, text, line, None)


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
    if stream.peek() and len(members) <= _MAX_COLUMNS:
        return {}
    return members


def _survey(stream: JsonStream) -> _Members:
    """Pass over the object that comes next, noting what its members are. Any other value is left unread.

    It stops early at more objects than a table has columns, as those can only be rows.
    """
    members: _Members = {}
    if stream.peek() != "{":
        return members
    for key in stream.entries():
        if key in members:
            raise broken(stream.path, stream.line, f"the key {shorten(str(key))!r} is repeated")
        if len(members) == _MAX_KEYS:
            raise DataError(f"{stream.path}, line {stream.line}: this object has too many keys to be a table.")
        members[str(key)] = _skip_value(stream)
        if len(members) == _MAX_COLUMNS + 1 and set(members.values()) == {"object"}:
            break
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
