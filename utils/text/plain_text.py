"""Plain text: a row a line, fastText's labelled lines, and a file for each text in a folder for each class."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from utils.errors import DataError
from utils.log import warn_once
from utils.text.compression import extension
from utils.text.files import MAX_RECORD, natural_order, read_lines, read_start, read_text
from utils.text.records import Record, choose_split, clean, name_splits

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


def read_plain_text(
    path: Path, encoding: str | None, column: str, skip_rows: int, keep_blank: bool, is_fasttext: bool
) -> Iterator[Record]:
    """Yield a row for each line. In fastText's `__label__good some text`, a line with several labels has a list."""
    # A lone CR ends a line only in a file whose lines mostly end so, as `wc -l` would agree.
    start = read_start(path, encoding)
    ends_in_returns = start.count("\r") - start.count("\r\n") > start.count("\n")

    for number, line in itertools.islice(read_lines(path, encoding, "" if ends_in_returns else "\n"), skip_rows, None):
        line = line.rstrip("\r\n")
        if "\r" in line:
            warn_once(f"{path}: a carriage return inside a line is read as a space, and not as the end of the line.")
            line = line.replace("\r", " ")

        if is_fasttext and line.strip():
            labels = list(map(clean, _FASTTEXT_LABEL.findall(line)))
            label = labels[0] if len(labels) == 1 else labels or None
            yield Record({column: clean(_FASTTEXT_LABEL.sub("", line)), "label": label}, path, number)
        elif not is_fasttext and (keep_blank or clean(line)):
            yield Record({column: clean(line)}, path, number, raw={column: line})


def subfolders(folder: Path) -> list[Path]:
    visible = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))]
    return sorted(visible, key=natural_order)


def folder_splits(folder: Path) -> list[str]:
    """Which of train, valid and test it has folders for, each with class folders of its own."""
    return list(name_splits(path.name for path in subfolders(folder) if subfolders(path)))


def read_class_folders(folder: Path, split: str | None, column: str, encoding: str | None) -> Iterator[Record]:
    """Each file is one text, and its label is the name of the folder under `folder` that holds it."""
    if folder_splits(folder):
        folder = folder / choose_split(folder, [path.name for path in subfolders(folder)], split)
    for class_folder in subfolders(folder):
        for path in sorted(class_folder.rglob("*"), key=natural_order):
            name = path.relative_to(folder)
            if not path.is_file() or any(part.startswith(".") for part in name.parts):
                continue
            if extension(path) in _TABLES:
                glob = folder / "**" / f"*{path.suffix}"
                raise DataError(f"{path} is a table, not one text. To read all such files, name the glob '{glob}'.")
            content = read_text(path, encoding, MAX_RECORD)
            values = {column: clean(content), "label": clean(class_folder.name), "file": name.as_posix()}
            yield Record(values, path, 1, raw=values | {column: content})
