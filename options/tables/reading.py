"""Parquet files, Excel workbooks and folders saved by `datasets`. They need the `data` extra."""

import contextlib
import itertools
import json
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

from utils.errors import DataError, format_names, one_line, require
from utils.log import warn_once
from utils.text.compression import open_binary
from utils.text.files import MAX_DOCUMENT
from utils.text.records import Record, choose_split, cleaned, fold, name_splits
from utils.text.source import DataFile
from utils.text.tables import Rows, find_header, first_rows, table_records


def parquet_records(path: Path) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "data", f"Reading {path.name}")
    with _reading(path, "a Parquet file"), open_binary(path) as file:
        rows = (row for batch in parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield cleaned(Record(row, path, number, "row"))


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, SyntaxError) as error:
        raise DataError(f"{path} is damaged or is not {kind}: {one_line(error, 120)}") from None


def splits_of(path: Path) -> list[str]:
    return list(name_splits(split_folders(path)))


def read(file: DataFile) -> Iterator[Record]:
    if file.format == "parquet":
        return parquet_records(file.path)
    if file.format == "datasets":
        return datasets_records(file.path, file.split)
    return xlsx_records(file)


def xlsx_records(file: DataFile) -> Iterator[Record]:
    ahead, rows = itertools.tee(_xlsx_rows(file.path, file.sheet, file.skip_rows))
    sample = list(first_rows(ahead))
    del ahead  # or it would keep every row
    if sample:
        yield from table_records(file, find_header(file, sample, "row"), rows, "row")


def _xlsx_rows(path: Path, sheet: str | None, skip_rows: int) -> Rows:
    """Yield cells as text, as a CSV file of the sheet would have them. The default is the first visible sheet."""
    openpyxl = require("openpyxl", "data", f"Reading {path.name}")
    with _reading(path, "an xlsx workbook"), open_binary(path) as file:
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_DOCUMENT:
            raise DataError(f"{path} unpacks to over the limit of {MAX_DOCUMENT:,} bytes. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)

        sheets = {fold(each.title): each for each in workbook.worksheets if sheet or each.sheet_state == "visible"}
        titles = format_names(each.title for each in sheets.values())
        if sheet and fold(sheet) not in sheets:
            raise DataError(f"{path} has no sheet {sheet!r}. It has: {titles}.")
        if not sheet and len(sheets) > 1:
            warn_once(f"{path} has the sheets {titles}. Reading the first; data_loader.args.sheet chooses.")

        worksheet = sheets[fold(sheet or next(iter(sheets)))]
        worksheet.reset_dimensions()  # some writers record a wrong size
        for number, cells in enumerate(worksheet.iter_rows(values_only=True), 1):
            if number > skip_rows:
                yield number, ["" if cell is None else str(cell) for cell in cells]


def split_folders(path: Path) -> list[str]:
    """A DatasetDict has a folder for each split. One Dataset has none."""
    index = path / "dataset_dict.json"
    if not index.is_file():
        return []
    return json.loads(index.read_bytes())["splits"]


def datasets_records(path: Path, split: str | None) -> Iterator[Record]:
    datasets = require("datasets", "data", f"Reading {path.name}")
    folders = split_folders(path)
    if folders:
        path = path / choose_split(path, folders, split)
    with _reading(path, "a folder from save_to_disk"):
        table = datasets.load_from_disk(str(path))

    # A ClassLabel column stores class numbers, with -1 for an unlabelled row. We read it as the names.
    class_names = {name: kind.names for name, kind in table.features.items() if isinstance(kind, datasets.ClassLabel)}
    for number, row in enumerate(table.with_format(None), 1):
        for column, names in class_names.items():
            index = row[column]
            row[column] = None if index in (None, -1) else names[index]
        yield cleaned(Record(row, path, number, "row"))
