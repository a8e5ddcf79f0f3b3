"""A column that says which split each row belongs to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from data_loader.readers.advice import MissingColumn, as_flag
from data_loader.readers.records import SPLIT_NAMES, Record, fold, look_up
from utils.errors import ConfigError, DataError, listing, shorten, suggest
from utils.log import warn_once

SplitValues = Mapping[str, Sequence[object]]  # for each of train, valid and test, what the column calls it


class NoSuchRows(DataError):
    def __init__(self, files: str, split: str, column: str) -> None:
        super().__init__(f"{files}: the column {column!r} marks no rows as {split}.")


def rows_of_split(
    records: Iterable[Record], column: str, values: SplitValues | None, split: str | None
) -> Iterator[Record]:
    """A validation or test file without the column is read whole."""
    split_of = _split_by_value(values)
    has_column = None
    seen = set()
    for record in records:
        if has_column is None:
            has_column = look_up(record, column, missing=...) is not ...
            if split == "train" and not has_column:
                raise MissingColumn(record.place, column, list(record))
        found = None
        if has_column:
            found = split_of_row(record, column, split_of, is_strict=not values)
            seen.add(found)
        if not has_column or split is None or found == split:
            yield record
    if seen and split and split not in seen:
        raise NoSuchRows(str(record.path), split, column)


def splits_in(records: Iterable[Record], column: str, values: SplitValues | None) -> list[str]:
    split_of = _split_by_value(values)
    found = {split_of_row(record, column, split_of, is_strict=not values) for record in records}
    return [split for split in SPLIT_NAMES if split in found]


def split_of_row(record: Record, column: str, split_of: Mapping[str, str], is_strict: bool) -> str | None:
    """None for a row that split_values leaves out."""
    value = look_up(record, column)
    split = split_of.get(_folded(value))
    if split is None and is_strict:
        example = as_flag("split_values", {"train": [value], "valid": ["..."], "test": ["..."]})
        raise DataError(
            f"{record.place}: {column!r} is {shorten(repr(value))}, which is none of {listing(split_of)}. "
            f"Say what each split is called, as in {example}"
        )
    if split is None:
        warn_once(f"{record.path}: the rows whose {column!r} is {shorten(repr(value))} are in no split, and not read.")
    return split


def _split_by_value(values: SplitValues | None) -> dict[str, str]:
    for split in values or {}:
        if split not in SPLIT_NAMES:
            raise ConfigError(f"data_loader.args.split_values.{split}: unknown split. {suggest(split, SPLIT_NAMES)}")
    return {_folded(value): split for split, names in (values or SPLIT_NAMES).items() for value in names}


def _folded(value: object) -> str:
    return fold(str(value)).removesuffix(".0")


def notice_unused_column(records: Iterable[Record], needed: Sequence[str]) -> Iterator[Record]:
    """A column called "split" is likely to mark rows that must not be trained on."""
    is_first = True
    for record in records:
        if is_first and "split" in map(fold, record) and "split" not in map(fold, needed):
            warn_once(
                f"{record.path} has a column called split, which is not used: all its rows are trained on, "
                f"whatever it says. To follow it, add {as_flag('split_column', 'split')}"
            )
        is_first = False
        yield record
