"""A row that knows where it came from, and the cleaning that every format shares."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from utils.errors import DataError, listing
from utils.text_files import MAX_NESTING

SPLIT_NAMES = {"train": ("train", "training"), "valid": ("valid", "validation", "val", "dev"), "test": ("test",)}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(dict[str, Any]):
    __slots__ = ("delimiter", "line", "path", "unit")

    def __init__(self, values: Any, path: Path | str, line: int, unit: str = "line", delimiter: str = "") -> None:
        super().__init__(values)
        self.path, self.line, self.unit, self.delimiter = path, line, unit, delimiter

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"

    def with_values(self, values: dict[str, Any]) -> "Record":
        return Record(values, self.path, self.line, self.unit, self.delimiter)


def clean(text: str) -> str:
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text.strip().strip("\ufeff\u200b").strip())


def is_empty(value: Any) -> bool:
    return value is None or value == ""


def cleaned(record: Record) -> Record:
    """For formats whose values have types. NaN is how pandas writes a missing value."""

    def visit(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            if not value.isascii() and _SURROGATE.search(value):
                raise DataError(f"{record.place}: half of an emoji or other \\u escape pair. Mend or remove it.")
            return clean(value)
        if isinstance(value, dict | list):
            if depth > MAX_NESTING:
                raise DataError(f"{record.place}: nested more than {MAX_NESTING} levels deep.")
            if isinstance(value, list):
                return [visit(item, depth + 1) for item in value]
            return {clean(str(key)): visit(item, depth + 1) for key, item in value.items()}
        return None if isinstance(value, float) and math.isnan(value) else value

    return record.with_values(visit(record, 1))


def fold(name: str) -> str:
    return clean(name).casefold()


def select(records: Iterable[Record], columns: Sequence[str]) -> Iterator[Record]:
    """Keep `columns`, under those very names. A later JSON record that lacks one has it empty."""
    keys: list[str] = []
    sources: dict[str, str | None] = {}
    for record in records:
        if list(record) != keys:
            first, keys = not sources, list(record)
            sources = {name: _source_of(name, record) for name in columns}
            if first and (missing := [name for name in columns if sources[name] is None]):
                raise missing_column(record.place, missing[0], keys)
        yield record.with_values({name: None if key is None else record[key] for name, key in sources.items()})


def _source_of(name: str, record: Record) -> str | None:
    matches = [name] if name in record else [key for key in record if fold(key) == fold(name)]
    if len(matches) > 1:
        raise DataError(f"{record.place}: the columns {listing(matches)} could each be {name!r}. Name one exactly.")
    return matches[0] if matches else None


def missing_column(place: str, name: str, found: Sequence[str]) -> DataError:
    return DataError(
        f"{place}: there is no column {name!r}. The columns found are: {listing(map(repr, found), 20)}. Name yours "
        "in data_loader.args (text_column, input_column or another *_column key). A table needs a header row."
    )


def name_splits(keys: Iterable[str]) -> dict[str, str]:
    """Our name for each split among `keys`, mapped to the file's."""
    return {split: key for key in keys for split, names in SPLIT_NAMES.items() if fold(key) in names}


def choose_split(path: Path, keys: Iterable[str], split: str | None) -> str:
    found = name_splits(keys)
    if split is None and len(found) == 1:
        return next(iter(found.values()))
    ours = next(iter(name_splits([split or ""])), None)
    if ours not in found:
        problem = f"has no {split} split" if split else "holds several splits, and one must be chosen"
        raise DataError(f"{path} {problem}. It has: {listing(found.values())}.")
    return found[ours]
