"""Reading inputs with their references, from a table or from two line-aligned files."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from data_loader.data_files import Column, DataFiles, names_of
from data_loader.readers import Record, is_empty
from data_loader.sample_data import docstrings, write_splits
from data_loader.text_loader import group_of, text_of, texts_of
from utils.errors import ConfigError, DataError
from utils.text.records import clean

_INDENTED = re.compile(r"^(\t| {2})[ \t]*\S", re.MULTILINE)


@dataclass
class Pair:
    """One input and every target that counts as right for it."""

    text: str  # empty for a plain language model
    references: list[str]
    place: str  # the file and line, for messages
    groups: list[str] = field(default_factory=list)  # several, if it was merged from rows of several
    record: Record | None = None  # its first row, where that has columns for the predictions


def tidy(text: str) -> str:
    """Trimmed and in NFC, as every text is. One with an indented line, such as code, is not trimmed."""
    if _INDENTED.search(text):
        return unicodedata.normalize("NFC", text)
    return clean(text)


def input_of(record: Record, column: Column) -> str:
    if isinstance(column, str):
        return tidy(text_of(record, column))
    return "\n".join(map(tidy, texts_of(record, column)))


def read_pairs(
    files: DataFiles,
    split: str,
    input_column: Column | None,
    target_column: Column,
    merge: bool,
    group_column: str | None = None,
) -> list[Pair]:
    """With `merge`, the rows that share an input become one pair with several references."""
    columns = [target_column]
    if input_column:
        columns = [input_column, target_column]
    texts = names_of(columns)

    if files.is_line_aligned(split, columns):
        if group_column:
            raise ConfigError("data_loader.args.group_column: line-aligned files have no columns. Use a table.")
        records = files.read_aligned(split, texts, verbatim=texts)
    elif group_column:
        records = files.read(split, [*columns, group_column], verbatim=texts)
    else:
        records = files.read(split, columns, verbatim=texts)

    # Keyed by the input where rows are merged, and otherwise by the row's number.
    pairs: dict[str | int, Pair] = {}
    for number, record in enumerate(records):
        text = ""
        if input_column:
            text = input_of(record, input_column)
        key: str | int = number
        if merge and text:
            key = text
        if key not in pairs:
            pairs[key] = Pair(text, [], record.place, record=record if files.keeps_columns else None)
        pairs[key].references += _references(record, target_column)
        if group_column:
            group = group_of(record, group_column)
            if group not in pairs[key].groups:
                pairs[key].groups.append(group)
    return list(pairs.values())


def _references(record: Record, column: Column) -> list[str]:
    """A target is one text, a list of them, or those of several columns that are not empty."""
    references = [tidy(text) for text in texts_of(record, names_of([column]))]
    values = record[column] if isinstance(column, str) else None
    if not references or not all(references) or (isinstance(values, list) and any(map(is_empty, values))):
        raise DataError(f"{record.place}: {column!r} has an empty reference, or none.")
    return references


def sample_names(folder: Path) -> None:
    """From the first sentence of a function's docstring to the words of its name."""
    write_splits(folder, ["text", "target"], _named_sentences())


def sample_few_names(folder: Path) -> None:
    """About 600 rows of that."""
    rows = _named_sentences()
    write_splits(folder, ["text", "target"], rows[:: max(len(rows) // 600, 1)])


def _named_sentences() -> list[tuple[str, str]]:
    rows = {}
    for name, text in docstrings():
        if name.islower() and not name.startswith("_"):
            first_sentence = text.partition(". ")[0].rstrip(".") + "."
            rows[first_sentence] = name.replace("_", " ").strip()
    return list(rows.items())
