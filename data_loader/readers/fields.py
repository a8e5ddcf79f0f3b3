"""Splitting delimited text into fields, and telling CSV quoting from quotes that are just text.

The csv module cannot serve here: it either refuses a space after a closing quote or accepts any garbage there,
and it does not say which fields were quoted.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from utils.errors import DataError
from utils.log import log
from utils.text_files import MAX_RECORD, TextFile, too_large

Lines = Iterator[tuple[int, str]]  # (line number, line)
Rows = Iterator[tuple[int, list[str]]]  # (number of the row's first line, fields)

_INSIDE_QUOTES = re.compile(r'(?:[^"]++|"")*+')
# Blanks that may stand around a quoted field. The delimiter is never one of them.
_PADDING = re.compile("[ \t\xa0]*")
_PADDING_BY_DELIMITER = {"\t": re.compile("[ \xa0]*"), " ": re.compile("")}
_HINT = ' If the quotes in this file are just text, set data_loader.args.quoting to "none".'


class QuoteError(DataError):
    """The text breaks the rules of CSV quoting."""


@dataclass
class Evidence:
    """What reading with CSV quoting has met."""

    doubled: bool = False  # "" inside a quoted field: only a CSV writer makes that
    stray: bool = False  # a quote in an unquoted field: a CSV writer would have quoted the field
    spans_lines: int = 0  # where the first field with a line break starts


def split_quoted(text: TextFile, number: int, line: str, rest: Lines, delimiter: str, seen: Evidence) -> list[str]:
    """The fields of the row that starts with `line`, taking further lines from `rest` while inside quotes."""
    padding = _PADDING_BY_DELIMITER.get(delimiter, _PADDING)
    more_lines = _continuation_lines(text, number, len(line), rest)
    fields = []
    position = 0
    while True:
        # Each branch finds the field, and `end`, which is where its delimiter stands unless it is the last.
        start = _match_end(padding, line, position)
        if line.startswith('"', start):
            field, line, closing_quote = _quoted_field(number, line, start + 1, more_lines, seen)
            end = _match_end(padding, line, closing_quote + 1)
            is_last = not line.startswith(delimiter, end)
            if is_last and line[end:].strip():
                problem = 'text follows a closing quote. A quote inside a quoted field is written twice ("").'
                raise QuoteError(f"{text.path}, line {number}: {problem}{_HINT}")
        else:
            end = line.find(delimiter, position)
            is_last = end < 0
            field = line[position:].rstrip("\r\n") if is_last else line[position:end]
            if '"' in field:
                seen.stray = True
        fields.append(field)
        if is_last:
            return fields
        position = end + 1


def _quoted_field(
    number: int, line: str, start: int, more_lines: Iterator[str], seen: Evidence
) -> tuple[str, str, int]:
    """For a field whose text begins at `start`: that text, the line it ends on, and where its closing quote is."""
    parts = []
    end = _match_end(_INSIDE_QUOTES, line, start)
    while end == len(line):  # the quote is still open
        parts.append(line[start:])
        seen.spans_lines = seen.spans_lines or number
        line = next(more_lines)
        start = 0
        end = _match_end(_INSIDE_QUOTES, line, start)
    parts.append(line[start:end])
    field = "".join(parts)
    if '""' in field:
        seen.doubled = True
        field = field.replace('""', '"')
    return field, line, end


def _continuation_lines(text: TextFile, number: int, size: int, rest: Lines) -> Iterator[str]:
    """Further lines for the row that starts on line `number`, and has `size` characters so far."""
    for _, line in rest:
        size += len(line)
        if size > MAX_RECORD:
            error = too_large(text.path, number, f" Is a quote left open?{_HINT}")
            raise QuoteError(str(error))
        yield line
    raise QuoteError(f"{text.path}, line {number}: a quote is opened and never closed.{_HINT}")


def _match_end(pattern: re.Pattern[str], line: str, start: int) -> int:
    match = pattern.match(line, start)
    assert match is not None  # these patterns all match an empty text
    return match.end()


def split_rows(text: TextFile, first: int, delimiter: str, quoting: str, seen: Evidence | None = None) -> Rows:
    """(line number, fields) from line `first` on. With "auto", the first field to open with a quote forces a choice."""
    opens_with_quote = re.compile(rf'(?:^|{re.escape(delimiter)}) *"')
    seen = seen or Evidence()
    lines = text.lines()
    for number, line in lines:
        if number < first:
            continue
        has_quote = '"' in line
        if has_quote and quoting == "auto" and opens_with_quote.search(line):
            quoting = _choose_quoting(text, first, delimiter)
        if has_quote and quoting == "csv":
            yield number, split_quoted(text, number, line, lines, delimiter, seen)
        elif line.strip():
            yield number, line.rstrip("\r\n").split(delimiter)
        else:
            yield number, []


def split_rows_quoted_by(quote: str, text: TextFile, first: int, delimiter: str) -> Rows:
    """`split_rows` for another quote character, which changes places with " while the row is split."""
    swap = str.maketrans({quote: '"', '"': quote})
    lines = ((number, line.translate(swap)) for number, line in text.lines() if number >= first)
    for number, line in lines:
        fields = split_quoted(text, number, line, lines, delimiter, Evidence())
        yield number, [field.translate(swap) for field in fields]


def filled_width(fields: list[str]) -> int:
    """The number of fields, not counting blank ones at the end."""
    width = len(fields)
    while width and not fields[width - 1].strip():
        width -= 1
    return width


class _Faults(NamedTuple):
    """How badly one way of reading a table fits. The smaller of two is the better."""

    failed: bool  # it ended in a QuoteError
    ragged_rows: int  # those that are out of line with the others


def _count_faults(rows: Rows) -> _Faults:
    header_width = 0
    too_wide = 0
    widths = Counter[int]()
    failed = False
    try:
        for _, fields in rows:
            filled = filled_width(fields)
            if not filled:
                continue
            if not header_width:
                header_width = filled
                continue
            if filled > header_width:
                too_wide += 1
            widths[min(len(fields), header_width)] += 1
    except QuoteError:
        failed = True
    of_unusual_width = widths.total() - max(widths.values(), default=0)
    return _Faults(failed, too_wide + of_unusual_width)


def _choose_quoting(text: TextFile, first: int, delimiter: str) -> str:
    """Read the whole table both ways, and take the one in which the rows line up: "csv" or "none"."""
    _, header = next(split_rows(text, first, delimiter, "none"))
    if "".join(header).startswith('"'):  # only CSV writers quote a header
        return "csv"

    seen = Evidence()
    quoted = _count_faults(split_rows(text, first, delimiter, "csv", seen))
    bare = _count_faults(split_rows(text, first, delimiter, "none"))
    like_a_csv_writer = seen.doubled and not seen.stray

    # Neither way fits.
    if bare.ragged_rows and seen.spans_lines:
        if quoted.failed and seen.doubled:
            return "csv"  # a broken file with CSV quoting: its own error says most
        if quoted.ragged_rows and not seen.doubled:
            return _no_quoting(text, doubtful=True)

    # One way fits better.
    if quoted < bare:
        return "csv"
    if bare < quoted:
        return _no_quoting(text, doubtful=like_a_csv_writer)

    # They fit equally well, so go by how the quotes are used.
    if like_a_csv_writer:
        return "csv"
    if seen.spans_lines:  # one row's opening quote may have met another's closing one
        return _no_quoting(text, doubtful=not seen.stray)
    if seen.stray and not seen.doubled:
        return "none"
    return "csv"


def _no_quoting(text: TextFile, doubtful: bool) -> str:
    """The choice "none", with a warning if it may be wrong."""
    if doubtful:
        log.warning(
            f"{text.path}: its quotes are read as plain text, one row to a line. If it uses CSV quoting, set "
            'data_loader.args.quoting to "csv" ("none" confirms this reading).'
        )
    return "none"
