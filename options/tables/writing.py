"""Predictions as Parquet or as an Excel workbook, in which text stays text. Both need the `data` extra."""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from utils.errors import UserError, require
from utils.files import to_json
from utils.log import log
from utils.publish.predictions import flat
from utils.types import Json, JsonObject

_ROW_GROUP = 4096
_EXACT_INTEGERS = 10**15  # what a spreadsheet's number holds
_SHEET_ROWS = 2**20 - 1
_SHEET_COLUMNS = 2**14
_CELL_LENGTH = 32_767
# XML has no place for these characters. Excel spells them _x0001_, so such a spelling in the text is escaped too.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _kind_of(value: Json) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "texts"
    if type(value) is int and abs(value) >= 2**53:
        return "long" if abs(value) < 2**63 else "str"
    return type(value).__name__


def _as_text(value: Json) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return to_json(value)


def write_parquet(file: IO[bytes], rows: Iterable[JsonObject]) -> None:
    """A column keeps its type if all its values have one. Otherwise it is text, with other values as JSON."""
    import pyarrow
    import pyarrow.parquet

    kinds: dict[str, set[str]] = {}
    for row in map(flat, rows):
        for name, value in row.items():
            kinds.setdefault(name, set()).add(_kind_of(value))
    fitting = [
        ({"str"}, pyarrow.string()),
        ({"bool"}, pyarrow.bool_()),
        ({"int", "long"}, pyarrow.int64()),
        ({"int", "float"}, pyarrow.float64()),
        ({"texts"}, pyarrow.list_(pyarrow.string())),
    ]
    types = {}
    for name, found in kinds.items():
        types[name] = next((kind for fits, kind in fitting if found - {"NoneType"} <= fits), pyarrow.string())

    schema = pyarrow.schema(types)
    remaining = map(flat, rows)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(remaining, _ROW_GROUP)):
            columns = {name: [row.get(name) for row in group] for name in types}
            for name in types:
                if types[name] == pyarrow.string():
                    columns[name] = list(map(_as_text, columns[name]))
            writer.write_table(pyarrow.table(columns, schema))


def write_xlsx(file: IO[bytes], rows: Iterable[JsonObject]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    columns: dict[str, None] = {}
    count = 0
    for row in map(flat, rows):
        columns |= dict.fromkeys(row)
        count += 1
    if count > _SHEET_ROWS or len(columns) > _SHEET_COLUMNS:
        raise UserError(f"A worksheet cannot hold {count:,} rows of {len(columns):,} columns. Write .csv or .parquet.")

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")
    cut = 0

    def cell(value: Json) -> object:
        nonlocal cut
        is_exact = isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT_INTEGERS)
        if value is None or is_exact:
            return value
        text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", _as_text(value) or "")
        cut += len(text) > _CELL_LENGTH
        written = WriteOnlyCell(sheet, text[:_CELL_LENGTH])
        written.data_type = "s"  # or =1+1 would be a formula, and #N/A an error
        return written

    sheet.append([cell(name) for name in columns])
    for row in map(flat, rows):
        sheet.append([cell(row.get(name)) for name in columns])
    workbook.save(file)
    if cut:
        log.warning(f"{cut} cells are cut at {_CELL_LENGTH:,} characters, which is all that Excel holds.")


def writer_for(path: Path) -> Callable[[IO[bytes], Iterable[JsonObject]], None]:
    """Return the function that writes such a file, if its package is there."""
    is_parquet = path.suffix.lower() == ".parquet"
    require("pyarrow" if is_parquet else "openpyxl", "data", f"Writing {path.name}")
    return write_parquet if is_parquet else write_xlsx
