"""Parquet files, Excel workbooks and folders saved by `datasets`. They need the `data` extra."""

import json
from collections.abc import Iterator
from pathlib import Path

from options.tables.errors import reading
from options.tables.workbooks import xlsx_records
from utils.errors import require
from utils.text.compression import open_binary
from utils.text.records import Record, choose_split, cleaned, name_splits
from utils.text.source import DataFile


def parquet_records(path: Path) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "data", f"Reading {path.name}")
    with reading(path, "a Parquet file"), open_binary(path) as file:
        rows = (row for batch in parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield cleaned(Record(row, path, number, "row"))


def splits_of(path: Path) -> list[str]:
    return list(name_splits(split_folders(path)))


def read(file: DataFile) -> Iterator[Record]:
    if file.format == "parquet":
        return parquet_records(file.path)
    if file.format == "datasets":
        return datasets_records(file.path, file.split)
    return xlsx_records(file)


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
    with reading(path, "a folder from save_to_disk"):
        table = datasets.load_from_disk(str(path))

    # A ClassLabel column stores class numbers, with -1 for an unlabelled row. We read it as the names.
    class_names = {name: kind.names for name, kind in table.features.items() if isinstance(kind, datasets.ClassLabel)}
    for number, row in enumerate(table.with_format(None), 1):
        for column, names in class_names.items():
            index = row[column]
            row[column] = None if index in (None, -1) else names[index]
        yield cleaned(Record(row, path, number, "row"))
