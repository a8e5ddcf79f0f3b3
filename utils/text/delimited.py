"""Splitting CSV and TSV files into fields: finding the separator, and whether quotes are just text."""

import contextlib
import csv
import functools
import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from utils.errors import DataError
from utils.text.files import MAX_RECORD
from utils.text.records import Record
from utils.text.source import DataFile
from utils.text.tables import Row, Rows, find_header, first_rows, header_place, table_records

csv.field_size_limit(MAX_RECORD)

# A quoted field with any spaces around it, which csv would not take. D is the delimiter, and Q the quote.
_PADDED_QUOTES = r"(?<![^{D}])(?:(?!{D}) )*+({Q}(?:[^{Q}]++|{Q}{Q})*+)(?:({Q})(?:(?!{D})[ \t\xa0])*)?"


class QuoteError(DataError):
    """The text breaks the rules of CSV quoting."""


def read_delimited(file: DataFile, usual_delimiter: str) -> Iterator[Record]:
    """Yield a table's rows. With no `delimiter` set, the one that fits best is used."""
    file = replace(file, delimiter={"tab": "\t", "\\t": "\t"}.get(file.delimiter or "", file.delimiter))
    if declared := re.match(r'"?sep=(.)"?[,;\t]*[\r\n]', file.start, re.IGNORECASE):  # Excel's first line
        file = replace(file, delimiter=file.delimiter or declared[1], skip_rows=file.skip_rows + 1)
    for setting, character in {"delimiter": file.delimiter, "quote": file.quote}.items():
        if character is not None and (
            len(character) != 1 or character in "\r\n" or file.delimiter == (file.quote or '"')
        ):
            raise DataError(f"data_loader.args.{setting}: expected one character of its own, got {character!r}.")

    file = _with_best_delimiter(file, usual_delimiter)
    if sample := _sample(file):
        header = find_header(file, sample, "line")
        file.skip_rows = max(file.skip_rows, header.line - 1)  # a title has no say in how quotes are read
        if file.quoting == "auto" and file.delimiter == "\t" and not file.quote and not _has_csv_quoting(file):
            file.quoting = "none"
        yield from table_records(file, header, _rows(file), "line")


def is_table(file: DataFile) -> bool:
    """Return whether a text file has several columns all the way down, under a header that names those needed."""
    file = _with_best_delimiter(file, "\t")
    sample = _sample(file)
    widths = {row.width for row in sample}
    lines_up = file.delimiter == "\t" or (len(widths) == 1 < len(sample))  # prose has no tabs, so they need not
    has_header = lines_up and header_place(sample, file.columns) == 0
    return widths != {1} and (has_header or widths == {len(file.header or ())})


def _rows(file: DataFile, strict: bool = True) -> Rows:
    delimiter, quote = file.delimiter or ",", file.quote or '"'
    pattern = _PADDED_QUOTES.format(D=re.escape(delimiter), Q=re.escape(quote))
    unpadded = functools.partial(re.compile(pattern).sub, r"\1\2")

    lines = file.lines()
    for number, line in lines:
        if file.quoting == "none" or quote not in line:
            yield number, line.rstrip("\r\n").split(delimiter) if line.strip() else []
            continue
        # csv asks for a further line only from inside a quoted field.
        from_here = itertools.chain([unpadded(line)], (unpadded(quote + text)[1:] for _, text in lines))
        try:
            yield number, next(csv.reader(from_here, delimiter=delimiter, quotechar=quote, strict=strict))
        except csv.Error as error:
            raise QuoteError(
                f"{file.path}, line {number}: a quote is never closed, or text follows a closing quote ({error}). "
                'A quote inside a quoted field is written twice (""). '
                'If the quotes in this file are just text, set data_loader.args.quoting to "none".'
            ) from None


def _sample(file: DataFile) -> list[Row]:
    """Return the first rows. A wrong separator or a title may break the quoting, so this is lenient."""
    rows: list[Row] = []
    with contextlib.suppress(QuoteError):
        rows.extend(first_rows(_rows(file, strict=False)))
    return rows


def _with_best_delimiter(file: DataFile, usual: str) -> DataFile:
    """Choose the one that gives a header with the needed names soonest, and rows that line up. `usual` wins a tie."""

    def fit(candidate: DataFile) -> tuple[float, bool, int]:
        sample = _sample(candidate)
        widths = [row.width for row in sample]
        place = header_place(sample, file.columns) if file.columns else None
        width = len(file.header) if file.header and place is None else statistics.mode(widths[place:] or [0])
        return -math.inf if place is None else -place, width > 1, widths.count(width)

    return max((replace(file, delimiter=each) for each in file.delimiter or f"{usual}\t;,|"), key=fit)


def _has_csv_quoting(file: DataFile) -> bool:
    """In some TSV files, such as GLUE's, a quote is just a character. Take the reading in which the rows line up."""
    bare_widths = Counter[int]()
    has_opening = has_doubled = has_stray = False
    for _, fields in _rows(replace(file, quoting="none")):
        bare_widths[len(fields)] += any(fields)
        for text in (field.strip() for field in fields if '"' in field):
            has_opening |= text[0] == '"'
            has_doubled |= text[0] == '"' and '""' in text[1:-1]  # which only a CSV writer makes
            has_stray |= '"' not in (text[0], text[-1])  # which a CSV writer never leaves
    if not has_opening:
        return False

    try:
        widths = Counter(len(fields) for _, fields in _rows(file) if any(fields))
    except QuoteError:  # a broken file with CSV quoting, whose own error says most, or one with none
        return has_doubled and len(+bare_widths) > 1
    ragged, bare_ragged = (each.total() - max(each.values()) for each in (widths, bare_widths))
    if ragged != bare_ragged:
        return ragged < bare_ragged
    joins_rows = widths.total() < bare_widths.total()  # as when one row's opening quote meets another's closing one
    return (has_doubled and not has_stray) if joins_rows else (has_doubled or not has_stray)
