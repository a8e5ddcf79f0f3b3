"""Reading labels and numeric targets the same way from every format."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from data_loader.readers import Record, is_empty
from utils.errors import DataError, listing, shorten
from utils.log import log

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?", re.ASCII)


def label_name(value: Any, record: Record | None = None) -> str:
    """1, "1" and 1.0 are the label "1". "007" and "1.10" stay as they are."""
    if isinstance(value, list | dict) and record is not None:
        raise DataError(
            f"{record.place}: expected one label, found {shorten(str(value))}. "
            'For several to a row, set data_loader.type to "MultiLabelLoader".'
        )
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    point = "[.,]" if record is not None and record.delimiter == ";" else r"\."
    whole = re.fullmatch(rf"(-?(?:0|[1-9]\d*)){point}0+", text)
    return whole[1] if whole else text


def label_list(record: Record, column: str, separator: str) -> list[str]:
    """From a list, a list written out in a table's cell, or names joined by `separator`."""
    value = record[column]
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):  # pandas writes ['a', 'b']
            value = ["".join(parts) for parts in re.findall(r"'([^']*)'|\"([^\"]*)\"|([^\s,\[\]][^,\]]*)", value)]
    items = value if isinstance(value, list) else value.split(separator) if isinstance(value, str) else [value]
    trimmed = (item.strip() if isinstance(item, str) else item for item in items)
    return list(dict.fromkeys(label_name(item, record) for item in trimmed if not is_empty(item)))


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then other names as text."""
    return sorted(set(labels), key=lambda name: (float(name) if _NUMBER.fullmatch(name) else math.inf, name))


def warn_about_case(counts: Counter[str]) -> None:
    spellings = defaultdict(list)
    for name, count in sorted(counts.items()):
        spellings[name.casefold()].append(f"{name!r} ({count} rows)")
    for alike in spellings.values():
        if len(alike) > 1:
            log.warning("These labels differ only in case, and are separate classes: %s.", listing(alike))


def numbers(records: Sequence[Record], column: str) -> list[float]:
    """A decimal comma is taken wherever it cannot be a thousands separator, and always in a semicolon file."""
    with_commas = {record.path for record in records if _DECIMAL_COMMA.fullmatch(str(record[column]))}
    values = []
    for record in records:
        text = str(record[column]).replace("\N{MINUS SIGN}", "-")
        thousands = re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,])\d{3}", text)
        if thousands and (record.delimiter != ";" if thousands[1] == "," else record.path in with_commas):
            raise DataError(
                f"{record.place}: {text!r} could be a decimal or a number in the thousands. "
                "Write the column with decimal points and no thousands separators."
            )
        text = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
        if not _NUMBER.fullmatch(text) or abs(float(text)) > 3e38:  # float32
            raise DataError(f"{record.place}: {column!r} should be a number, such as 1234.5, but is {shorten(text)!r}.")
        values.append(float(text))
    return values
