"""Labels as files publish them: in a 0/1 column each, as 0/1 vectors or objects, or as numbers with a file of names."""

import ast
import contextlib
import itertools
import json

from data_loader import labels
from data_loader.data_files import DataFiles
from data_loader.labels import LabelLayout
from data_loader.readers import Record, is_empty, read_records
from data_loader.sources import find_files
from utils.errors import ConfigError, DataError, shorten
from utils.types import Json

_FLAGS = {"0": False, "1": True, "false": False, "true": True}


def read_label_names(files: DataFiles, name: str) -> list[Json]:
    """Return the names in a file that has one a line, or a JSON list."""
    path = find_files(files.data_dir, name, files.sha256)[0]
    records = read_records(path, columns=["text"], encoding=files.options["encoding"])
    return [record["text"] for record in records]


class CodedLabels(LabelLayout):
    """A layout that also decodes 0/1 columns and vectors, objects of scores, and places in a file of names, from 0."""

    def __init__(self, layout: LabelLayout, files: DataFiles, names_file: str | None) -> None:
        """Take the settings of `layout`. Any label names that it has win over those of the file or the columns."""
        names = layout.names
        if not isinstance(layout.source, str):
            if len(layout.source) < 2 or names_file:
                raise ConfigError(
                    "data_loader.args.label_column: list a 0/1 column for each label, with no names file."
                )
            names = names or layout.source
        elif names_file and not names:
            names = read_label_names(files, names_file)

        ignored = None if layout.ignored is None else list(layout.ignored)
        super().__init__(layout.source, layout.separator, names, ignored)
        self.is_numbered = bool(names_file)

    def values(self, record: Record) -> list[str]:
        if isinstance(self.source, str):
            return super().values(record)
        return [labels.label_name(record[name], record) for name in self.source]

    def apply(self, records: list[Record]) -> list[Record]:
        if isinstance(self.source, str) and any(_scores_in(record[self.column]) for record in records):
            return self.labelled(self._from_scores(records))
        records = self.labelled(records)
        if not isinstance(self.source, str):
            for record in records:
                record[self.column] = self._marked_columns(record)
        elif vectors := self._vectors(records):
            for record, vector in zip(records, vectors, strict=True):
                record[self.column] = [name for name, flag in zip(self.names, vector, strict=True) if _FLAGS[flag]]
        elif self.is_numbered:
            for record in records:
                record[self.column] = [self._name_of(number, record) for number in self.values(record)]
        return records

    def _from_scores(self, records: list[Record]) -> list[Record]:
        """Give each row the labels whose score is at least a half, from an object such as spaCy's `cats`."""
        names: set[str] = set()
        for record in records:
            value = record[self.column]
            scores = {} if is_empty(value) else _scores_in(value)
            if scores is None or not all(
                isinstance(score, int | float) and 0 <= score <= 1 for score in scores.values()
            ):
                problem = f"should give each label a score from 0 to 1, but is {shorten(str(value))}"
                raise DataError(f"{record.place}: {self.column!r} (data_loader.args.label_column) {problem}.")
            record[self.column] = [name for name, score in scores.items() if score >= 0.5]
            names.update(scores)
        self.names = self.names or labels.sort_labels(names - (self.ignored or set()))
        return records

    def _marked_columns(self, record: Record) -> list[str]:
        marked = []
        for name, value in zip(self.source, self.values(record), strict=True):
            if value.lower() not in _FLAGS:
                problem = f"{name!r} should be 0 or 1, but is {shorten(value)!r}."
                raise DataError(f"{record.place}: {problem} {self.advice_on(value)}".rstrip())
            if _FLAGS[value.lower()]:
                marked.append(name)
        if not self.separator and len(marked) != 1:
            raise DataError(
                f"{record.place}: {len(marked)} labels are marked. If that is right, add {labels.MULTI_LABEL}"
            )
        return marked

    def _vectors(self, records: list[Record]) -> list[list[str]]:
        """Return each row's 0/1 vector, or none at all if the rows list their labels."""
        if not self.separator:
            return []
        vectors = list(
            itertools.takewhile(bool, (_flags_in(record, self.column, self.separator) for record in records))
        )
        if len(vectors) < len(records):
            return []

        # Lists of the labels 0 and 1 repeat neither, and differ in length.
        size = len(self.names or vectors[0])
        has_repeats = any(len(set(vector)) < len(vector) for vector in vectors)
        if not has_repeats and (size < 2 or any(len(vector) != size for vector in vectors)):
            return []
        for record, vector in zip(records, vectors, strict=True):
            if len(vector) != size:
                raise DataError(f"{record.place}: this 0/1 vector has {len(vector)} values, for {size} labels.")
        self.names = self.names or [str(number) for number in range(size)]
        return vectors

    def _name_of(self, label: str, record: Record) -> str:
        if label.isdecimal() and len(label) < 10 and int(label) < len(self.names):
            return self.names[int(label)]
        if label in self.names:
            return label
        problem = f"the label {shorten(label)!r} is not a number from 0 to {len(self.names) - 1}"
        raise DataError(f"{record.place}: {problem}, as label_names_file needs. {self.advice_on(label)}".rstrip())


def _scores_in(value: Json) -> dict[str, Json] | None:
    """Return the object that a value is, or that a table's cell spells as JSON or as Python does, without its nulls."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(value, str) and value.startswith("{"):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value)
    if not isinstance(value, dict):
        return None
    return {labels.label_name(name): score for name, score in value.items() if score is not None}


def _flags_in(record: Record, column: str, separator: str) -> list[str]:
    """Return the items of the value if all are 0 or 1, and otherwise none."""
    items = labels.items_of(record[column], separator)
    if len(items) == 1 and isinstance(items[0], str):  # NumPy writes [0 1 0]
        items = [item.removesuffix(".") for item in items[0].split()]
    if any(map(is_empty, items)):
        return []
    flags = [labels.label_name(item, record).lower() for item in items]
    if not _FLAGS.keys() >= set(flags):
        return []
    return flags
