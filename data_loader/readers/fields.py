"""Splitting delimited text into fields, and telling CSV quoting from quotes that are just text.

The csv module cannot serve here: it either refuses a space after a closing quote or accepts any garbage there,
and it does not say which fields were quoted.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from utils.errors import DataError
from utils.log import log
from utils.text_files import MAX_RECORD, TextFile, too_large

Lines = Iterator[tuple[int, str]]
Rows = Iterator[tuple[int, list[str]]]

_INSIDE_QUOTES = re.compile(r'(?:[^"]++|"")*+')
_HINT = ' If the quotes in this file are just text, set data_loader.args.quoting to "none".'


class QuoteError(DataError):
    pass


@dataclass
class Evidence:
    """What reading with CSV quoting has met."""

    doubled: bool = False  # "" inside a quoted field: only a CSV writer makes that
    stray: bool = False  # a quote in an unquoted field: a CSV writer would have quoted the field
    spans_lines: int = 0  # where the first field with a line break starts


def split_quoted(text: TextFile, number: int, line: str, rest: Lines, delimiter: str, seen: Evidence) -> list[str]:
    """The fields of the row that starts with `line`, taking further lines from `rest` while inside quotes."""
    fields, position, size = [], 0, len(line)
    padding = re.compile("[ \xa0]*" if delimiter == "\t" else "" if delimiter == " " else "[ \t\xa0]*")

    def skip_padding(start: int) -> int:
        return padding.match(line, start).end()  # type: ignore[union-attr]

    while True:
        start = skip_padding(position)
        if not line.startswith('"', start):
            end = line.find(delimiter, position)
            fields.append(line[position:end] if end >= 0 else line[position:])
            seen.stray |= '"' in fields[-1]
        else:
            parts, position = [], start + 1
            while (end := _INSIDE_QUOTES.match(line, position).end()) == len(line):  # type: ignore[union-attr]
                parts.append(line[position:])
                seen.spans_lines = seen.spans_lines or number
                line, position = next(rest, (0, ""))[1], 0
                if not line:
                    raise QuoteError(f"{text.path}, line {number}: a quote is opened and never closed.{_HINT}")
                if (size := size + len(line)) > MAX_RECORD:
                    raise QuoteError(str(too_large(text.path, number, f" Is a quote left open?{_HINT}")))
            field = "".join(parts) + line[position:end]
            seen.doubled |= '""' in field
            fields.append(field.replace('""', '"'))
            end = skip_padding(end + 1)
            if not line.startswith(delimiter, end):
                if line[end:].strip():
                    problem = 'text follows a closing quote. A quote inside a quoted field is written twice ("").'
                    raise QuoteError(f"{text.path}, line {number}: {problem}{_HINT}")
                end = -1
        if end < 0:
            return fields
        position = end + 1


def split_rows(text: TextFile, first: int, delimiter: str, quoting: str, seen: Evidence | None = None) -> Rows:
    """(line number, fields) from line `first` on. With "auto", the first field to open with a quote forces a choice."""
    opens_with_quote = re.compile(rf'(?:^|{re.escape(delimiter)}) *"')
    seen, lines = seen or Evidence(), text.lines()
    for number, line in lines:
        if number < first:
            continue
        if quoting == "auto" and '"' in line and opens_with_quote.search(line):
            quoting = _choose_quoting(text, first, delimiter)
        if quoting == "csv" and '"' in line:
            yield number, split_quoted(text, number, line, lines, delimiter, seen)
        else:
            yield number, line.split(delimiter) if line.strip() else []


def filled_width(fields: list[str]) -> int:
    width = len(fields)
    while width and not fields[width - 1].strip():
        width -= 1
    return width


def _misfits(rows: Rows) -> tuple[int, int]:
    """Of one way to read a table: whether it breaks down, and how many rows are out of line with the others."""
    header, too_wide, widths = 0, 0, Counter[int]()
    failed = 0
    try:
        for _, fields in rows:
            if filled := filled_width(fields):
                too_wide += 0 < header < filled
                widths[min(len(fields), header)] += bool(header)
                header = header or filled
    except QuoteError:
        failed = 1
    return failed, too_wide + widths.total() - max(widths.values(), default=0)


def _choose_quoting(text: TextFile, first: int, delimiter: str) -> str:
    """Read the whole table both ways, and take the one in which the rows line up."""
    seen = Evidence()
    if "".join(next(split_rows(text, first, delimiter, "none"))[1]).startswith('"'):  # only CSV writers quote a header
        return "csv"
    quoted = _misfits(split_rows(text, first, delimiter, "csv", seen))
    bare = _misfits(split_rows(text, first, delimiter, "none"))
    if quoted[0] and bare[1] and seen.spans_lines and seen.doubled:
        return "csv"  # a broken file with CSV quoting: its own error says most
    if quoted[1] and bare[1] and seen.spans_lines and not seen.doubled:  # ragged either way
        choice, doubtful = "none", True
    elif quoted != bare:
        choice, doubtful = ("csv", False) if quoted < bare else ("none", seen.doubled and not seen.stray)
    elif seen.doubled and not seen.stray:
        choice, doubtful = "csv", False
    elif seen.spans_lines:  # one row's opening quote may have met another's closing one
        choice, doubtful = "none", not seen.stray
    else:
        choice, doubtful = "none" if seen.stray and not seen.doubled else "csv", False
    if doubtful:
        log.warning(
            f"{text.path}: its quotes are read as plain text, one row to a line. If it uses CSV quoting, set "
            'data_loader.args.quoting to "csv" ("none" confirms this reading).'
        )
    return choice
