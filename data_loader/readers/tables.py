"""Tables with a header row: finding the separator and the header, and making records of the rows."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_loader.readers.fields import QuoteError, Rows, split_rows
from data_loader.readers.records import Record, clean, fold, missing_column
from utils.errors import DataError, shorten
from utils.log import log
from utils.text_files import TextFile

_LOOK_AHEAD = 30  # rows searched for the header, and compared to choose the separator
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
) -> Iterator[Record]:
    """With no `delimiter`, the one that fits best is used. `usual`, that of the file's extension, wins a tie."""
    first = skip_rows + 1
    declared = _EXCEL_SEP_LINE.match(text.head)
    if declared:
        delimiter = delimiter or declared[1]
        first += 1

    if delimiter is None:
        candidates = [usual, *(other for other in _DELIMITERS if other != usual)]
    else:
        candidates = [_checked_delimiter(delimiter)]
    fits = [_fit(text, first, candidate, needed) for candidate in candidates]
    best = max(fits, key=lambda fit: fit.score)

    if quoting == "auto" and best.delimiter != "\t":  # only TSV files are commonly written with no quoting
        quoting = "csv"
    rows = split_rows(text, best.header_line, best.delimiter, quoting)
    return records(text.path, rows, needed, 0, "line", best.delimiter, keep_blank)


def _checked_delimiter(delimiter: str) -> str:
    if delimiter in ("tab", "\\t"):
        return "\t"
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise DataError(f"data_loader.args.delimiter: expected one character, such as ';', got {delimiter!r}.")
    return delimiter


def _fit(text: TextFile, first: int, delimiter: str, needed: Sequence[str]) -> _Fit:
    sample = _sample_rows(text, first, delimiter)
    if not sample:
        return _Fit(delimiter, first, score=())

    # The header is the first row that names every needed column. Failing that, it is the first row.
    matches = [index for index, row in enumerate(sample) if needed and _has_all(row.names, needed)]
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


def _find_header(path: Path, rows: Rows, needed: Sequence[str], unit: str) -> _Row | None:
    """Read up to the header. A title above it is passed over, if `needed` tells the two apart."""
    passed: list[_Row] = []  # the first few rows, for the message
    filled_rows = ((number, fields) for number, fields in rows if _trimmed(fields))
    for number, fields in itertools.islice(filled_rows, _LOOK_AHEAD):
        row = _Row(number, _trimmed(fields), len(fields))
        if _has_all(map(fold, row.names), needed):
            return row
        if len(passed) < 5:
            passed.append(row)
    if passed:
        raise _no_header(path, passed, needed, unit)
    return None


def _no_header(path: Path, first_rows: Sequence[_Row], needed: Sequence[str], unit: str) -> DataError:
    """The error lists the names in the row that is most like a header: one with a single name may be a title."""
    likeliest = first_rows[0]
    for row in first_rows:
        if len(_named_columns(likeliest)) == 1 and len(row.names) > 1:
            likeliest = row
    names = _named_columns(likeliest)
    folded = set(map(fold, names))
    missing = [name for name in needed if fold(name) not in folded]
    return missing_column(f"{path}, {unit} {likeliest.line}", missing[0], names)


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
) -> Iterator[Record]:
    """Columns with no name are left out, and a short row has its last values empty."""
    rows = itertools.dropwhile(lambda row: row[0] <= skip_rows, rows)
    header = _find_header(path, rows, needed, unit)
    if header is None:
        return
    _check_no_repeats(f"{path}, {unit} {header.line}", header, needed)
    names = header.names
    column_count = len(names)

    def too_many_fields(number: int, count: int) -> DataError:
        return DataError(
            f"{path}, {unit} {number}: too many fields, {count} where the header on {unit} {header.line} has "
            f"{column_count}. Put quotes around a text that holds the separator, or name the extra column. If that is "
            "a title and not the header, set data_loader.args.skip_rows; the separator is set by delimiter."
        )

    # An empty last column hides a stray separator. It shows as one row having an empty field more than the others.
    may_hide_separator = delimiter and not _is_needed(names[-1], needed)
    suspicion: DataError | None = None  # about the first such row
    seen_header_width = False

    for number, fields in rows:
        values = _trimmed(fields)
        if not values:
            is_blank_value = column_count == 1 and len(fields) == 1  # "" in a table of one column
            if not (keep_blank and is_blank_value):
                continue
        if len(values) > column_count:
            raise too_many_fields(number, len(values))

        surplus = len(fields) - header.width
        if surplus == 0:
            seen_header_width = True
        elif surplus > 0 and may_hide_separator and len(values) == column_count:
            suspicion = suspicion or too_many_fields(number, column_count + surplus)
        if suspicion and seen_header_width:
            raise suspicion

        if values == names and column_count > 1:  # files joined end to end
            log.warning("%s, %s %d: the header is repeated here, and is skipped.", path, unit, number)
            continue
        yield Record(_by_name(names, values), path, number, unit, delimiter, _by_name(names, fields))


def _by_name(names: list[str], values: list[str]) -> dict[str, str]:
    return {name: value for name, value in itertools.zip_longest(names, values, fillvalue="") if name}


def _trimmed(fields: list[str]) -> list[str]:
    """Cleaned, and without the empty ones at the end."""
    values = list(map(clean, fields))
    while values and not values[-1]:
        values.pop()
    return values
