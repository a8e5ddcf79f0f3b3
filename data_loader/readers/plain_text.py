"""Plain text: a row a line, fastText's labelled lines, and a file for each text in a folder for each class."""

import re
from collections.abc import Iterator
from pathlib import Path

from data_loader.readers.records import Record, choose_split, clean, name_splits
from utils.compression import plain_suffix
from utils.errors import DataError
from utils.log import warn_once
from utils.text_files import MAX_RECORD, TextFile, natural_order, too_large

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


def read_lines(text: TextFile, column: str, skip_rows: int, keep_blank: bool) -> Iterator[Record]:
    for number, line in _lines(text, skip_rows):
        value = clean(line)
        if value or keep_blank:
            yield Record({column: value}, text.path, number, raw={column: line})


def _lines(text: TextFile, skip_rows: int) -> Iterator[tuple[int, str]]:
    """Without their ends. A lone CR ends a line only in a file whose lines mostly end so, as `wc -l` would agree."""
    lone_returns = text.head.count("\r") - text.head.count("\r\n")
    ends_in_returns = lone_returns > text.head.count("\n")
    with_returns = []
    for number, line in text.lines("" if ends_in_returns else "\n"):
        line = line.rstrip("\r\n")
        if "\r" in line:
            with_returns.append(number)
            line = line.replace("\r", " ")
        if number > skip_rows:
            yield number, line
    if with_returns:
        problem = f"{len(with_returns)} lines hold a carriage return, the first being line {with_returns[0]}"
        warn_once(f"{text.path}: {problem}. It is read as a space, and not as the end of a line.")


def is_fasttext(text: TextFile) -> bool:
    return text.head.lstrip().startswith("__label__")


def read_fasttext(text: TextFile, column: str, skip_rows: int) -> Iterator[Record]:
    """`__label__good some text`. A line with several labels has a list of them."""
    for number, line in _lines(text, skip_rows):
        if not line.strip():
            continue
        labels = [clean(name) for name in _FASTTEXT_LABEL.findall(line)]
        label: str | list[str] | None = labels or None
        if len(labels) == 1:
            label = labels[0]
        yield Record({column: clean(_FASTTEXT_LABEL.sub("", line)), "label": label}, text.path, number)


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
            if plain_suffix(path) in _TABLES:
                glob = folder / "**" / f"*{path.suffix}"
                raise DataError(f"{path} is a table, not one text. To read all such files, name the glob '{glob}'.")
            content = _whole_text(TextFile(path, encoding))
            values = {column: clean(content), "label": clean(class_folder.name), "file": name.as_posix()}
            yield Record(values, path, 1, raw=values | {column: content})


def _whole_text(text: TextFile) -> str:
    content = ""
    for chunk in text.chunks():
        content += chunk
        if len(content) > MAX_RECORD:
            raise too_large(text.path, 1)
    return content
