"""Predictions as a table that a spreadsheet opens safely."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from typing import IO

from utils.errors import format_names
from utils.files import to_json
from utils.log import log
from utils.types import JsonObject

DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Some spreadsheets trim a cell before they look at it, and some take full-width signs as the plain ones.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?", re.ASCII)


def _cell(value: object) -> object:
    """Text that would run as a formula gets an apostrophe before it."""
    if isinstance(value, list | dict):
        value = to_json(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def flat(row: JsonObject) -> JsonObject:
    """An object, such as the probabilities, becomes a column for each of its keys."""
    cells: JsonObject = {}
    for key, value in row.items():
        if isinstance(value, dict):
            cells |= {f"{key}.{name}": value[name] for name in sorted(value)}
        else:
            cells[key] = value
    return cells


def write_delimited(file: IO[bytes], predictions: Iterable[JsonObject], delimiter: str) -> None:
    """It goes through the predictions twice."""
    columns = list(dict.fromkeys(key for row in predictions for key in flat(row)))
    text = io.TextIOWrapper(file, "utf-8-sig", "replace", newline="")  # Excel needs the BOM to read UTF-8
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    guarded = Counter[str]()
    for row in map(flat, predictions):
        writer.writerow([_cell(row.get(key)) for key in columns])
        guarded.update(key for key, value in row.items() if isinstance(value, str) and _cell(value) != value)
    if guarded:
        log.warning(
            f"{guarded.total():,} cells of {format_names(guarded)} got an apostrophe before them, so as not to run as "
            "formulas. To keep them as they are, write .jsonl, .parquet or .xlsx."
        )
    text.detach()
