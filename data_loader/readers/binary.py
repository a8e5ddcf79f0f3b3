"""Parquet files, Excel workbooks and folders saved by `datasets`. They need the `data` extra."""

import json
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_loader.readers.records import Record, choose_split, cleaned, fold, name_splits
from utils.errors import DataError, listing, require, shorten
from utils.log import log

MAX_WORKBOOK = 2**30  # bytes once unpacked, since a workbook's text is held in memory


def parquet_records(path: Path) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "data", f"Reading {path.name}")
    try:
        with path.open("rb") as file:
            rows = (row for batch in parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield cleaned(Record(row, path, number, "row"))
    except (OSError, ValueError) as error:
        raise DataError(f"{path} is damaged or is not a Parquet file: {shorten(str(error), 120)}") from None


def xlsx_rows(path: Path, sheet: str | None) -> Iterator[tuple[int, list[Any]]]:
    """Cells as text, the way a CSV file of the sheet would have them."""
    openpyxl = require("openpyxl", "data", f"Reading {path.name}")
    try:
        with path.open("rb") as file:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK:
                raise DataError(f"{path} unpacks to over the limit of {MAX_WORKBOOK:,} bytes. Save it as CSV.")
            with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            pages = {fold(page.title): page for page in book.worksheets if sheet or page.sheet_state == "visible"}
            titles = listing(page.title for page in pages.values())
            if sheet and fold(sheet) not in pages:
                raise DataError(f"{path} has no sheet {sheet!r}. It has: {titles}.")
            page = pages[fold(sheet)] if sheet else next(iter(pages.values()))
            if not sheet and len(pages) > 1:
                log.warning("%s has the sheets %s. Reading the first; data_loader.args.sheet chooses.", path, titles)
            page.reset_dimensions()  # some writers record a wrong size
            for number, cells in enumerate(page.iter_rows(values_only=True), 1):
                yield number, ["" if cell is None else str(cell) for cell in cells]
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is damaged or is not an xlsx workbook: {shorten(str(error), 120)}") from None


def is_datasets_folder(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()


def _split_folders(path: Path) -> list[str]:
    index = path / "dataset_dict.json"
    return json.loads(index.read_bytes())["splits"] if index.is_file() else []


def datasets_splits(path: Path) -> list[str]:
    return list(name_splits(_split_folders(path)))


def datasets_records(path: Path, split: str | None) -> Iterator[Record]:
    datasets = require("datasets", "data", f"Reading {path.name}")
    if folders := _split_folders(path):
        path = path / choose_split(path, folders, split)
    try:
        table = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"{path} is a damaged datasets folder: {shorten(str(error), 120)}") from None
    classes = {name: kind.names for name, kind in table.features.items() if isinstance(kind, datasets.ClassLabel)}
    for number, row in enumerate(table.with_format(None), 1):
        for name, names in classes.items():
            row[name] = None if row[name] in (None, -1) else names[row[name]]
        yield cleaned(Record(row, path, number, "row"))
