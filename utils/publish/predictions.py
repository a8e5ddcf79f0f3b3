"""Predictions beside their input's other columns, and in a file of the kind that its name says."""

import csv
import functools
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from utils.errors import UserError
from utils.files import to_json, write_lines_to, writing
from utils.options import load_option
from utils.publish.outputs import output_file
from utils.text.compression import PACKED, packing
from utils.types import JsonObject

_NOT_WRITTEN = (".xls", ".xlsm", ".ods", ".pq", ".pth", ".zst", ".7z", ".tar", ".tgz", ".parquet", ".xlsx", *PACKED)

# What a spreadsheet would run. Some trim a cell before they look at it, and some take full-width signs as plain ones.
_FORMULA = re.compile(
    r"""[\s\x00-\x1f\ufeff]*
    (   [=＝]
      | [+\-@＋－＠]
        (   .*[^\W\d][\w.]{0,99}[(（]                   # a function
          | .*\|[^|]*!                                 # a link to a program
          | (.*[-+*/^&!])?\$?[A-Z]{1,3}\$?\d{1,7}$     # a cell
          | [\d. ]+[+*/^&][-+*/^&\d. ]*\d$             # a sum, but not a phone number
        )
    )""",
    re.DOTALL | re.VERBOSE,
)

Writer = Callable[[IO[bytes], Iterable[JsonObject]], None]


def with_other_columns(prediction: JsonObject, others: JsonObject, reserved: Collection[str] = ()) -> JsonObject:
    """A column whose name is one of ours, or would be in a table, gets input_ before it."""
    if not others:
        return prediction
    taken = {*prediction, *reserved}
    objects = tuple(f"{key}." for key, value in prediction.items() if isinstance(value, dict))
    row = {}
    for name, value in others.items():
        if name in taken or name.startswith(objects):
            name = f"input_{name}"
            while name in others or name in row:
                name = f"input_{name}"
        row[name] = value
    return row | prediction


def check_can_write(path: Path) -> Writer:
    """Return the function that writes such a file. Call it before any time is spent on predicting."""
    folder = next(filter(os.path.exists, path.absolute().parents))
    if not os.path.exists(path) and not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {path}: {folder} is read-only.")
    if path.suffix.lower() in (".parquet", ".xlsx"):
        return load_option("tables", path.name).writer_for(path)

    kind = (path.with_suffix("") if path.suffix.lower() in PACKED else path).suffix.lower()
    if kind in _NOT_WRITTEN:
        raise UserError(
            "-o writes .parquet or .xlsx, or else JSON Lines, .csv or .tsv, perhaps as .gz, .bz2, .xz or .zip."
        )
    if kind in (".csv", ".tsv"):
        return functools.partial(write_delimited, delimiter="," if kind == ".csv" else "\t")
    return _write_json_lines


def write_predictions(path: Path, predictions: Iterable[JsonObject]) -> int:
    """Return their number. They wait in a temporary file, as a table's columns are known only after the last."""
    write = check_can_write(path)
    with tempfile.TemporaryFile() as spool:
        _write_json_lines(spool, predictions)
        with writing(path), output_file(path) as raw, packing(raw, path) as file:
            write(file, _Spooled(spool))
        spool.seek(0)
        return sum(1 for _ in spool)


def _write_json_lines(file: IO[bytes], rows: Iterable[JsonObject]) -> None:
    write_lines_to(file, rows.lines() if isinstance(rows, _Spooled) else map(to_json, rows))


@dataclass
class _Spooled:
    """Rows that can be gone through more than once."""

    file: IO[bytes]

    def lines(self) -> Iterator[str]:
        self.file.seek(0)
        return (line[:-1].decode(errors="replace") for line in self.file)

    def __iter__(self) -> Iterator[JsonObject]:
        return map(json.loads, self.lines())


def _cell(value: object) -> object:
    """Text that would run as a formula gets an apostrophe before it."""
    if isinstance(value, list | dict):
        value = to_json(value)
    if isinstance(value, str) and _FORMULA.match(value):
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
    for row in map(flat, predictions):
        writer.writerow([_cell(row.get(key)) for key in columns])
    text.detach()
