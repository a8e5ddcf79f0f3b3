"""Reading inputs with their references, from a table or from two line-aligned files."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from data_loader.readers import EXTENSIONS, Record, extension, is_empty, read_records
from data_loader.sample_data import docstrings, write_splits
from data_loader.text_loader import DataFiles, text_of
from utils.errors import DataError


@dataclass
class Pair:
    text: str
    references: list[str]
    place: str


def read_pairs(files: DataFiles, split: str, input_column: str | None, target_column: str, merge: bool) -> list[Pair]:
    """With `merge`, the rows that share an input become one pair with several references."""
    columns = [input_column, target_column] if input_column else [target_column]
    paths = files.paths(split)
    kinds = {files.options["format"] or EXTENSIONS.get(extension(path), "text") for path in paths if path.is_file()}
    listed = isinstance(files.patterns[split], list) and len(files.patterns[split]) == 2  # a glob has no direction
    if input_column and listed and len(paths) == 2 and kinds == {"text"}:
        records = files.filled(_aligned(files, paths, columns), columns)
    else:
        records = files.read(split, columns)
    pairs: dict[str | int, Pair] = {}
    for number, record in enumerate(records):
        text = text_of(record, input_column) if input_column else ""
        pair = pairs.setdefault(text if merge and text else number, Pair(text, [], record.place))
        pair.references += _references(record, target_column)
    return list(pairs.values())


def _references(record: Record, column: str) -> list[str]:
    values = record[column] if isinstance(record[column], list) else [record[column]]
    if not values or any(map(is_empty, values)):
        raise DataError(f"{record.place}: {column!r} has an empty reference, or none.")
    return [text_of(record.with_values({column: value}), column) for value in values]


def _aligned(files: DataFiles, paths: list[Path], columns: list[str]) -> Iterator[Record]:
    sides = [list(read_records(path, keep_blank=True, **files.options)) for path in paths]
    counts = [next((n for n in range(len(side), 0, -1) if side[n - 1]["text"]), 0) for side in sides]
    if max(counts) > min(map(len, sides)):  # empty lines at the end of one file are harmless
        raise DataError(
            f"{paths[0]} has {counts[0]} lines but {paths[1]} has {counts[1]}. "
            "Line-aligned files need a target for each input."
        )
    for source, target in itertools.islice(zip(*sides, strict=False), max(counts)):
        if source["text"] or target["text"]:
            at_fault = target if source["text"] and not target["text"] else source
            yield at_fault.with_values(dict(zip(columns, (source["text"], target["text"]), strict=True)))


def sample_names(folder: Path) -> None:
    """From the first sentence of a function's docstring to the words of its name."""
    rows = {}
    for name, text in docstrings():
        if name.islower() and not name.startswith("_"):
            rows[text.partition(". ")[0].rstrip(".") + "."] = name.replace("_", " ").strip()
    write_splits(folder, ["text", "target"], list(rows.items()))
