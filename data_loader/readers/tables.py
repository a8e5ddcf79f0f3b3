"""Tables: finding the separator and the header, and making records of the rows."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_loader.readers.advice import SAMPLE_ROWS, MissingColumn, as_flag, preview
from data_loader.readers.fields import QuoteError, Rows, split_rows, split_rows_quoted_by
from data_loader.readers.records import Record, clean, fold
from utils.errors import DataError, shorten
from utils.log import warn_once
from utils.text_files import TextFile

_LOOK_AHEAD = 30  # rows searched for the header, and compared to choose the separator
_LOOK_AHEAD_SIZE = 2**20  # or fewer, once they have so many characters
_DELIMITERS = ("\t", ";", ",", "|")
_EXCEL_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]', re.IGNORECASE)


@dataclass
class _Row:
    """A row that may be the header."""

    line: int
    names: list[str]
    width: int  # its number of fields, counting blank ones at the end


@dataclass
class _Fit:
    """How well a delimiter explains the first rows, and where it puts the header."""

    delimiter: str
    header_line: int
    score: tuple[int, ...]  # compared in order, and higher is better


def read_table(
    text: TextFile,
    usual: str,
    needed: Sequence[str],
    delimiter: str | None,
    quoting: str,
    skip_rows: int,
    keep_blank: bool,
    header: Sequence[str] | None = None,
    quote: str | None = None,
) -> Iterator[Record]:
    """With no `delimiter`, the one that fits best is used. `usual`, that of the file's extension, wins a tie."""
    first = skip_rows + 1
    declared = _EXCEL_SEP_LINE.match(text.head)
    if declared:
        delimiter = delimiter or declared[1]
        first += 1

    fits = [_fit(text, first, candidate, needed, header) for candidate in _candidates(usual, delimiter)]
    best = max(fits, key=lambda fit: fit.score)

    if quoting == "auto" and best.delimiter != "\t":  # only TSV files are commonly written with no quoting
        quoting = "csv"
    rows = split_rows(text, first, best.delimiter, quoting)
    if quote and quoting != "none":
        rows = split_rows_quoted_by(_checked_quote(quote, best.delimiter), text, first, best.delimiter)
    elif best.header_line > first:  # a title has no say in how quotes are read
        above = itertools.takewhile(
            lambda row: row[0] < best.header_line, split_rows(text, first, best.delimiter, "csv")
        )
        rows = itertools.chain(above, split_rows(text, best.header_line, best.delimiter, quoting))
    return records(text.path, rows, needed, 0, "line", best.delimiter, keep_blank, header)


def is_table(text: TextFile, needed: Sequence[str], delimiter: str | None, header: Sequence[str] | None = None) -> bool:
    """Whether a text file has several columns all the way down, under a header that names those `needed`."""
    for candidate in _candidates("\t", delimiter):
        sample = _sample_rows(text, 1, candidate)
        if len(sample) < 2 and not header:
            continue
        widths = {row.width for row in sample}
        if len(widths) == 1 and widths != {1} and (widths == {len(header or ())} or _has_all(sample[0].names, needed)):
            return True
        if candidate == "\t" and sample and sample[0].width > 1 and _has_all(sample[0].names, needed):
            return True  # prose has no tabs, so the rows need not line up
    return False


def _candidates(usual: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [usual, *(other for other in _DELIMITERS if other != usual)]
    return [_checked_delimiter(delimiter)]


def _checked_quote(quote: str, delimiter: str) -> str:
    if len(quote) != 1 or quote.isspace() or quote == delimiter:
        raise DataError(f"data_loader.args.quote: expected one character that is not the separator, got {quote!r}.")
    return quote


def _checked_delimiter(delimiter: str) -> str:
    if delimiter in ("tab", "\\t"):
        return "\t"
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise DataError(f"data_loader.args.delimiter: expected one character, such as ';', got {delimiter!r}.")
    return delimiter


def _fit(text: TextFile, first: int, delimiter: str, needed: Sequence[str], given: Sequence[str] | None) -> _Fit:
    sample = _sample_rows(text, first, delimiter)
    if not sample:
        return _Fit(delimiter, first, score=())

    # The header is the first row that names every needed column. Failing that, it is the first row.
    matches = [index for index, row in enumerate(sample) if needed and _has_all(row.names, needed)]
    if given and not matches:
        return _Fit(delimiter, first, score=(False, sum(row.width == len(given) for row in sample)))
    header_index = matches[0] if matches else 0
    header = sample[header_index]
    rows_as_wide = sum(row.width == header.width for row in sample[header_index:])

    # Under a title, the rows that follow still show which separator they use.
    widths = Counter(row.width for row in sample)
    usual_width, usual_count = widths.most_common(1)[0]
    looks_like_a_table = not matches and usual_width > 1 and 2 * usual_count > len(sample)

    score = (bool(matches), -header_index, header.width > 1, looks_like_a_table, rows_as_wide)
    return _Fit(delimiter, header.line, score)


def _sample_rows(text: TextFile, first: int, delimiter: str) -> list[_Row]:
    """The first rows that are not blank, with their fields folded, and clipped so as to take little memory."""
    sample = []
    with contextlib.suppress(QuoteError):  # which a wrong delimiter often causes
        for number, fields in split_rows(text, first, delimiter, "csv"):
            if not any(map(str.strip, fields)):
                continue
            names = [fold(field[:200]) for field in fields[:10_000]]
            sample.append(_Row(number, names, len(fields)))
            if len(sample) == _LOOK_AHEAD:
                break
    return sample


def _has_all(folded_names: Iterable[str], needed: Sequence[str]) -> bool:
    return set(map(fold, needed)) <= set(folded_names)


def _find_header(path: Path, ahead: list[_Row], needed: Sequence[str], unit: str, given: Sequence[str] | None) -> _Row:
    """Among the first rows. A title above it is passed over, if `needed` tells the two apart.

    A table with no header has the `given` names, as if they stood on line 0.
    """
    if given:
        first = ahead[0]
        if _has_all(map(fold, first.names), needed or given):  # this file does have one
            return first
        return _given_header(path, ahead, needed, unit, given)
    for index, row in enumerate(ahead[:_LOOK_AHEAD]):
        if _has_all(map(fold, row.names), needed):
            _check_is_title(path, ahead[:index], row, ahead[index + 1 :], unit)
            return row
    raise _no_header(path, ahead, needed, unit)


def _given_header(path: Path, ahead: list[_Row], needed: Sequence[str], unit: str, given: Sequence[str]) -> _Row:
    widest = max(len(row.names) for row in ahead)
    if widest == len(needed) == 1:  # texts alone, to predict on
        return _Row(0, list(needed), 1)
    problem = ""
    if missing := [name for name in needed if fold(name) not in map(fold, given)]:
        problem = f"does not list {missing[0]!r}"
    elif len(ahead[0].names) > len(given) or max(row.width for row in ahead) < len(given):
        problem = f"has {len(given)} names, but the rows have {widest} fields"
    if problem:
        lines = [f"{path}, {unit} {ahead[0].line}: data_loader.args.columns {problem}. The first rows are:"]
        raise DataError("\n".join([*lines, *preview([row.names for row in ahead[:3]])]))
    return _Row(0, [clean(name) for name in given], len(given))


def _check_is_title(path: Path, above: list[_Row], header: _Row, below: list[_Row], unit: str) -> None:
    """Sorting a sheet moves its header down among the rows, and those above it must not be lost as a title."""
    full = [row for row in above if len(row.names) == len(header.names) > 1 and all(row.names)]
    if not full:
        return
    cells = Counter(cell for row in [*full, *below] for cell in enumerate(row.names))
    problem = f"{path}: the header is on {unit} {header.line}, and {len(full)} full rows stand above it"
    shown = "\n".join(preview([row.names for row in full[:3]]))
    if any(cells[cell] > 1 for row in full for cell in enumerate(row.names)):  # as a label comes again
        skip = as_flag("skip_rows", header.line - 1)
        raise DataError(f"{problem}:\n{shown}\nMove the header to the top, or leave them out with {skip}")
    warn_once(f"{problem}. They are taken for a title, and not read:\n{shown}")


def _no_header(path: Path, first_rows: Sequence[_Row], needed: Sequence[str], unit: str) -> DataError:
    """The error lists the names in the row that is most like a header: one with a single name may be a title."""
    likeliest = first_rows[0]
    for row in first_rows[:5]:
        if len(_named_columns(likeliest)) == 1 and len(row.names) > 1:
            likeliest = row
    folded = set(map(fold, likeliest.names))
    missing = [name for name in needed if fold(name) not in folded]
    below = [row.names for row in first_rows if row.line > likeliest.line][:SAMPLE_ROWS]
    return MissingColumn(f"{path}, {unit} {likeliest.line}", missing[0], likeliest.names, below, in_table=True)


def _look_ahead(rows: Rows) -> tuple[list[_Row], Rows]:
    """The first rows that are not blank, and then all the rows again. An error among them waits for its turn."""
    taken = []
    ahead = []
    size = 0
    try:
        for number, fields in rows:
            taken.append((number, fields))
            size += sum(map(len, fields))
            if names := _trimmed(fields):
                ahead.append(_Row(number, names, len(fields)))
            elif not ahead:
                taken.clear()
            if len(ahead) > _LOOK_AHEAD or len(taken) > 100 * _LOOK_AHEAD or size > _LOOK_AHEAD_SIZE:
                break
    except DataError as error:
        if not ahead:
            raise
        rows = _failing(error)
    return ahead, itertools.chain(taken, rows)


def _failing(error: DataError) -> Rows:
    raise error
    yield


def _named_columns(row: _Row) -> list[str]:
    return [name for name in row.names if name]


def _check_no_repeats(place: str, header: _Row, needed: Sequence[str]) -> None:
    """A repeated name matters only if that column is to be read."""
    for name, count in Counter(_named_columns(header)).items():
        if count > 1 and (not needed or _is_needed(name, needed)):
            raise DataError(f"{place}: two columns are called {shorten(name)!r}. Rename one.")


def _is_needed(name: str, needed: Sequence[str]) -> bool:
    return fold(name) in map(fold, needed)


def records(
    path: Path,
    rows: Rows,
    needed: Sequence[str],
    skip_rows: int,
    unit: str,
    delimiter: str = "",
    keep_blank: bool = False,
    given_header: Sequence[str] | None = None,
) -> Iterator[Record]:
    """Columns with no name are left out, and a short row has its last values empty."""
    ahead, rows = _look_ahead(itertools.dropwhile(lambda row: row[0] <= skip_rows, rows))
    if not ahead:
        return
    header = _find_header(path, ahead, needed, unit, given_header)
    _check_no_repeats(f"{path}, {unit} {header.line}", header, needed)
    names = header.names
    column_count = len(names)
    raw_names = _distinct(names)

    def too_many_fields(number: int, fields: list[str], count: int) -> DataError:
        problem = f"{path}, {unit} {number}: too many fields, {count} where"
        if not header.line:
            problem += f" data_loader.args.columns has {column_count}."
        else:
            problem += f" the header on {unit} {header.line} has {column_count}."
        if any(field.lstrip().startswith("'") for field in fields):
            return DataError(f"{problem} If ' is its quote character, add {as_flag('quote', chr(39))}")
        return DataError(
            f"{problem} Put quotes around a text that holds the separator, or name the extra column. If that is "
            "a title and not the header, set data_loader.args.skip_rows; the separator is set by delimiter."
        )

    # An empty last column hides a stray separator. It shows as one row having an empty field more than the others.
    may_hide_separator = delimiter and not _is_needed(names[-1], needed)
    suspicion: DataError | None = None  # about the first such row
    seen_header_width = False
    overflowing = []  # the rows with values under the empty names that end the header

    for number, fields in rows:
        if number <= header.line:
            continue
        values = _trimmed(fields)
        if not values:
            is_blank_value = column_count == 1 and len(fields) == 1  # "" in a table of one column
            if not (keep_blank and is_blank_value):
                continue
        if len(values) > column_count:
            if len(fields) > header.width:
                raise too_many_fields(number, fields, len(values))
            overflowing.append(number)

        surplus = len(fields) - header.width
        if surplus == 0:
            seen_header_width = True
        elif surplus > 0 and may_hide_separator and len(values) == column_count:
            suspicion = suspicion or too_many_fields(number, fields, column_count + surplus)
        if suspicion and seen_header_width:
            raise suspicion

        if values == names and column_count > 1:  # files joined end to end
            warn_once(f"{path}, {unit} {number}: the header is repeated here, and is skipped.")
            continue
        by_name = {name: value for name, value in itertools.zip_longest(names, values, fillvalue="") if name}
        raw = dict(zip(raw_names, itertools.chain(fields, itertools.repeat("")), strict=False))
        yield Record(by_name, path, number, unit, delimiter, raw)

    if overflowing:
        warn_once(
            f"{path}: {len(overflowing)} rows have values in columns with no name, which are not read. "
            f"The first is on {unit} {overflowing[0]}."
        )


def _distinct(names: list[str]) -> list[str]:
    """A name for every column: one that has none, or an earlier one's, is called by its place."""
    distinct: dict[str, None] = {}
    for place, name in enumerate(names, 1):
        if not name or name in distinct:
            name = f"{name or 'column'}_{place}"
            while name in names:
                name += "_"
        distinct[name] = None
    return list(distinct)


def _trimmed(fields: list[str]) -> list[str]:
    """Cleaned, and without the empty ones at the end."""
    values = list(map(clean, fields))
    while values and not values[-1]:
        values.pop()
    return values
