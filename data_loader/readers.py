"""`read_records`: every supported file as one dict per row. docs/data.md lists the formats, settings and limits."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from utils import shell
from utils.errors import DataError
from utils.options import has_option, load_option
from utils.text.compression import data_file_of, extension
from utils.text.delimited import is_table, read_delimited
from utils.text.files import check_is_data, is_datasets_folder, local_path, subfolders
from utils.text.json_files import read_json
from utils.text.records import Record, clean, fold, is_empty, select, split_called
from utils.text.source import DataFile, Format
from utils.types import Json
from utils.untrusted import check_may_read_data

__all__ = ["Format", "Record", "holds_splits", "is_empty", "read_records"]

EXTENSIONS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".tab": "tsv",
    ".ndjson": "jsonl",
    ".txt": "text",
    ".pq": "parquet",
    ".xlsm": "xlsx",
}
# Any other unknown extension is read as plain text.
_UNSUPPORTED = (".xls", ".ods", ".numbers", ".zip", ".zst", ".7z", ".rar")


def read_records(
    path: str | os.PathLike[str],
    *,
    verbatim: Sequence[str] = (),
    keep_raw: bool = False,
    may_mix_splits: bool = False,
    **settings: Json,
) -> Iterator[Record]:
    """Yield a file's rows, with text trimmed and in Unicode NFC, except in the columns named in `verbatim`.

    `settings` are those of DataFile. With `columns`, a row holds just those, under those names however the file
    capitalises them; it is an error if one is missing. With `keep_raw`, its `raw` still has them all.
    """
    file = data_file(path, **settings)
    records = records_of(file)
    first = next(records, None)
    if first is None:
        raise DataError(f"{file.path} is empty: it has no rows of data.")
    records = itertools.chain([first], records)

    if file.split and file.split_column:
        records = load_option("layouts", "split_column").rows_of_split(file, first, records)
    elif file.split == "train" and not may_mix_splits:
        records = _of_one_split(file, first, records)
    yield from select(records, file.columns, verbatim, keep_raw) if file.columns else records


def _of_one_split(file: DataFile, first: Record, records: Iterator[Record]) -> Iterator[Record]:
    """Yield the training rows, unless a column that is not read says that they are of several splits."""
    splits = {name: set[str]() for name in first if fold(name) not in map(fold, file.columns)}
    for record in records:
        for name, found in splits.items():
            if split := split_called(record.get(name)):
                found.add(split)
            if len(found) > 1:
                raise DataError(
                    f"{record.place}: the column {name!r} names splits, and all its rows would be trained on. "
                    "To follow it, "
                    f"add --set {shell.quote(f'data_loader.args.split_column={name}')}. "
                    "split_values can put others in train."
                )
        yield record


def data_file(path: str | os.PathLike[str], columns: Sequence[str] | None = None, **settings: Json) -> DataFile:
    """Return the file with its settings, and with the format to read it as."""
    check_may_read_data(path)
    file = DataFile(data_file_of(local_path(path)), columns or (), **settings)
    file.format = _format_of(file)
    return file


def records_of(file: DataFile) -> Iterator[Record]:
    if file.format in ("csv", "tsv"):
        return read_delimited(file, "," if file.format == "csv" else "\t")
    if file.format in ("json", "jsonl"):
        return read_json(file, file.format == "jsonl")
    if file.format == "text":
        name = file.text_column
        lines = (Record({name: clean(line)}, file.path, number, raw={name: line}) for number, line in file.text_lines())
        return (line for line in lines if line[name] or file.keep_blank)
    return _option_for(file).read(file)


def _option_for(file: DataFile) -> ModuleType:
    return load_option("layouts" if file.format in ("fasttext", "folders") else "tables", str(file.path))


def holds_splits(path: Path, **settings: Json) -> list[str]:
    """Return which of train, valid and test a file or a folder holds. Empty for one plain table."""
    file = data_file(path, **settings)
    if file.path.is_dir():
        return _option_for(file).splits_of(file.path)
    return load_option("layouts").splits_in(file) if has_option("layouts") else []


def _format_of(file: DataFile) -> str:
    path = file.path
    if is_datasets_folder(path):
        return "datasets"
    if path.is_dir() and subfolders(path):
        return "folders"
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is a pipe, a device, or a folder with no folder for each class. Name a file.")

    asked = None if file.format == "folders" else file.format  # which says nothing of one file
    if extension(path) in _UNSUPPORTED and not asked:
        raise DataError(f"{path}: {extension(path)} files are not supported. Unpack it, or save it as CSV or xlsx.")
    check_is_data(path, file.start)
    kind = asked or EXTENSIONS.get(extension(path), "text")
    if kind != "text":
        return kind

    may_guess = file.columns and not asked
    if may_guess and not file.header and file.start.lstrip().startswith("__label__"):
        return "fasttext"
    needs_table = len(file.columns) > 1 or (file.header and not file.columns)
    return "tsv" if needs_table or (may_guess and is_table(file)) else "text"  # Excel saves tables as .txt
