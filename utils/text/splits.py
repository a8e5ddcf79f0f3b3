"""A column that says which split each row belongs to."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from utils.errors import ConfigError, DataError, format_names, shorten, suggest
from utils.log import warn_once
from utils.text.advice import MissingColumn, as_flag
from utils.text.records import SPLIT_NAMES, Record, fold, look_up

SplitValues = Mapping[str, Sequence[object]]  # for each of train, valid and test, what the column calls it


class NoSuchRows(DataError):
    def __init__(self, files: str, split: str, column: str) -> None:
        super().__init__(f"{files}: the column {column!r} marks no rows as {split}.")


def with_splits(records: Iterable[Record], column: str, values: SplitValues | None) -> Iterator[tuple[str, Record]]:
    """Yield each row with the name of its split. Those that `values` do not name are left out."""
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
            example = as_flag("split_values", {"train": [value], "valid": ["..."], "test": ["..."]})
            raise DataError(
                f"{record.place}: {column!r} is {shorten(repr(value))}, which is none of {format_names(split_of)}. "
                f"Say what each split is called, as in {example}"
            )


def _folded(value: object) -> str:
    return fold(str(value)).removesuffix(".0")


def rows_of_split(
    first: Record, rest: Iterable[Record], column: str, values: SplitValues | None, split: str
) -> Iterator[Record]:
    """Yield the rows that `column` marks as `split`. A validation or test file without the column is read whole."""
    records = itertools.chain([first], rest)
    if look_up(first, column, missing=...) is ...:
        if split == "train":
            raise MissingColumn(first.place, column, list(first))
        yield from records
        return

    has_rows = False
    for found, record in with_splits(records, column, values):
        if found == split:
            has_rows = True
            yield record
    if not has_rows:
        raise NoSuchRows(str(first.path), split, column)
