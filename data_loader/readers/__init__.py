"""`read_records`: every supported file as one dict per row. docs/data.md lists the formats, settings and limits."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from data_loader.readers import binary, json_files, tables
from data_loader.readers.records import Record, clean, is_empty, select
from utils.config.arguments import Count
from utils.errors import DataError
from utils.text_files import TextFile, local_path

__all__ = ["Format", "Record", "holds_splits", "is_empty", "read_records"]

Format = Literal["csv", "tsv", "json", "jsonl", "text", "parquet", "xlsx", "datasets"]
EXTENSIONS = {
    **{f".{name}": name for name in ("csv", "tsv", "json", "jsonl", "parquet", "xlsx")},
    **{".tab": "tsv", ".ndjson": "jsonl", ".txt": "text", ".pq": "parquet", ".xlsm": "xlsx"},
}


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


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
) -> Iterator[Record]:
    """Yield a file's rows, with text trimmed and in Unicode NFC.

    With `columns`, a row holds just those, under those names however the file capitalises them; it is an error
    if one is missing. `split` chooses from a file that holds several.
    Plain text has one row a line, under "text" or the first of `columns`; `keep_blank` keeps its empty lines,
    and the "" rows of a table with one column.
    """
    file = local_path(path)
    kind = _format_of(file, format)
    needed = columns or ()
    rows: Iterator[Record]
    if kind == "xlsx":
        rows = tables.records(file, binary.xlsx_rows(file, sheet), needed, skip_rows, "row")
    elif kind in ("parquet", "datasets"):
        rows = binary.parquet_records(file) if kind == "parquet" else binary.datasets_records(file, split)
    else:
        text = TextFile(file, encoding)
        _check_is_data(text.path, text.head)
        if kind == "text" and len(needed) > 1:  # Excel saves tables as .txt
            kind = "tsv"
        if kind in ("csv", "tsv"):
            rows = tables.read_table(
                text, "," if kind == "csv" else "\t", needed, delimiter, quoting, skip_rows, keep_blank
            )
        elif kind == "text":
            rows = _lines(text, needed[0] if needed else "text", skip_rows, keep_blank)
        else:
            rows = json_files.read_json(text, split) if kind == "json" else json_files.read_json_lines(text)
    count = 0
    for record in select(rows, columns) if columns else rows:
        count += 1
        yield record
    if not count:
        raise DataError(f"{file} is empty: it has no rows of data.")


def holds_splits(path: Path, **options: Any) -> list[str]:
    """Which of train, valid and test a JSON file or a datasets folder holds. Empty for one plain table."""
    kind = _format_of(path, options.get("format"))
    if kind == "json":
        text = TextFile(path, options.get("encoding"))
        _check_is_data(text.path, text.head)
        return json_files.splits_of(text)
    return binary.datasets_splits(path) if kind == "datasets" else []


def _format_of(file: Path, asked: str | None) -> str:
    if not file.exists():
        raise DataError(f"There is no file {file}.")
    if file.is_dir():
        if not binary.is_datasets_folder(file):
            raise DataError(f"{file} is a folder, and not one that datasets' save_to_disk wrote.")
        return "datasets"
    if not file.is_file():
        raise DataError(f"{file} is a pipe or a device, which cannot be read twice. Save it to a file.")
    if extension(file) in (".xls", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".zst") and not asked:
        raise DataError(f"{file}: {extension(file)} files are not supported. Unpack it, or save it as CSV or xlsx.")
    kind = asked or EXTENSIONS.get(extension(file), "text")
    if kind in ("parquet", "xlsx"):
        with file.open("rb") as content:
            _check_is_data(file, content.read(200).decode("latin-1"))
    return kind


def _check_is_data(file: Path, start: str) -> None:
    start = start.lstrip().lower()
    if start.startswith("version https://git-lfs.github.com/spec"):
        raise DataError(f"{file}, line 1: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if start.startswith(("<!doctype html", "<html")):
        raise DataError(f"{file}, line 1: this is an HTML page, not the data. Download it from its raw address.")


def _lines(text: TextFile, column: str, skip_rows: int, keep_blank: bool) -> Iterator[Record]:
    for number, line in text.lines():
        if number > skip_rows and ((value := clean(line)) or keep_blank):
            yield Record({column: value}, text.path, number)
