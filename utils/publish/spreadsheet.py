"""Predictions as a table that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from utils.files import atomic_write, to_json

DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Some spreadsheets trim a cell before they look at it, and some take full-width signs as the plain ones.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?", re.ASCII)


def _cell(value: Any) -> Any:
    value = to_json(value) if isinstance(value, list | dict) else value
    runs = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if runs else value


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in row.items():
        flat |= {f"{key}.{name}": value[name] for name in sorted(value)} if isinstance(value, dict) else {key: value}
    return flat


def write_table(path: Path, predictions: Sequence[dict[str, Any]]) -> None:
    """Text that would run as a formula gets an apostrophe before it. Excel needs the BOM to read UTF-8."""
    columns = list(dict.fromkeys(key for row in predictions for key in _flat(row)))
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", "replace", newline="")
        writer = csv.writer(text, delimiter=DELIMITERS[path.suffix.lower()], quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(key)) for key in columns] for row in map(_flat, predictions))
        text.detach()
