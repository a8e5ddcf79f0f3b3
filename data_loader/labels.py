"""Reading labels and numeric targets the same way from every format."""

import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from data_loader.readers import Record, is_empty
from utils.errors import DataError, format_names, shorten
from utils.log import log
from utils.types import Json

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?P<separator>[.,])\d{3}")  # 1,250 or 1.250
_WHOLE_NUMBER = re.compile(r"(?P<digits>-?(?:0|[1-9]\d*))(?P<separator>[.,])0+")  # 1.0 or 1,00
_LIST_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^\s,\[\]][^,\]]*)")  # 'a', "a" or a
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
    except (ValueError, RecursionError):  # pandas writes ['a', 'b']
        return ["".join(groups) for groups in _LIST_ITEM.findall(value)]


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then other names as text."""

    def sort_key(name: str) -> tuple[float, str]:
        if _NUMBER.fullmatch(name):
            return float(name), name
        return math.inf, name

    return sorted(set(labels), key=sort_key)


def warn_about_case(counts: Counter[str]) -> None:
    """`counts` holds the number of rows of each label."""
    spellings = defaultdict(list)
    for name, count in sorted(counts.items()):
        plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        spellings[plain].append(f"{shorten(name)!r} ({count} rows)")
    for alike in spellings.values():
        if len(alike) > 1:
            problem = "These labels differ only in case, width or a full stop, and are separate classes"
            log.warning("%s: %s.", problem, format_names(alike))


def numbers(records: Sequence[Record], column: str) -> list[float]:
    """A decimal comma is taken wherever it cannot be a thousands separator, and always in a semicolon file."""
    files_with_commas = set()
    for record in records:
        if _DECIMAL_COMMA.fullmatch(str(record[column])):
            files_with_commas.add(record.path)
    return [_number(record, column, record.path in files_with_commas) for record in records]


def _number(record: Record, column: str, file_has_commas: bool) -> float:
    text = str(record[column]).replace("\N{MINUS SIGN}", "-")
    if _is_ambiguous(text, record, file_has_commas):
        raise DataError(
            f"{record.place}: {text!r} could be a decimal or a number in the thousands. "
            "Write the column with decimal points and no thousands separators."
        )
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text) or abs(float(text)) > _FLOAT32_MAX:
        raise DataError(f"{record.place}: {column!r} should be a number, such as 1234.5, but is {shorten(text)!r}.")
    return float(text)


def _is_ambiguous(text: str, record: Record, file_has_commas: bool) -> bool:
    """1,250 is, outside a semicolon file. So is 1.250, in a file whose other numbers have decimal commas."""
    match = _MAYBE_THOUSANDS.fullmatch(text)
    if not match:
        return False
    if match["separator"] == ",":
        return not _is_semicolon_file(record)
    return file_has_commas
