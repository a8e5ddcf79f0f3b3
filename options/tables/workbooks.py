"""Reading the sheets of an Excel workbook as tables of text."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from options.tables.errors import reading
from utils.errors import DataError, format_names, require, shorten
from utils.text.compression import open_binary
from utils.text.files import MAX_DOCUMENT
from utils.text.records import Record, clean, fold
from utils.text.source import DataFile
from utils.text.tables import Row, Rows, find_header, first_rows, table_records

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

EVERY_SHEET = "*"  # which no sheet can be called
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")  # Excel writes a carriage return as _x000D_


def xlsx_records(file: DataFile) -> Iterator[Record]:
    require("openpyxl", "data", f"Reading {file.path.name}")
    with reading(file.path, "an xlsx workbook"), open_binary(file.path) as source:
        if sum(part.file_size for part in zipfile.ZipFile(source).infolist()) > MAX_DOCUMENT:
            raise DataError(f"{file.path} unpacks to over the limit of {MAX_DOCUMENT:,} bytes. Save it as CSV.")
        sheets = _chosen_sheets(file, _load_workbook(source))
        for sheet in sheets:
            unit = f"sheet {sheet.title!r}, row" if len(sheets) > 1 else "row"
            ahead, rows = itertools.tee(_rows(sheet, file.skip_rows))
            sample = list(first_rows(ahead))
            del ahead  # or it would keep every row
            if sample:
                header = find_header(file, sample, unit)
                yield from table_records(file, header, _within_columns(rows, header, f"{file.path}, {unit}"), unit)


def _load_workbook(source: IO[bytes]) -> "Workbook":
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.constants import SHARED_STRINGS
    from openpyxl.xml.functions import iterparse

    class Reader(ExcelReader):
        def read_strings(self) -> None:
            """openpyxl's own takes every x005F_ out, after which a typed _x000D_ looks like an escape."""
            if (part := self.package.find(SHARED_STRINGS)) is None:
                return
            with self.archive.open(part.PartName[1:]) as strings:
                for _, node in iterparse(strings):
                    if node.tag.endswith("}si"):
                        self.shared_strings.append(Text.from_tree(node).content)
                        node.clear()

    with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
        reader = Reader(source, read_only=True, data_only=True)
        reader.read()
    return reader.wb


def _chosen_sheets(file: DataFile, workbook: "Workbook") -> list["ReadOnlyWorksheet"]:
    """Return the one that is named, or else those that are visible and not empty."""
    sheets = workbook.worksheets
    if file.sheet and file.sheet != EVERY_SHEET:
        if named := [sheet for sheet in sheets if fold(sheet.title) == fold(file.sheet)]:
            return named
        titles = format_names(sheet.title for sheet in sheets)
        raise DataError(f"{file.path} has no sheet {file.sheet!r}. It has: {titles}.")
    sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible" and next(first_rows(_rows(sheet, 0)), None)]
    if len(sheets) > 1 and not file.sheet:
        raise DataError(
            f"{file.path} has data in the sheets {format_names(sheet.title for sheet in sheets)}. "
            f'Set data_loader.args.sheet to the one to read, or to "{EVERY_SHEET}" for all of them.'
        )
    return sheets


def _rows(sheet: "ReadOnlyWorksheet", skip_rows: int) -> Rows:
    """Yield cells as text, as a CSV file of the sheet would have them."""
    sheet.reset_dimensions()  # some writers record a wrong size
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > skip_rows:
            yield number, ["" if cell is None else _unescaped(str(cell)) for cell in cells]


def _unescaped(text: str) -> str:
    text, count = _ESCAPE.subn(lambda match: chr(int(match[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if count else text  # an emoji takes two


def _within_columns(rows: Rows, header: Row, where: str) -> Rows:
    """Refuse a value under no name, which may be the rest of a text. Those before the first name only number rows."""
    named = {place for place, name in enumerate(header.names) if name}
    first = min(named)
    for number, cells in rows:
        stray = [place for place in range(first, len(cells)) if place not in named and clean(cells[place])]
        if stray and number > header.line:
            raise DataError(
                f"{where} {number}: {shorten(cells[stray[0]])!r} is in column {stray[0] + 1}, which has no name. "
                "Move it to where it belongs, or name that column in the header (or in data_loader.args.columns)."
            )
        yield number, cells
