"""`read_records`: every supported file as one dict per row. docs/data.md lists the formats, settings and limits."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt

from utils.errors import DataError
from utils.log import warn_once
from utils.text import binary, plain_text
from utils.text.advice import as_flag
from utils.text.compression import data_file_of, extension
from utils.text.delimited import DelimitedFile, is_table, read_delimited
from utils.text.files import check_is_data, local_path, read_start
from utils.text.json_files import json_splits, read_json
from utils.text.records import SPLIT_NAMES, Record, fold, is_empty, name_splits, select
from utils.text.splits import SplitValues, rows_of_split, with_splits
from utils.types import Json
from utils.untrusted import check_may_read_data

__all__ = ["Format", "Record", "holds_splits", "is_empty", "read_records"]

Format = Literal["csv", "tsv", "json", "jsonl", "text", "parquet", "xlsx", "datasets", "fasttext", "folders"]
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
    columns: Sequence[str] | None = None,
    split: str | None = None,
    format: Format | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: Literal["auto", "csv", "none"] = "auto",
    skip_rows: NonNegativeInt = 0,
    sheet: str | None = None,
    keep_blank: bool = False,
    verbatim: Sequence[str] = (),
    keep_raw: bool = False,
    header: Sequence[str] | None = None,
    quote: str | None = None,
    split_column: str | None = None,
    split_values: SplitValues | None = None,
) -> Iterator[Record]:
    """Yield a file's rows, with text trimmed and in Unicode NFC, except in the columns named in `verbatim`.

    With `columns`, a row holds just those, under those names however the file capitalises them; it is an error
    if one is missing. With `keep_raw`, its `raw` still has them all. `split` chooses from a file that holds several.
    `header` names the columns of a table that has no header row, or of JSON rows that are lists.
    Plain text has one row a line, under "text" or the first of `columns`; `keep_blank` keeps its empty lines,
    and the "" rows of a table with one column.
    """
    check_may_read_data(path)
    file = data_file_of(local_path(path))
    needed = list(columns or ())
    kind = kind_of(file, needed, format=format, encoding=encoding, delimiter=delimiter, header=header)
    text_column = needed[0] if needed else "text"

    if kind in ("csv", "tsv"):
        delimited = DelimitedFile(file, encoding, skip_rows + 1, "," if kind == "csv" else "\t", quote or '"')
        records = read_delimited(delimited, needed, delimiter, quoting, header, keep_blank)
    elif kind in ("json", "jsonl"):
        records = read_json(file, encoding, kind == "jsonl", split, needed, header)
    elif kind in ("text", "fasttext"):
        records = plain_text.read_plain_text(file, encoding, text_column, skip_rows, keep_blank, kind == "fasttext")
    elif kind == "xlsx":
        records = binary.xlsx_records(file, sheet, skip_rows, needed, header)
    elif kind == "parquet":
        records = binary.parquet_records(file)
    elif kind == "datasets":
        records = binary.datasets_records(file, split)
    else:
        records = plain_text.read_class_folders(file, split, text_column, encoding)

    first = next(records, None)
    if first is None:
        raise DataError(f"{file} is empty: it has no rows of data.")
    if split == "train" and not split_column and "split" in set(map(fold, first)) - set(map(fold, needed)):
        warn_once(
            f"{file} has a column called split, which is not used: all its rows are trained on, "
            f"whatever it says. To follow it, add {as_flag('split_column', 'split')}"
        )

    if split and split_column:
        records = rows_of_split(first, records, split_column, split_values, split)
    else:
        records = itertools.chain([first], records)
    yield from select(records, columns, verbatim, keep_raw) if columns else records


def holds_splits(path: Path, **options: Json) -> list[str]:
    """Return which of train, valid and test a file or a folder holds. Empty for one plain table."""
    if column := options.get("split_column"):
        records = read_records(path, columns=[column], **options)
        found = {split for split, _ in with_splits(records, column, options.get("split_values"))}
        return [split for split in SPLIT_NAMES if split in found]

    path = data_file_of(path)
    kind = kind_of(path, [], **options)
    if kind == "json":
        return json_splits(path, options.get("encoding"))
    if kind == "datasets":
        return list(name_splits(binary.split_folders(path)))
    return plain_text.folder_splits(path) if kind == "folders" else []


def kind_of(path: Path, needed: Sequence[str], **options: Json) -> str:
    """Return the format to read it as, given the columns that are wanted of it and the options of `read_records`."""
    file = data_file_of(path)
    if binary.is_datasets_folder(file):
        return "datasets"
    if file.is_dir() and plain_text.subfolders(file):
        return "folders"
    if file.exists() and not file.is_file():
        raise DataError(f"{file} is a pipe, a device, or a folder with no folder for each class. Name a file.")

    asked = None if options.get("format") == "folders" else options.get("format")  # which says nothing of one file
    if extension(file) in _UNSUPPORTED and not asked:
        raise DataError(f"{file}: {extension(file)} files are not supported. Unpack it, or save it as CSV or xlsx.")
    encoding, header = options.get("encoding"), options.get("header")
    start = read_start(file, encoding)
    check_is_data(file, start)

    kind = asked or EXTENSIONS.get(extension(file), "text")
    if kind != "text":
        return kind
    if needed and not asked and not header and start.lstrip().startswith("__label__"):
        return "fasttext"
    # Excel saves tables as .txt.
    if len(needed) > 1 or (header and not needed):
        return "tsv"
    if (
        needed
        and not asked
        and is_table(DelimitedFile(file, encoding, delimiter="\t"), needed, options.get("delimiter"), header)
    ):
        return "tsv"
    return "text"
