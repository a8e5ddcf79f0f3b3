"""Predictions beside their input's other columns, and in a file of the kind that its name says."""

import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

from utils.errors import UserError, require
from utils.files import to_json, writing
from utils.publish import spreadsheet, typed_tables
from utils.publish.outputs import output_file
from utils.text.compression import CODECS, packing
from utils.types import JsonObject

_PACKED = (*CODECS, ".zip")
_PACKAGES = {".parquet": "pyarrow", ".xlsx": "openpyxl"}
_NOT_WRITTEN = (".xls", ".xlsm", ".ods", ".pq", ".pth", ".zst", ".7z", ".tar", ".tgz", *_PACKED)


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


def _format_of(path: Path) -> str:
    """Return the suffix, looking past that of the compression."""
    return (path.with_suffix("") if path.suffix.lower() in _PACKED else path).suffix.lower()


def check_can_write(path: Path) -> None:
    """Before any time is spent on predicting."""
    kind = _format_of(path)
    if kind in _NOT_WRITTEN or (kind in _PACKAGES and kind != path.suffix.lower()):
        raise UserError(
            "-o writes .parquet or .xlsx, or else JSON Lines, .csv or .tsv, perhaps as .gz, .bz2, .xz or .zip."
        )
    if kind in _PACKAGES:
        require(_PACKAGES[kind], "data", f"Writing {path.name}")
    folder = next(filter(os.path.exists, path.absolute().parents))
    if not os.path.exists(path) and not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {path}: {folder} is read-only.")


def write_predictions(path: Path, predictions: Iterable[JsonObject]) -> int:
    """Returns their number. They wait in a temporary file, as a table's columns are known only after the last."""
    with tempfile.TemporaryFile() as spool:
        count = 0
        for row in predictions:
            spool.write(f"{to_json(row)}\n".encode(errors="surrogateescape"))
            count += 1

        kind = _format_of(path)
        rows = _Spooled(spool)
        with writing(path), output_file(path) as raw, packing(raw, path) as file:
            if kind in spreadsheet.DELIMITERS:
                spreadsheet.write_delimited(file, rows, spreadsheet.DELIMITERS[kind])
            elif kind == ".parquet":
                typed_tables.write_parquet(file, rows)
            elif kind == ".xlsx":
                typed_tables.write_xlsx(file, rows)
            else:
                spool.seek(0)
                file.writelines(spool)
    return count


class _Spooled:
    """Rows that can be gone through more than once."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def __iter__(self) -> Iterator[JsonObject]:
        self.file.seek(0)
        for line in self.file:
            yield json.loads(line.decode(errors="replace"))
