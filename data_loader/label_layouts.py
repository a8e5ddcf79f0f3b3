"""Labels as files publish them: in a 0/1 column each, as 0/1 vectors, as numbers with a file of names, or missing."""

import re
from collections import Counter
from collections.abc import Sequence

from data_loader import labels
from data_loader.data_files import Column, DataFiles
from data_loader.readers import Record, is_empty, read_records
from data_loader.sources import find_files
from utils.errors import ConfigError, DataError, format_names, shorten
from utils.log import log
from utils.text.advice import as_flag
from utils.types import Json

_FLAGS = {"0": False, "1": True, "false": False, "true": True}
_LIKE_UNLABELLED = re.compile(r"-1|-100|-|\?|unlabell?ed|unsup", re.IGNORECASE)


def read_label_names(files: DataFiles, name: str) -> list[Json]:
    """One a line, or a JSON list."""
    path = find_files(files.data_dir, name, files.sha256)[0]
    records = read_records(path, columns=["text"], encoding=files.options["encoding"])
    return [record["text"] for record in records]


class LabelLayout:
    """`apply` leaves each record with its label, or its list of labels, by name under `column`.

    `source` is the config's label_column, and `separator` is None unless a row may have several labels.
    With `is_numbered`, the file's labels are places in `names`, from 0.
    """

    def __init__(
        self,
        source: Column,
        separator: str | None,
        names: Sequence[Json] | None,
        is_numbered: bool,
        ignored: Sequence[Json] | None,
    ) -> None:
        self.source = source
        self.separator = separator
        self.is_numbered = is_numbered
        self.ignored = None if ignored is None else {labels.label_name(label) for label in ignored}
        self.names = [labels.label_name(name) for name in names or []]  # empty until the layout says what they are
        if isinstance(source, str):
            self.column = source
        elif len(source) < 2 or is_numbered:
            raise ConfigError("data_loader.args.label_column: list a 0/1 column for each label, with no names file.")
        else:
            self.column = ", ".join(source)
            self.names = self.names or [labels.label_name(name) for name in source]

    def apply(self, records: list[Record]) -> list[Record]:
        if self.ignored:
            records = self._labelled(records, self.ignored)
        if not isinstance(self.source, str):
            for record in records:
                record[self.column] = self._marked_columns(record)
        elif vectors := self._vectors(records):
            for record, vector in zip(records, vectors, strict=True):
                record[self.column] = [name for name, flag in zip(self.names, vector, strict=True) if _FLAGS[flag]]
        elif self.is_numbered:
            for record in records:
                record[self.column] = [self._name_of(number, record) for number in self._values(record)]
        return records

    def _values(self, record: Record) -> list[str]:
        if not isinstance(self.source, str):
            return [labels.label_name(record[name], record) for name in self.source]
        if self.separator:
            return labels.label_list(record, self.source, self.separator)
        return [labels.label_name(record[self.source], record)]

    def _labelled(self, records: list[Record], ignored: set[str]) -> list[Record]:
        kept = [record for record in records if ignored.isdisjoint(self._values(record))]
        path = records[0].path
        if not kept:
            raise DataError(
                f"{path}: every row has one of data_loader.args.ignore_labels. predict.py takes such a file."
            )
        if len(kept) < len(records):
            left_out = len(records) - len(kept)
            log.warning("%s: %d of %d rows are left out by ignore_labels.", path, left_out, len(records))
        return kept

    def _marked_columns(self, record: Record) -> list[str]:
        marked = []
        for name, value in zip(self.source, self._values(record), strict=True):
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
        """Each row's 0/1 vector, or none at all if the rows list their labels."""
        if not self.separator:
            return []
        vectors = []
        for record in records:
            vector = _flags_in(record, self.column, self.separator)
            if not vector:
                return []
            vectors.append(vector)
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

    def advice_on(self, label: str) -> str:
        if not _LIKE_UNLABELLED.fullmatch(label):
            return ""
        return f"If it means that a row has no label, add {as_flag('ignore_labels', [label])}"

    def warn_about_odd_labels(self, counts: Counter[str]) -> None:
        """`counts` holds the number of rows of each label."""
        for label, count in counts.items():
            if self.ignored is None and self.advice_on(label):
                log.warning("The label %r of %d rows is trained as a class. %s", label, count, self.advice_on(label))
        joined = [label for label in counts if _joins_labels(label, counts)]
        if joined and not self.separator:
            log.warning(
                f"{len(joined)} labels look like several joined ({format_names(map(repr, joined), 3)}), and each is trained "
                f"as a class of its own. For several labels to a row, add {labels.MULTI_LABEL}"
            )


def _flags_in(record: Record, column: str, separator: str) -> list[str]:
    """Empty unless the value is made of nothing but 0 and 1."""
    items = labels.items_of(record[column], separator)
    if len(items) == 1 and isinstance(items[0], str):  # NumPy writes [0 1 0]
        items = [item.removesuffix(".") for item in items[0].split()]
    if any(map(is_empty, items)):
        return []
    flags = [labels.label_name(item, record).lower() for item in items]
    if not _FLAGS.keys() >= set(flags):
        return []
    return flags


def _joins_labels(label: str, labels_found: Counter[str]) -> bool:
    if label.startswith("[") and label.endswith("]"):
        return "," in label
    parts = [part.strip() for part in re.split(r"[,;|]", label)]
    return len(parts) > 1 and all(part in labels_found for part in parts)
