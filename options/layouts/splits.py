"""Files that hold several splits: a JSON object of them, or a table with a column that names each row's."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from data_loader.readers import records_of
from utils.errors import ConfigError, DataError, format_names, shorten, suggest
from utils.log import warn_once
from utils.text.json_files import has_an_object_a_line, read_document
from utils.text.missing_column import MissingColumn
from utils.text.records import SPLIT_NAMES, NoSuchRows, Record, choose_split, fold, look_up, name_splits, split_called
from utils.text.source import DataFile
from utils.types import Json, JsonObject


def with_splits(file: DataFile, records: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    """Yield each row with the name of its split. Those that split_values do not name are left out."""
    column, values = file.split_column or "", file.split_values
    for name in (values or {}).keys() - SPLIT_NAMES.keys():
        raise ConfigError(f"data_loader.args.split_values.{name}: unknown split. {suggest(name, SPLIT_NAMES)}")
    split_of = {_folded(value): split for split, names in (values or SPLIT_NAMES).items() for value in names}

    for record in records:
        value = look_up(record, column)
        if split := split_of.get(_folded(value)) or (None if values else split_called(value)):
            yield split, record
        elif values:
            warn_once(
                f"{record.path}: the rows whose {column!r} is {shorten(repr(value))} are in no split, and not read."
            )
        else:
            raise DataError(
                f"{record.place}: {column!r} is {shorten(repr(value))}, which is none of {format_names(split_of)}. "
                "Say what each split is called, as in "
                """--set 'data_loader.args.split_values={"train": [1], "test": [2]}'"""
            )


def _folded(value: object) -> str:
    return fold(str(value)).removesuffix(".0")


def marked_splits(file: DataFile, records: Iterable[Record]) -> list[str]:
    found = {split for split, _ in with_splits(file, records)}
    return [split for split in SPLIT_NAMES if split in found]


def rows_of_split(file: DataFile, first: Record, records: Iterable[Record]) -> Iterator[Record]:
    """Yield those of `file.split`. A validation or test file without the column is read whole."""
    if look_up(first, file.split_column or "", missing=...) is ...:
        if file.split == "train":
            raise MissingColumn(first.place, file.split_column or "", [list(first)])
        yield from records
        return

    has_rows = False
    for split, record in with_splits(file, records):
        if split == file.split:
            has_rows = True
            yield record
    if not has_rows:
        raise NoSuchRows(file.path, file.split, file.split_column)


def _container_keys(value: Json) -> list[str]:
    """Return the keys of an object's lists and objects."""
    members = value.items() if isinstance(value, dict) else ()
    return [key for key, member in members if isinstance(member, list | dict)]


def split_in(document: JsonObject, file: DataFile) -> Json:
    """Return the part of {"train": ..., "test": ...} that is being read."""
    return document[choose_split(file.path, _container_keys(document), file.split)]


def splits_in(file: DataFile) -> list[str]:
    """Return which of train, valid and test a JSON document, or the rows of a split column, hold."""
    if file.split_column:
        return marked_splits(file, records_of(replace(file, columns=[file.split_column])))
    if file.format != "json" or not file.start.lstrip().startswith("{") or has_an_object_a_line(file, is_jsonl=False):
        return []
    document, *others = read_document(file)
    return [] if others else list(name_splits(_container_keys(document)))
