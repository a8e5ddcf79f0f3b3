"""Tables, from delimited text or a worksheet: finding the header, and making records of the rows."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from utils.errors import DataError, shorten
from utils.log import warn_once
from utils.text.advice import SAMPLE_ROWS, MissingColumn, as_flag, preview
from utils.text.records import Record, clean, fold

Rows = Iterator[tuple[int, list[str]]]  # (number of the row's first line, fields)


class Row(NamedTuple):
    """A row that may be the header."""

    line: int
    names: list[str]  # cleaned, and without the empty ones at the end
    width: int  # its number of fields, counting those


def _trimmed(fields: list[str]) -> list[str]:
    values = list(map(clean, fields))
    while values and not values[-1]:
        values.pop()
    return values


def first_rows(rows: Rows) -> Iterator[Row]:
    """Yield the first rows that are not blank, clipped so as to take little memory."""
    clipped = (Row(number, _trimmed([text[:1000] for text in fields]), len(fields)) for number, fields in rows)
    return itertools.islice((row for row in clipped if row.names), SAMPLE_ROWS + 1)


def header_place(sample: Sequence[Row], needed: Sequence[str]) -> int | None:
    """The header is the first row that names every needed column."""
    wanted = set(map(fold, needed))
    return next((place for place, row in enumerate(sample) if wanted <= set(map(fold, row.names))), None)


@dataclass
class TableReader:
    path: Path
    unit: str  # "line" or "row"
    delimiter: str = ""

    def find_header(self, sample: list[Row], needed: Sequence[str], given: Sequence[str] | None) -> Row:
        """Pass over a title. A table with no header has the `given` names, as if they stood on line 0."""
        if given and header_place(sample[:1], needed or given) is None:
            return self._given_header(sample, needed, given)

        place = header_place(sample, needed)
        if place is None:  # so show the first row that is like a header: one with a single name may be a title
            place = next((place for place, row in enumerate(sample[:5]) if len(row.names) > 1), 0)
            line, names, _ = sample[place]
            missing = next(name for name in needed if fold(name) not in map(fold, names))
            below = [row.names for row in sample[place + 1 :]]
            raise MissingColumn(f"{self.path}, {self.unit} {line}", missing, names, below, in_table=True)

        header = sample[place]
        self._check_is_title(sample[:place], header, sample[place + 1 :])
        for name, count in Counter(filter(None, header.names)).items():
            if count > 1 and (not needed or fold(name) in map(fold, needed)):
                raise DataError(
                    f"{self.path}, {self.unit} {header.line}: two columns are called {shorten(name)!r}. Rename one."
                )
        return header

    def _given_header(self, sample: list[Row], needed: Sequence[str], given: Sequence[str]) -> Row:
        widest = max(row.width for row in sample)
        if max(len(row.names) for row in sample) == len(needed) == 1:  # texts alone, to predict on
            return Row(0, list(needed), 1)
        if missing := [name for name in needed if fold(name) not in map(fold, given)]:
            problem = f"does not list {missing[0]!r}"
        elif len(sample[0].names) > len(given) or widest < len(given):
            problem = f"has {len(given)} names, but the rows have {widest} fields"
        else:
            return Row(0, list(map(clean, given)), len(given))
        shown = preview([row.names for row in sample])
        raise DataError(f"{self.path}, {self.unit} {sample[0].line}: data_loader.args.columns {problem}:\n{shown}")

    def _check_is_title(self, above: list[Row], header: Row, below: list[Row]) -> None:
        """Sorting a sheet moves its header down among the rows, and those above it must not be lost as a title."""
        full = [row.names for row in above if len(row.names) == len(header.names) > 1 and all(row.names)]
        if not full:
            return
        problem = f"{self.path}: the header is on {self.unit} {header.line}, and {len(full)} full rows stand above it"
        cells = Counter(cell for names in [*full, *(row.names for row in below)] for cell in enumerate(names))
        if any(cells[cell] > 1 for names in full for cell in enumerate(names)):  # as a label comes again
            skip = as_flag("skip_rows", header.line - 1)
            raise DataError(f"{problem}:\n{preview(full)}\nMove the header to the top, or leave them out with {skip}")
        warn_once(f"{problem}. They are taken for a title, and not read:\n{preview(full)}")

    def records(self, header: Row, rows: Rows, needed: Sequence[str], keep_blank: bool = False) -> Iterator[Record]:
        """Yield the rows below the header. Columns with no name are left out, and a short row ends in empty values."""
        names = header.names
        raw_names = _distinct(names)
        # An empty last column hides a stray separator. It shows as one row having an empty field more than the others.
        may_hide_separator = self.delimiter and fold(names[-1]) not in map(fold, needed)
        suspect = None
        has_seen_header_width = False

        for number, fields in rows:
            values = _trimmed(fields)
            is_blank_value = keep_blank and len(names) == len(fields) == 1  # "" in a table of one column
            if number <= header.line or not (values or is_blank_value):
                continue

            if len(fields) > header.width and len(values) > len(names):
                raise self._too_many_fields(number, fields, header)
            if len(fields) > header.width and may_hide_separator and len(values) == len(names):
                suspect = suspect or self._too_many_fields(number, fields, header)
            has_seen_header_width |= len(fields) == header.width
            if suspect and has_seen_header_width:
                raise suspect

            if len(values) > len(names):
                warn_once(f"{self.path}: some rows have values in columns with no name, which are not read.")
            if values == names and len(names) > 1:  # files joined end to end
                warn_once(f"{self.path}, {self.unit} {number}: the header is repeated here, and is skipped.")
                continue
            by_name = {name: value for name, value in itertools.zip_longest(names, values, fillvalue="") if name}
            raw = dict(zip(raw_names, itertools.chain(fields, itertools.repeat("")), strict=False))
            yield Record(by_name, self.path, number, self.unit, self.delimiter, raw)

    def _too_many_fields(self, number: int, fields: list[str], header: Row) -> DataError:
        source = f"the header on {self.unit} {header.line}" if header.line else "data_loader.args.columns"
        return DataError(
            f"{self.path}, {self.unit} {number}: too many fields, {len(fields)} where {source} has {len(header.names)}. "
            "Put quotes around a text that holds the separator, or name the extra column. If that is a title and "
            "not the header, set data_loader.args.skip_rows; the separator is set by delimiter. "
            f"If ' is the quote character, add {as_flag('quote', chr(39))}"
        )


def _distinct(names: list[str]) -> list[str]:
    """Return a name for every column: one that has none, or an earlier one's, is called by its place."""
    distinct: dict[str, None] = {}
    for place, name in enumerate(names, 1):
        if not name or name in distinct:
            name = f"{name or 'column'}_{place}"
            while name in names:
                name += "_"
        distinct[name] = None
    return list(distinct)
