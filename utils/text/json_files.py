"""JSON Lines, and JSON as a list of records, as records by id, or as columns."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from utils.errors import DataError, shorten
from utils.options import load_option
from utils.text.files import MAX_DOCUMENT, read_lines, read_text
from utils.text.json_text import explain_json_error, parse_json_values
from utils.text.records import Record, cleaned, fold, name_splits
from utils.text.source import DataFile
from utils.types import Json


def read_json(file: DataFile, is_jsonl: bool) -> Iterator[Record]:
    """Yield the rows. JSON Lines is streamed, under either extension, and a document is read whole."""
    if has_an_object_a_line(file, is_jsonl):
        for number, line in read_lines(file.path, file.encoding):
            for value in _values(line, file.path, number):
                yield _record(value, Record({}, file.path, number), file.header)
        return

    rows = read_document(file)
    if len(rows) == 1:
        rows = rows_of(rows[0], file)
    elif all(_is_records(row) or (isinstance(row, list) and not file.header and not file.columns[1:]) for row in rows):
        rows = list(itertools.chain(*rows))  # lists of rows, joined end to end
    for number, row in enumerate(rows, 1):
        yield _record(row, Record({}, file.path, number, "row"), file.header)


def read_document(file: DataFile) -> list[Json]:
    return _values(read_text(file.path, file.encoding, MAX_DOCUMENT), file.path)


def rows_of(document: Json, file: DataFile) -> list[Json]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if name_splits(key for key in document if isinstance(document[key], list | dict)):
        return rows_of(load_option("layouts", f"{file.path}, which holds splits,").split_in(document, file), file)

    # {"version": 1, "data": [{...}, ...]}
    lists = [member for member in document.values() if isinstance(member, list)]
    if len(lists) == 1 and _is_records(lists[0]):
        return lists[0]
    if not document or not all(isinstance(member, list | dict) for member in document.values()):
        return [document]

    # {"id1": {"text": ...}, ...}, as opposed to pandas' columns, {"text": {"0": ...}, ...}
    columns = [dict(enumerate(column)) if isinstance(column, list) else column for column in document.values()]
    names_a_column = {fold(name.partition(".")[0]) for name in file.columns} & set(map(fold, document))
    if not names_a_column and not str(next(iter(columns[0]), 0)).isdecimal():
        return [{"key" if "id" in row else "id": key} | row for key, row in zip(document, columns, strict=True)]

    if any(column.keys() != columns[0].keys() for column in columns):
        raise DataError(f"{file.path}: the columns differ in length, or in their rows' names.")
    return [{name: column[row] for name, column in zip(document, columns, strict=True)} for row in columns[0]]


def has_an_object_a_line(file: DataFile, is_jsonl: bool) -> bool:
    if is_jsonl:
        return not re.match(r"\s*(\[|\{ *[\r\n])", file.start)
    return bool(re.match(r"\s*\{.*\} *[\r\n]\s*\{", file.start))


def _values(text: str, path: Path, line: int = 1) -> list[Json]:
    try:
        return list(parse_json_values(text.rstrip()))
    except ValueError as error:
        raise DataError(f"{path}, {explain_json_error(error, line)}") from None


def _is_records(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _record(value: Json, place: Record, header: Sequence[str] | None) -> Record:
    """A row is an object, a list of values (named by `header`, or by their places), or a bare text."""
    if isinstance(value, str):
        value = {"text": value}
    if isinstance(value, list) and len(value) == len(header or value):
        value = dict(zip(header or range(len(value)), value, strict=True))
    if not isinstance(value, dict):
        raise DataError(
            f'{place.place}: expected a JSON object such as {{"text": ...}}, found {shorten(repr(value))}. '
            """Name each value of a list, as in --set 'data_loader.args.columns=["text","label"]'"""
        )
    return cleaned(place.with_values(value))
