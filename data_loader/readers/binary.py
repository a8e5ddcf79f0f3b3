"""Parquet files, Excel workbooks and folders saved by `datasets`. They need the `data` extra."""

import json
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Protocol

from data_loader.readers.records import Record, choose_split, cleaned, fold, name_splits
from utils.compression import DAMAGED, open_stored
from utils.errors import DataError, listing, require, shorten
from utils.log import log

MAX_WORKBOOK = 2**30  # bytes once unpacked, since a workbook's text is held in memory


class _Worksheet(Protocol):
    """What we use of an openpyxl worksheet."""

    title: str
    sheet_state: str

    def reset_dimensions(self) -> None: ...
    def iter_rows(self, *, values_only: bool) -> Iterator[Sequence[object]]: ...


def parquet_records(path: Path) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "data", f"Reading {path.name}")
    try:
        with open_stored(path) as file:
            number = 0
            for batch in parquet.ParquetFile(file).iter_batches(1024):
                for row in batch.to_pylist():
                    number += 1
                    yield cleaned(Record(row, path, number, "row"))
    except (*DAMAGED, ValueError) as error:
        raise DataError(f"{path} is damaged or is not a Parquet file: {shorten(str(error), 120)}") from None


def xlsx_rows(path: Path, sheet: str | None) -> Iterator[tuple[int, list[str]]]:
    """Cells as text, the way a CSV file of the sheet would have them."""
    openpyxl = require("openpyxl", "data", f"Reading {path.name}")
    try:
        with open_stored(path) as file:
            _check_unpacked_size(path, file)
            with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            worksheet = _choose_worksheet(path, workbook.worksheets, sheet)
            worksheet.reset_dimensions()  # some writers record a wrong size
            for number, cells in enumerate(worksheet.iter_rows(values_only=True), 1):
                yield number, ["" if cell is None else str(cell) for cell in cells]
    except (*DAMAGED, ValueError, KeyError, SyntaxError) as error:
        raise DataError(f"{path} is damaged or is not an xlsx workbook: {shorten(str(error), 120)}") from None


def _check_unpacked_size(path: Path, file: IO[bytes]) -> None:
    parts = zipfile.ZipFile(file).infolist()
    if sum(part.file_size for part in parts) > MAX_WORKBOOK:
        raise DataError(f"{path} unpacks to over the limit of {MAX_WORKBOOK:,} bytes. Save it as CSV.")


def _choose_worksheet(path: Path, worksheets: Sequence[_Worksheet], name: str | None) -> _Worksheet:
    """The one with that name, even if it is hidden. With no name, the first that is visible."""
    if not name:
        worksheets = [sheet for sheet in worksheets if sheet.sheet_state == "visible"]
    by_title = {fold(sheet.title): sheet for sheet in worksheets}
    titles = listing(sheet.title for sheet in by_title.values())
    if name:
        if fold(name) not in by_title:
            raise DataError(f"{path} has no sheet {name!r}. It has: {titles}.")
        return by_title[fold(name)]
    if len(by_title) > 1:
        log.warning("%s has the sheets %s. Reading the first; data_loader.args.sheet chooses.", path, titles)
    return next(iter(by_title.values()))


def is_datasets_folder(path: Path) -> bool:
    """Whether `save_to_disk` wrote it, for a DatasetDict or for one Dataset."""
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()


def _split_folders(path: Path) -> list[str]:
    """A DatasetDict has a folder for each split. One Dataset has none."""
    index = path / "dataset_dict.json"
    if not index.is_file():
        return []
    return json.loads(index.read_bytes())["splits"]


def datasets_splits(path: Path) -> list[str]:
    return list(name_splits(_split_folders(path)))


def datasets_records(path: Path, split: str | None) -> Iterator[Record]:
    datasets = require("datasets", "data", f"Reading {path.name}")
    folders = _split_folders(path)
    if folders:
        path = path / choose_split(path, folders, split)
    try:
        table = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"{path} is a damaged datasets folder: {shorten(str(error), 120)}") from None

    # A ClassLabel column stores class numbers, with -1 for an unlabelled row. We read it as the names.
    class_names = {}
    for column, feature in table.features.items():
        if isinstance(feature, datasets.ClassLabel):
            class_names[column] = feature.names
    for number, row in enumerate(table.with_format(None), 1):
        for column, names in class_names.items():
            index = row[column]
            row[column] = None if index in (None, -1) else names[index]
        yield cleaned(Record(row, path, number, "row"))
