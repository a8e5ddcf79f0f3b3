"""A row that knows where it came from, and the cleaning that every format shares."""

import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from utils.errors import DataError, format_names
from utils.text.missing_column import SAMPLE_ROWS, MissingColumn
from utils.types import Json

# Our name for each split, and what files call it.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test",),
}
# What people call them too, in a file's name or in a column.
_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(ing)?)|(?P<valid>val|valid(ation)?|dev(elopment)?|eval(uation)?)"
    r"|(?P<test>test(ing)?|h[oe]ld.?out))(?:.?set|.?data)?",
    re.IGNORECASE,
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_ZERO_WIDTH = "\ufeff\u200b"  # str.strip does not count these as spaces


class Record(dict[str, Json]):
    """A row's values by column. `unit` is what `line` counts, "line" or "row"; `delimiter` is that of its table.

    `raw` has all the row's values as the file does, neither trimmed nor normalised. `select` keeps it only if asked.
    """

    __slots__ = ("delimiter", "line", "path", "raw", "unit")

    def __init__(
        self,
        values: Mapping[str, object] | Iterable[tuple[str, object]],
        path: Path | str,
        line: int,
        unit: str = "line",
        delimiter: str = "",
        raw: Mapping[str, Json] | None = None,
    ) -> None:
        super().__init__(values)
        self.path = path
        self.line = line
        self.unit = unit
        self.delimiter = delimiter
        self.raw = raw

    @property
    def place(self) -> str:
        """For the start of a message."""
        return f"{self.path}, {self.unit} {self.line}"

    def with_values(self, values: dict[str, Json]) -> "Record":
        """Another record from the same place."""
        return Record(values, self.path, self.line, self.unit, self.delimiter, self.raw)


def clean(text: str) -> str:
    """Trimmed, and in Unicode NFC."""
    text = text.strip()
    if text.isascii():
        return text
    text = text.strip(_ZERO_WIDTH).strip()
    return unicodedata.normalize("NFC", text)


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def cleaned(record: Record) -> Record:
    """For formats whose values have types: every text cleaned, at any depth, and NaN as None."""
    result = record.with_values(_clean_value(record, record))
    result.raw = {clean(str(key)): value for key, value in record.items()}
    return result


def _clean_value(value: Json, record: Record) -> Json:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise DataError(f"{record.place}: half of an emoji or other \\u escape pair. Fix or remove it.")
        return clean(value)
    if isinstance(value, list):
        return [_clean_value(item, record) for item in value]
    if isinstance(value, dict):
        return {clean(str(key)): _clean_value(item, record) for key, item in value.items()}
    if isinstance(value, float) and math.isnan(value):  # how pandas writes a missing value
        return None
    return value


@functools.lru_cache(maxsize=1024)  # as every row has its names matched
def fold(name: str) -> str:
    """The form in which the names of columns, sheets and splits are compared."""
    return clean(name).casefold()


def select(
    records: Iterable[Record], columns: Sequence[str], verbatim: Sequence[str] = (), keep_raw: bool = False
) -> Iterator[Record]:
    """Keep `columns`, under those very names. A later JSON record that lacks one has it empty."""
    records = iter(records)
    for number, record in enumerate(records):
        if number == 0:
            _check_has_columns(record, columns, records)
        selected = record.with_values({name: look_up(record, name) for name in columns})
        for name in verbatim:
            if record.raw and selected.get(name) is not None:
                selected[name] = look_up(record.with_values(dict(record.raw)), name)
        selected.raw = (record.raw or record) if keep_raw else None
        yield selected


def matching_key(name: str, record: Mapping[str, Json]) -> str | None:
    """Return the record's key that is `name`, or failing that, the one that differs from it only in case."""
    matches = [name] if name in record else [key for key in record if fold(key) == fold(name)]
    if len(matches) > 1:
        raise DataError(
            f"{getattr(record, 'place', 'A nested object')}: the columns {matches} could each be {name!r}. "
            "Name one exactly."
        )
    return matches[0] if matches else None


def look_up(record: Record, name: str, missing: object = None) -> Json:
    """A column's value, or a nested one by a dotted path such as answers.0.text. Past the end of a list is None."""
    if key := matching_key(name, record):
        return record[key]
    value: Json = record
    for step in name.split("."):
        if isinstance(value, dict) and (key := matching_key(step, value)):
            value = value[key]
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step):
            if not -len(value) <= int(step) < len(value):
                return None
            value = value[int(step)]
        elif value is None:
            return None
        else:
            return missing
    return value


def _check_has_columns(first: Record, columns: Sequence[str], rest: Iterator[Record]) -> None:
    for name in columns:
        if look_up(first, name, missing=...) is ...:
            rows = [dict(_leaves(record)) for record in [first, *itertools.islice(rest, SAMPLE_ROWS - 1)]]
            names = list(rows[0])
            raise MissingColumn(first.place, name, [names, *([row.get(key, "") for key in names] for row in rows)])


def _leaves(value: Json, path: str = "") -> Iterator[tuple[str, Json]]:
    """Each nested value, with its dotted path. Of a list of objects, the first stands for all."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {"0": value[0]}
    if not isinstance(value, dict):
        yield path, value
        return
    for key, item in value.items():
        yield from _leaves(item, f"{path}.{key}" if path else key)


def name_splits(keys: Iterable[str]) -> dict[str, str]:
    """Return our name for each split among `keys`, mapped to the file's."""
    return {split: key for key in keys for split, names in SPLIT_NAMES.items() if fold(key) in names}


def split_called(word: object) -> str | None:
    """Return our name for the split that a word such as "devset" stands for, if any."""
    match = isinstance(word, str) and _SPLIT_WORD.fullmatch(word)
    return match.lastgroup if match else None


def choose_split(path: Path, keys: Iterable[str], split: str | None) -> str:
    """Return the key that holds `split`. If there is only one split, it need not be named."""
    found = name_splits(keys)
    wanted = list(name_splits([split]) if split else found)
    if len(wanted) == 1 and wanted[0] in found:
        return found[wanted[0]]
    problem = f"has no {split} split" if split else "holds several splits, and one must be chosen"
    raise DataError(f"{path} {problem}. It has: {format_names(found.values())}.")


class NoSuchRows(DataError):
    def __init__(self, files: object, split: str | None, column: str | None) -> None:
        super().__init__(f"{files}: the column {column!r} marks no rows as {split}.")
