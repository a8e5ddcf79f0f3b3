"""Tables, from delimited text or a worksheet: finding the header, and making records of the rows."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from utils.errors import DataError, format_names, shorten
from utils.text.missing_column import SAMPLE_ROWS, MissingColumn, preview
from utils.text.records import Record, clean, fold
from utils.text.source import DataFile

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


def find_header(file: DataFile, sample: list[Row], unit: str) -> Row:
    """Pass over a title. A table with no header has the names of `file.header`, as if they stood on line 0."""
    rows = [row.names for row in sample]
    if file.header and header_place(sample[:1], file.columns or file.header) is None:
        if max(map(len, rows)) == len(file.columns) == 1:  # texts alone, to predict on
            return Row(0, list(file.columns), 1)
        header = Row(0, list(map(clean, file.header)), len(file.header))
        if header_place([header], file.columns) is None or max(row.width for row in sample) < header.width:
            raise DataError(
                f"{file.path}, {unit} {sample[0].line}: "
                f"data_loader.args.columns must name each field of a row, and list {format_names(file.columns)}. "
                f"The first rows are:\n{preview(rows)}"
            )
        return header

    place = header_place(sample, file.columns)
    if place is None:  # so show the first row that is like a header: one with a single name may be a title
        place = next((place for place, names in enumerate(rows[:5]) if len(names) > 1), 0)
        missing = next(name for name in file.columns if fold(name) not in map(fold, rows[place]))
        raise MissingColumn(f"{file.path}, {unit} {sample[place].line}", missing, rows[place:], in_table=True)

    header = sample[place]
    where = f"{file.path}, {unit} {header.line}"
    for name, count in Counter(filter(None, header.names)).items():
        if count > 1 and fold(name) in map(fold, file.columns or [name]):
            raise DataError(f"{where}: two columns are called {shorten(name)!r}. Rename one.")

    # Sorting a sheet moves its header down among the rows, and those above it must not be lost as a title.
    # A title that holds a separator is a full row too, so one that stands alone and apart is taken for a title.
    full = [row for row in sample[:place] if len(row.names) == len(header.names) > 1 and all(row.names)]
    if full[1:] or (full and full[0].line == header.line - 1):
        raise DataError(
            f"{where}: full rows stand above the header:\n{preview(rows[:place])}\nIf they are data, "
            "move the header to the top. "
            f"If they are a title, add --set data_loader.args.skip_rows={header.line - 1}"
        )
    return header


def table_records(file: DataFile, header: Row, rows: Rows, unit: str) -> Iterator[Record]:
    """Yield the rows below the header. Columns with no name are left out, and a short row ends in empty values."""
    names = header.names
    raw_names = _distinct(names)
    # An empty last column hides a stray separator. It shows as one row having an empty field more than the others.
    may_hide_separator = fold(names[-1]) not in map(fold, file.columns)
    suspect = 0
    has_seen_header_width = False
    is_padded = False  # whether the header has a space after each separator, which is then part of it

    for number, fields in rows:
        if number == header.line:
            is_padded = all(text.startswith(" ") for text in fields[1:])
        if is_padded:
            fields[1:] = [text.removeprefix(" ") for text in fields[1:]]
        values = _trimmed(fields)
        is_blank_value = file.keep_blank and len(names) == len(fields) == 1  # "" in a table of one column
        if number <= header.line or not (values or is_blank_value):
            continue

        overflows = len(values) > len(names)
        if overflows or (may_hide_separator and len(fields) > header.width and len(values) == len(names)):
            suspect = suspect or number
        has_seen_header_width |= len(fields) == header.width
        if suspect and (has_seen_header_width or overflows) and unit == "line":  # a worksheet has no separators
            raise DataError(
                f"{file.path}, {unit} {suspect}: too many fields, for the {len(names)} columns {format_names(names)}. "
                "Put quotes around a text that holds the separator, or name the extra column. If that is a title and "
                "not the header, set data_loader.args.skip_rows; the separator is set by delimiter. "
                "If ' is the quote character, add --set \"data_loader.args.quote='\""
            )

        # Files that are joined end to end repeat their header, and one copied from Markdown ends in a fence.
        if values not in (names, ["```"]) or len(names) == 1:
            by_name = {name: value for name, value in itertools.zip_longest(names, values, fillvalue="") if name}
            raw = dict(zip(raw_names, itertools.chain(fields, itertools.repeat("")), strict=False))
            yield Record(by_name, file.path, number, unit, file.delimiter or "", raw)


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
