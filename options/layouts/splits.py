"""A column that says which split each row belongs to."""

from collections.abc import Iterable, Iterator

from utils.errors import ConfigError, DataError, format_names, shorten, suggest
from utils.log import warn_once
from utils.text.missing_column import MissingColumn
from utils.text.records import SPLIT_NAMES, NoSuchRows, Record, fold, look_up
from utils.text.source import DataFile


def with_splits(file: DataFile, records: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    """Yield each row with the name of its split. Those that split_values do not name are left out."""
    column, values = file.split_column or "", file.split_values
    for split in (values or {}).keys() - SPLIT_NAMES.keys():
        raise ConfigError(f"data_loader.args.split_values.{split}: unknown split. {suggest(split, SPLIT_NAMES)}")
    split_of = {_folded(value): split for split, names in (values or SPLIT_NAMES).items() for value in names}

    for record in records:
        value = look_up(record, column)
        if _folded(value) in split_of:
            yield split_of[_folded(value)], record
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
