"""Reading labels and numeric targets the same way from every format."""

import json
import math
import re
from collections.abc import Iterable, Sequence

from data_loader.data_files import Column
from data_loader.readers import Record, is_empty
from utils import shell
from utils.errors import ConfigError, DataError, shorten
from utils.log import log
from utils.options import load_option
from utils.types import Json

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?P<separator>[.,])\d{3}")  # 1,250 or 1.250
_WHOLE_NUMBER = re.compile(r"(?P<digits>-?(?:0|[1-9]\d*))(?P<separator>[.,])0+")  # 1.0 or 1,00
_LIST_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^\s,\[\]][^,\]]*)")  # 'a', "a" or a
_VECTOR = r"\W*(([01](\.0?)?|true|false)\W+)+([01](\.0?)?|true|false)\W*"  # [0, 1, 0], however it is written
# What files write for that. A lower-case "none" is a class.
_NO_LABEL = re.compile(r"-1|-100|-99+|-+|\?+|None|NONE|(?i:[#<]?n[/.]?a[.>]?|nan|null|unlabell?ed|unsup)")
_FLOAT32_MAX = 3e38

MULTI_LABEL = "--set data_loader.type=MultiLabelLoader --set loss=binary_cross_entropy"


def label_name(value: Json, record: Record | None = None) -> str:
    """1, "1" and 1.0 are the label "1". "007" and "1.10" stay as they are."""
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list):  # as labelling tools export it
        value = value[0]
    if isinstance(value, list | dict) and record is not None:
        raise DataError(
            f"{record.place}: expected one label, found {shorten(str(value))}. For several to a row, add {MULTI_LABEL}"
        )
    if isinstance(value, bool):
        return str(value).lower()  # as JSON spells it
    text = " ".join(str(value).split())
    whole = _WHOLE_NUMBER.fullmatch(text)
    if whole and (whole["separator"] == "." or _is_semicolon_file(record)):
        return whole["digits"]
    return text


def _is_semicolon_file(record: Record | None) -> bool:
    """Spreadsheets separate with semicolons in the countries that write decimal commas."""
    return record is not None and record.delimiter == ";"


def label_list(record: Record, column: str, separator: str) -> list[str]:
    """From a list, a list written out in a table's cell, or names joined by `separator`. Each name comes once."""
    names = []
    for item in items_of(record[column], separator):
        if isinstance(item, str):
            item = item.strip()
        if not is_empty(item):
            names.append(label_name(item, record))
    return list(dict.fromkeys(names))


def items_of(value: Json, separator: str) -> list[Json]:
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return [value]
    if not (value.startswith("[") and value.endswith("]")):
        return value.split(separator)
    try:
        return json.loads(value)
    except RecursionError:
        return [[[value]]]  # which is refused as any list within a list is
    except ValueError:  # pandas writes ['a', 'b']
        return ["".join(groups) for groups in _LIST_ITEM.findall(value)]


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then other names as text."""

    def sort_key(name: str) -> tuple[float, str]:
        if _NUMBER.fullmatch(name):
            return float(name), name
        return math.inf, name

    return sorted(set(labels), key=sort_key)


def numbers(records: Sequence[Record], column: str) -> list[float]:
    """A decimal comma is taken wherever it cannot be a thousands separator, and always in a semicolon file."""
    files_with_commas = {record.path for record in records if _DECIMAL_COMMA.fullmatch(str(record[column]))}
    return [_number(record, column, record.path in files_with_commas) for record in records]


def _number(record: Record, column: str, file_has_commas: bool) -> float:
    text = str(record[column]).replace("\N{MINUS SIGN}", "-")
    # 1,250 is ambiguous outside a semicolon file. So is 1.250, in a file whose other numbers have decimal commas.
    if _MAYBE_THOUSANDS.fullmatch(text) and (not _is_semicolon_file(record) if "," in text else file_has_commas):
        raise DataError(
            f"{record.place}: {text!r} could be a decimal or a number in the thousands. "
            "Write the column with decimal points and no thousands separators."
        )
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text) or abs(float(text)) > _FLOAT32_MAX:
        raise DataError(f"{record.place}: {column!r} should be a number, such as 1234.5, but is {shorten(text)!r}.")
    return float(text)


class LabelLayout:
    """How a file gives its labels. `apply` leaves each record with its label, or its list of labels, under `column`.

    `source` is the config's label_column, and `separator` is None unless a row may have several labels.
    """

    def __init__(
        self, source: Column, separator: str | None, names: Sequence[Json], ignored: Sequence[Json] | None
    ) -> None:
        self.source = source
        self.column = source if isinstance(source, str) else ", ".join(source)
        self.separator = separator
        self.ignored = None if ignored is None else set(map(label_name, ignored))
        self.names = list(map(label_name, names))  # empty until the layout or the data says what they are
        if len(set(self.names)) < len(self.names):
            raise ConfigError("data_loader.args.label_names has a name twice.")

    def values(self, record: Record) -> list[str]:
        if self.separator:
            return label_list(record, self.column, self.separator)
        return [label_name(record[self.column], record)]

    def apply(self, records: list[Record]) -> list[Record]:
        if self.separator and all(re.fullmatch(_VECTOR, str(record[self.column]).lower()) for record in records):
            load_option("layouts", "A label that is a vector of 0 and 1")  # which raises, or it would have been used
        return self.labelled(records)

    def labelled(self, records: list[Record]) -> list[Record]:
        """Return the rows that have none of the ignored labels."""
        kept = [record for record in records if not self.ignored or self.ignored.isdisjoint(self.values(record))]
        if not kept:
            raise DataError(
                f"{records[0].path}: every row has one of data_loader.args.ignore_labels. predict.py takes such a file."
            )
        if len(kept) < len(records):
            log.info(
                "%s: %d of %d rows are left out by ignore_labels.", kept[0].path, len(records) - len(kept), len(records)
            )
        return kept

    def advice_on(self, label: str) -> str:
        if not _NO_LABEL.fullmatch(label):
            return ""
        setting = shell.quote(f'data_loader.args.ignore_labels=["{label}"]')
        return f"If it means that a row has no label, add --set {setting}"
