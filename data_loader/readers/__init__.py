"""`read_records`: every supported file as one dict per row. docs/data.md lists the formats, settings and limits."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from data_loader.readers import binary, json_files, tables
from data_loader.readers.records import Record, clean, is_empty, select
from utils.config.arguments import Count
from utils.errors import DataError
from utils.text_files import TextFile, local_path

if TYPE_CHECKING:  # utils.types imports torch, which reading a file does not need
    from utils.types import Json

__all__ = ["Format", "Record", "holds_splits", "is_empty", "read_records"]

Format = Literal["csv", "tsv", "json", "jsonl", "text", "parquet", "xlsx", "datasets"]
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
_UNSUPPORTED = (".xls", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".zst")
_USUAL_DELIMITERS = {"csv": ",", "tsv": "\t"}


def extension(path: Path) -> str:
    """In lower case, and looking past ".gz"."""
    name = path.name.lower().removesuffix(".gz")
    return Path(name).suffix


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
) -> Iterator[Record]:
    """Yield a file's rows, with text trimmed and in Unicode NFC, except in the columns named in `verbatim`.

    With `columns`, a row holds just those, under those names however the file capitalises them; it is an error
    if one is missing. `split` chooses from a file that holds several.
    Plain text has one row a line, under "text" or the first of `columns`; `keep_blank` keeps its empty lines,
    and the "" rows of a table with one column.
    """
    file = local_path(path)
    kind = _format_of(file, format)
    needed = columns or ()
    if kind == "text" and len(needed) > 1:  # Excel saves tables as .txt
        kind = "tsv"

    if kind == "xlsx":
        records = tables.records(file, binary.xlsx_rows(file, sheet), needed, skip_rows, "row")
    elif kind == "parquet":
        records = binary.parquet_records(file)
    elif kind == "datasets":
        records = binary.datasets_records(file, split)
    else:
        text = _open_text(file, encoding)
        if kind in _USUAL_DELIMITERS:
            usual = _USUAL_DELIMITERS[kind]
            records = tables.read_table(text, usual, needed, delimiter, quoting, skip_rows, keep_blank)
        elif kind == "text":
            column = needed[0] if needed else "text"
            records = _read_lines(text, column, skip_rows, keep_blank)
        elif kind == "json":
            records = json_files.read_json(text, split)
        else:
            records = json_files.read_json_lines(text)

    if columns:
        records = select(records, columns, verbatim)
    has_rows = False
    for record in records:
        has_rows = True
        yield record
    if not has_rows:
        raise DataError(f"{file} is empty: it has no rows of data.")


def holds_splits(path: Path, **options: "Json") -> list[str]:
    """Which of train, valid and test a JSON file or a datasets folder holds. Empty for one plain table."""
    kind = _format_of(path, options.get("format"))
    if kind == "json":
        text = _open_text(path, options.get("encoding"))
        return json_files.splits_of(text)
    if kind == "datasets":
        return binary.datasets_splits(path)
    return []


def _format_of(file: Path, asked: str | None) -> str:
    """The format to read it as. What cannot be read as any is an error."""
    if not file.exists():
        raise DataError(f"There is no file {file}.")
    if file.is_dir():
        if not binary.is_datasets_folder(file):
            raise DataError(f"{file} is a folder, and not one that datasets' save_to_disk wrote.")
        return "datasets"
    if not file.is_file():
        raise DataError(f"{file} is a pipe or a device, which cannot be read twice. Save it to a file.")

    suffix = extension(file)
    if suffix in _UNSUPPORTED and not asked:
        raise DataError(f"{file}: {suffix} files are not supported. Unpack it, or save it as CSV or xlsx.")
    kind = asked or EXTENSIONS.get(suffix, "text")
    if kind in ("parquet", "xlsx"):
        with file.open("rb") as content:
            start = content.read(200)
        _check_is_data(file, start.decode("latin-1"))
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


def _read_lines(text: TextFile, column: str, skip_rows: int, keep_blank: bool) -> Iterator[Record]:
    for number, line in text.lines():
        if number <= skip_rows:
            continue
        value = clean(line)
        if value or keep_blank:
            yield Record({column: value}, text.path, number, raw={column: line.rstrip("\r\n")})
