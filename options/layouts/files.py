"""fastText's labelled lines, a folder for each class, and a file for each column."""

import contextlib
import fnmatch
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_loader.data_files import Column, DataFiles, empty_columns, names_of
from data_loader.readers import data_file
from utils.errors import DataError, suggest
from utils.text.compression import extension, files_in
from utils.text.files import MAX_RECORD, natural_order, read_text, subfolders
from utils.text.records import Record, choose_split, clean, is_empty, name_splits
from utils.text.source import DataFile

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


def read(file: DataFile) -> Iterator[Record]:
    if file.format == "fasttext":
        return read_fasttext(file)
    return read_class_folders(file.path, file.split, file.text_column, file.encoding)


def read_fasttext(file: DataFile) -> Iterator[Record]:
    """`__label__good some text`. A line with several labels has a list of them."""
    for number, line in file.text_lines():
        if line.strip():
            labels = list(map(clean, _FASTTEXT_LABEL.findall(line)))
            label = labels[0] if len(labels) == 1 else labels or None
            yield Record({file.text_column: clean(_FASTTEXT_LABEL.sub("", line)), "label": label}, file.path, number)


def splits_of(folder: Path) -> list[str]:
    """Return which of train, valid and test it has folders for, each with class folders of its own."""
    return list(name_splits(path.name for path in subfolders(folder) if subfolders(path)))


def read_class_folders(folder: Path, split: str | None, column: str, encoding: str | None) -> Iterator[Record]:
    """Each file is one text, and its label is the name of the folder under `folder` that holds it."""
    if splits_of(folder):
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


def read_aligned(
    files: DataFiles, split: str, columns: Sequence[str], may_be_empty: Sequence[str] = (), verbatim: Sequence[str] = ()
) -> Iterator[Record]:
    """Yield line n of each of the split's files, as one record."""
    required = [name for name in columns if name not in may_be_empty]
    return files.filled(_aligned_lines(files, files.paths(split), columns, required, verbatim), required)


def _aligned_lines(
    data_files: DataFiles, paths: list[Path], columns: Sequence[str], required: Sequence[str], verbatim: Sequence[str]
) -> Iterator[Record]:
    files = []
    for path, name in zip(paths, columns, strict=True):
        options = {"format": "text", "keep_blank": True, "verbatim": verbatim}
        files.append(list(data_files.records(path, [name], **options)))
    counts = [_count_lines(lines) for lines in files]
    if max(counts) > min(map(len, files)):
        sizes = [f"{path} has {count} lines" for path, count in zip(paths, counts, strict=True)]
        raise DataError(f"{' but '.join(sizes)}. Line-aligned files need the same number.")

    for lines in itertools.islice(zip(*files, strict=False), max(counts)):
        values = {name: line[name] for name, line in zip(columns, lines, strict=True)}
        if all(map(is_empty, values.values())):
            continue
        # An error should name the file that has the empty line.
        empty = [line for line in lines if empty_columns(line, [name for name in line if name in required])]
        yield (empty or lines)[0].with_values(values)


def _count_lines(lines: list[Record]) -> int:
    """Empty lines at the end of a file are harmless, and do not count."""
    count = len(lines)
    while count and all(map(is_empty, lines[count - 1].values())):
        count -= 1
    return count


def is_line_aligned(files: DataFiles, split: str, columns: Sequence[Column]) -> bool:
    """Return whether the split is a list of plain text files, one for each of `columns`."""
    paths = files.paths(split)
    patterns = files.patterns[split]
    # A glob that matches two files does not say which of them is which.
    if not isinstance(patterns, list) or not 1 < len(columns) == len(patterns) == len(paths):
        return False
    names = names_of(columns)
    if len(names) > len(columns) or any(data_file(path, names[:1], **files.options).format != "text" for path in paths):
        return False
    with contextlib.suppress(DataError):
        next(files.records(paths[0], columns))
        return False  # they are tables, under a title
    return True


def files_in_archive(archive: Path, path: Path) -> list[Path]:
    """Return those that `path`, a name or a glob inside the archive, stands for."""
    by_name = {file.relative_to(archive).as_posix(): file for file in files_in(archive)}
    name = path.relative_to(archive).as_posix()
    matches = [name] if name in by_name else fnmatch.filter(by_name, name)
    if not matches:
        raise DataError(f"{archive} holds no file {name}. {suggest(name, by_name)}")
    return sorted(map(by_name.__getitem__, matches), key=natural_order)
