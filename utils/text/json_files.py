"""JSON Lines, and JSON as a list of records, as records by id, as columns, or as splits of any of those."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from utils.errors import DataError, shorten
from utils.text.files import MAX_DOCUMENT, read_lines, read_text
from utils.text.json_text import explain_json_error, parse_json_values
from utils.text.records import Record, choose_split, cleaned, fold, name_splits
from utils.text.source import DataFile
from utils.types import Json


def read_json(file: DataFile, is_jsonl: bool) -> Iterator[Record]:
    """Yield the rows. JSON Lines is streamed, under either extension, and a document is read whole."""
    if _has_an_object_a_line(file, is_jsonl):
        for number, line in read_lines(file.path, file.encoding):
            for value in _values(line, file.path, number):
                yield _record(value, Record({}, file.path, number), file.header)
        return

    rows = _values(read_text(file.path, file.encoding, MAX_DOCUMENT), file.path)
    lists_are_rows = file.header or len(file.columns) > 1
    if len(rows) == 1:
        rows = _rows_of(rows[0], file.path, file.split, file.columns)
    elif all(_is_records(row) or (isinstance(row, list) and not lists_are_rows) for row in rows):
        rows = list(itertools.chain(*rows))  # lists of rows, joined end to end
    for number, row in enumerate(rows, 1):
        yield _record(row, Record({}, file.path, number, "row"), file.header)


def json_splits(file: DataFile) -> list[str]:
    """Return which of train, valid and test the document holds."""
    if not file.start.lstrip().startswith("{") or _has_an_object_a_line(file, is_jsonl=False):
        return []
    document, *others = _values(read_text(file.path, file.encoding, MAX_DOCUMENT), file.path)
    return [] if others else list(name_splits(_container_keys(document)))


def _has_an_object_a_line(file: DataFile, is_jsonl: bool) -> bool:
    if is_jsonl:
        return not re.match(r"\s*(\[|\{ *[\r\n])", file.start)
    return bool(re.match(r"\s*\{.*\} *[\r\n]\s*\{", file.start))


def _values(text: str, path: Path, line: int = 1) -> list[Json]:
    try:
        return list(parse_json_values(text.rstrip()))
    except ValueError as error:
        raise DataError(f"{path}, {explain_json_error(error, line)}") from None


def _container_keys(value: Json) -> list[str]:
    """Return the keys of an object's lists and objects."""
    members = value.items() if isinstance(value, dict) else ()
    return [key for key, member in members if isinstance(member, list | dict)]


def _is_records(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _rows_of(document: Json, path: Path, split: str | None, needed: Sequence[str]) -> list[Json]:
    # {"train": ..., "test": ...}
    if name_splits(_container_keys(document)):
        document = document[choose_split(path, _container_keys(document), split)]
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]

    # {"version": 1, "data": [{...}, ...]}
    lists = [member for member in document.values() if isinstance(member, list)]
    if len(lists) == 1 and _is_records(lists[0]):
        return lists[0]
    if not document or len(_container_keys(document)) < len(document):
        return [document]

    # {"id1": {"text": ...}, ...}, as opposed to pandas' columns, {"text": {"0": ...}, ...}
    names_a_column = {fold(name.partition(".")[0]) for name in needed} & set(map(fold, document))
    first = next(iter(document.values()))
    if not lists and not names_a_column and not next(iter(first), "0").isdecimal():
        return [{"key" if "id" in row else "id": key} | row for key, row in document.items()]

    columns = [dict(enumerate(column)) if isinstance(column, list) else column for column in document.values()]
    for name, column in zip(document, columns, strict=True):
        if column.keys() != columns[0].keys():
            raise DataError(f"{path}: the columns differ in length, or in their rows' names, from {name!r} on.")
    return [{name: column[row] for name, column in zip(document, columns, strict=True)} for row in columns[0]]


def _record(value: Json, place: Record, header: Sequence[str] | None) -> Record:
    """A row is an object, a list of values for the names in `header`, or a bare string, which is its text."""
    if isinstance(value, str):
        value = {"text": value}
    if isinstance(value, list) and len(value) == len(header or ()):
        value = dict(zip(header or (), value, strict=True))
    if not isinstance(value, dict):
        raise DataError(
            f'{place.place}: expected a JSON object such as {{"text": ...}}, found {shorten(repr(value))}. '
            """If rows are lists, name each of their values in order, as in --set 'data_loader.args.columns=["text","label"]'"""
        )
    return cleaned(place.with_values(value))
