"""Reading inputs with their references, from a table or from two line-aligned files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from data_loader.readers import EXTENSIONS, Record, extension, is_empty, read_records
from data_loader.sample_data import docstrings, write_splits
from data_loader.text_loader import DataFiles, group_of, text_of
from utils.errors import ConfigError, DataError


@dataclass
class Pair:
    """One input and every target that counts as right for it."""

    text: str  # empty for a plain language model
    references: list[str]
    place: str  # the file and line, for messages
    groups: list[str] = field(default_factory=list)  # several, if it was merged from rows of several


def read_pairs(
    files: DataFiles,
    split: str,
    input_column: str | None,
    target_column: str,
    merge: bool,
    group_column: str | None = None,
) -> list[Pair]:
    """With `merge`, the rows that share an input become one pair with several references."""
    columns = [target_column]
    if input_column:
        columns = [input_column, target_column]

    if input_column and _is_line_aligned(files, split):
        if group_column:
            raise ConfigError("data_loader.args.group_column: line-aligned files have no columns. Use a table.")
        records = files.filled(_read_aligned(files, split, columns), columns)
    elif group_column:
        records = files.read(split, [*columns, group_column])
    else:
        records = files.read(split, columns)

    # Keyed by the input where rows are merged, and otherwise by the row's number.
    pairs: dict[str | int, Pair] = {}
    for number, record in enumerate(records):
        text = ""
        if input_column:
            text = text_of(record, input_column)
        key: str | int = number
        if merge and text:
            key = text
        if key not in pairs:
            pairs[key] = Pair(text, [], record.place)
        pairs[key].references += _references(record, target_column)
        if group_column:
            group = group_of(record, group_column)
            if group not in pairs[key].groups:
                pairs[key].groups.append(group)
    return list(pairs.values())


def _references(record: Record, column: str) -> list[str]:
    """A target is one text, or a list of them."""
    values = record[column]
    if not isinstance(values, list):
        values = [values]
    if not values or any(map(is_empty, values)):
        raise DataError(f"{record.place}: {column!r} has an empty reference, or none.")

    references = []
    for value in values:
        single = record.with_values({column: value})
        references.append(text_of(single, column))
    return references


def _is_line_aligned(files: DataFiles, split: str) -> bool:
    """Whether the split is a list of two plain text files: the inputs, then the targets."""
    paths = files.paths(split)
    patterns = files.patterns[split]
    # A glob that matches two files does not say which of them holds the inputs.
    if not isinstance(patterns, list) or len(patterns) != 2 or len(paths) != 2:
        return False

    formats = set()
    for path in filter(Path.is_file, paths):
        by_extension = EXTENSIONS.get(extension(path), "text")
        formats.add(files.options["format"] or by_extension)
    return formats == {"text"}


def _read_aligned(files: DataFiles, split: str, columns: list[str]) -> Iterator[Record]:
    """Line n of the first file and line n of the second, as one record."""
    input_column, target_column = columns
    input_path, target_path = files.paths(split)
    inputs = list(read_records(input_path, keep_blank=True, **files.options))
    targets = list(read_records(target_path, keep_blank=True, **files.options))

    input_count = _count_lines(inputs)
    target_count = _count_lines(targets)
    count = max(input_count, target_count)
    if count > len(inputs) or count > len(targets):
        raise DataError(
            f"{input_path} has {input_count} lines but {target_path} has {target_count}. "
            "Line-aligned files need a target for each input."
        )

    for source, target in zip(inputs[:count], targets[:count], strict=True):
        values = {input_column: source["text"], target_column: target["text"]}
        if source["text"] and not target["text"]:
            yield target.with_values(values)  # so that the error names the file with the empty line
        elif target["text"]:
            yield source.with_values(values)


def _count_lines(lines: list[Record]) -> int:
    """Empty lines at the end of a file are harmless, and do not count."""
    count = len(lines)
    while count and not lines[count - 1]["text"]:
        count -= 1
    return count


def sample_names(folder: Path) -> None:
    """From the first sentence of a function's docstring to the words of its name."""
    rows = {}
    for name, text in docstrings():
        if name.islower() and not name.startswith("_"):
            first_sentence = text.partition(". ")[0].rstrip(".") + "."
            rows[first_sentence] = name.replace("_", " ").strip()
    write_splits(folder, ["text", "target"], list(rows.items()))
