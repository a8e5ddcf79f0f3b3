"""`read_records`: every supported file as one dict per row. docs/data.md lists the formats, settings and limits."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from data_loader.readers import binary, json_files, plain_text, splits, tables
from data_loader.readers.records import Record, is_empty, select
from utils import compression
from utils.config.arguments import Count
from utils.errors import DataError
from utils.text_files import TextFile, local_path

if TYPE_CHECKING:  # utils.types imports torch, which reading a file does not need
    from utils.types import Json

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
_USUAL_DELIMITERS = {"csv": ",", "tsv": "\t"}


def extension(path: Path) -> str:
    """In lower case, and looking past ".gz", ".bz2" and ".xz"."""
    return compression.plain_suffix(path)


def read_records(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    split: str | None = None,
    format: Format | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: Literal["auto", "csv", "none"] = "auto",
    skip_rows: Count = 0,
    sheet: str | None = None,
    keep_blank: bool = False,
    verbatim: Sequence[str] = (),
    keep_raw: bool = False,
    header: Sequence[str] | None = None,
    quote: str | None = None,
    split_column: str | None = None,
    split_values: splits.SplitValues | None = None,
) -> Iterator[Record]:
    """Yield a file's rows, with text trimmed and in Unicode NFC, except in the columns named in `verbatim`.

    With `columns`, a row holds just those, under those names however the file capitalises them; it is an error
    if one is missing. With `keep_raw`, its `raw` still has them all. `split` chooses from a file that holds several.
    `header` names the columns of a table that has no header row, or of JSON rows that are lists.
    Plain text has one row a line, under "text" or the first of `columns`; `keep_blank` keeps its empty lines,
    and the "" rows of a table with one column.
    """
    file = compression.data_file_of(local_path(path))
    needed = list(columns or ())
    kind = kind_of(file, needed, format=format, encoding=encoding, delimiter=delimiter, header=header)
    text_column = needed[0] if needed else "text"

    if kind == "xlsx":
        records = tables.records(file, binary.xlsx_rows(file, sheet), needed, skip_rows, "row", given_header=header)
    elif kind == "parquet":
        records = binary.parquet_records(file)
    elif kind == "datasets":
        records = binary.datasets_records(file, split)
    elif kind == "folders":
        records = plain_text.read_class_folders(file, split, text_column, encoding)
    else:
        text = _open_text(file, encoding)
        if kind in _USUAL_DELIMITERS:
            usual = _USUAL_DELIMITERS[kind]
            records = tables.read_table(text, usual, needed, delimiter, quoting, skip_rows, keep_blank, header, quote)
        elif kind == "text":
            records = plain_text.read_lines(text, text_column, skip_rows, keep_blank)
        elif kind == "fasttext":
            records = plain_text.read_fasttext(text, text_column, skip_rows)
        elif kind == "json":
            records = json_files.read_json(text, split, needed, header)
        else:
            records = json_files.read_json_lines(text, needed, header)

    if split_column:
        records = splits.rows_of_split(records, split_column, split_values, split)
    elif split == "train" and kind != "folders":
        records = splits.notice_unused_column(records, needed)
    if columns:
        records = select(records, columns, verbatim, keep_raw)
    has_rows = False
    for record in records:
        has_rows = True
        yield record
    if not has_rows:
        raise DataError(f"{file} is empty: it has no rows of data.")


def holds_splits(path: Path, **options: "Json") -> list[str]:
    """Which of train, valid and test a file or a folder holds. Empty for one plain table."""
    if column := options.get("split_column"):
        del options["split_column"]
        records = read_records(path, columns=[column], **options)
        return splits.splits_in(records, column, options.get("split_values"))
    path = compression.data_file_of(path)
    kind = _format_of(path, options.get("format"))
    if kind == "json":
        text = _open_text(path, options.get("encoding"))
        return json_files.splits_of(text)
    if kind == "datasets":
        return binary.datasets_splits(path)
    if kind == "folders":
        return plain_text.folder_splits(path)
    return []


def kind_of(path: Path, needed: Sequence[str], **options: "Json") -> str:
    """The format to read it as, given the columns that are wanted of it and the options of `read_records`."""
    file = compression.data_file_of(path)
    kind = _format_of(file, options.get("format"))
    if kind != "text":
        return kind
    if options.get("format") != "text":
        text = _open_text(file, options.get("encoding"))
        if needed and plain_text.is_fasttext(text) and not options.get("header"):
            return "fasttext"
        if needed and tables.is_table(text, needed, options.get("delimiter"), options.get("header")):
            return "tsv"
    if len(needed) > 1 or (options.get("header") and not needed):  # Excel saves tables as .txt
        return "tsv"
    return "text"


def _format_of(file: Path, asked: str | None) -> str:
    """The format that its name or the config gives. What cannot be read as any is an error."""
    if file.is_dir():
        if binary.is_datasets_folder(file):
            return "datasets"
        if plain_text.subfolders(file):
            return "folders"
        raise DataError(f"{file} is a folder with no folder for each class, and not one that save_to_disk wrote.")
    if not compression.is_file(file):
        if file.exists():
            raise DataError(f"{file} is a pipe or a device, which cannot be read twice. Save it to a file.")
        raise DataError(f"There is no file {file}.")

    suffix = extension(file)
    if asked == "folders":  # which says nothing of a single file
        asked = None
    if suffix in _UNSUPPORTED and not asked:
        raise DataError(f"{file}: {suffix} files are not supported. Unpack it, or save it as CSV or xlsx.")
    kind = asked or EXTENSIONS.get(suffix, "text")
    if kind in ("parquet", "xlsx"):
        with contextlib.suppress(*compression.DAMAGED), compression.open_stored(file) as content:
            _check_is_data(file, content.read(200).decode("latin-1"))
    return kind


def _open_text(file: Path, encoding: str | None) -> TextFile:
    text = TextFile(file, encoding)
    _check_is_data(file, text.head)
    return text


def _check_is_data(file: Path, start: str) -> None:
    """Refuse what a failed clone or download leaves under the data's name."""
    start = start.lstrip().lower()
    if start.startswith("version https://git-lfs.github.com/spec"):
        raise DataError(f"{file}, line 1: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if start.startswith(("<!doctype html", "<html")):
        raise DataError(f"{file}, line 1: this is an HTML page, not the data. Download it from its raw address.")
