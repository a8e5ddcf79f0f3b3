"""Splitting CSV and TSV files into fields: finding the separator, and telling quoting from quotes that are just text."""

import contextlib
import csv
import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from utils.errors import DataError
from utils.text.files import MAX_RECORD, read_lines, read_start
from utils.text.records import Record
from utils.text.tables import Row, Rows, TableReader, first_rows, header_place

_DELIMITERS = ("\t", ";", ",", "|")

csv.field_size_limit(MAX_RECORD)


class QuoteError(DataError):
    """The text breaks the rules of CSV quoting."""


@dataclass
class DelimitedFile:
    path: Path
    encoding: str | None
    first_line: int = 1
    delimiter: str = ","
    quote: str | None = '"'  # None if quotes are just text

    def _lines(self) -> Iterator[tuple[int, str]]:
        return itertools.islice(read_lines(self.path, self.encoding), self.first_line - 1, None)

    def rows(self, strict: bool = True) -> Rows:
        """Yield (number of the row's first line, fields)."""
        # csv takes spaces before an opening quote only if asked, as it then trims every field, and none after a closing one.
        delimiter, quote = re.escape(self.delimiter), re.escape(self.quote or '"')
        before_opening = re.compile(rf"(^|{delimiter}) +{quote}")
        after_closing = re.compile(
            rf"(?<=[^{delimiter}{quote}])({quote}(?:{quote}{quote})*)(?:(?!{delimiter})[ \t\xa0])+(?={delimiter}|\r|$)"
        )

        lines = self._lines()
        for number, line in lines:
            if not self.quote or self.quote not in line:
                yield number, line.rstrip("\r\n").split(self.delimiter) if line.strip() else []
                continue
            is_padded = bool(before_opening.search(line) or line.count(self.quote) % 2)
            from_here = (after_closing.sub(r"\1", text) for _, text in itertools.chain([(number, line)], lines))
            try:
                yield (
                    number,
                    next(
                        csv.reader(
                            from_here,
                            delimiter=self.delimiter,
                            quotechar=self.quote,
                            skipinitialspace=is_padded,
                            strict=strict,
                        )
                    ),
                )
            except csv.Error as error:
                raise QuoteError(
                    f"{self.path}, line {number}: a quote is never closed, or text follows a closing quote ({error}). "
                    'A quote inside a quoted field is written twice (""). '
                    'If the quotes in this file are just text, set data_loader.args.quoting to "none".'
                ) from None

    def sample(self) -> list[Row]:
        """Return the first rows. A wrong separator or a title may break the quoting, so this is lenient."""
        rows: list[Row] = []
        with contextlib.suppress(QuoteError):
            rows.extend(first_rows(self.rows(strict=False)))
        return rows

    def with_best_delimiter(self, needed: Sequence[str], header: Sequence[str] | None) -> Self:
        """Choose the one that gives a header with the `needed` names soonest, and rows that line up. Its own wins a tie."""

        def fit(file: Self) -> tuple[float, bool, int]:
            sample = file.sample()
            widths = [row.width for row in sample]
            place = header_place(sample, needed) if needed else None
            width = len(header) if header and place is None else statistics.mode(widths[place:] or [0])
            return -math.inf if place is None else -place, width > 1, widths.count(width)

        return max((replace(self, delimiter=each) for each in (self.delimiter, *_DELIMITERS)), key=fit)

    def has_csv_quoting(self) -> bool:
        """In some TSV files, such as GLUE's, a quote is just a character. Take the reading in which the rows line up."""
        bare_widths = Counter[int]()
        has_opening = has_doubled = has_stray = False
        for _, fields in replace(self, quote=None).rows():
            bare_widths[len(fields)] += any(fields)
            for text in (field.strip() for field in fields if '"' in field):
                has_opening |= text.startswith('"')
                has_doubled |= text.startswith('"') and '""' in text[1:-1]  # which only a CSV writer makes
                has_stray |= not text.startswith('"') and not text.endswith('"')  # which a CSV writer never leaves
        if not has_opening:
            return False

        try:
            widths = Counter(len(fields) for _, fields in self.rows() if any(fields))
        except QuoteError:  # a broken file with CSV quoting, whose own error says most, or one with none
            return has_doubled and _count_ragged(bare_widths) > 0
        if _count_ragged(widths) != _count_ragged(bare_widths):
            return _count_ragged(widths) < _count_ragged(bare_widths)
        joins_rows = widths.total() < bare_widths.total()  # as when one row's opening quote meets another's closing one
        return (has_doubled and not has_stray) if joins_rows else (has_doubled or not has_stray)


def _count_ragged(widths: Counter[int]) -> int:
    return widths.total() - max(widths.values(), default=0)


def read_delimited(
    file: DelimitedFile,
    needed: Sequence[str],
    delimiter: str | None,
    quoting: str,
    header: Sequence[str] | None,
    keep_blank: bool,
) -> Iterator[Record]:
    """Yield a table's rows. With no `delimiter`, the one that fits best is used."""
    if declared := re.match(
        r'"?sep=(.)"?[,;\t]*[\r\n]', read_start(file.path, file.encoding), re.IGNORECASE
    ):  # Excel's
        delimiter = delimiter or declared[1]
        file.first_line += 1
    if delimiter:
        file.delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    for setting, character in {"delimiter": file.delimiter, "quote": file.quote or ""}.items():
        if len(character) != 1 or character in "\r\n" or file.delimiter == file.quote:
            raise DataError(
                f"data_loader.args.{setting}: expected one character, not the other's too, got {character!r}."
            )
    if quoting == "none":
        file.quote = None
    if not delimiter:
        file = file.with_best_delimiter(needed, header)

    table = TableReader(file.path, "line", file.delimiter)
    if sample := file.sample():
        found = table.find_header(sample, needed, header)
        file.first_line = found.line or file.first_line  # a title has no say in how quotes are read
        if quoting == "auto" and file.delimiter == "\t" and file.quote == '"' and not file.has_csv_quoting():
            file.quote = None
        yield from table.records(found, file.rows(), needed, keep_blank)


def is_table(file: DelimitedFile, needed: Sequence[str], delimiter: str | None, header: Sequence[str] | None) -> bool:
    """Return whether a text file has several columns all the way down, under a header that names those `needed`."""
    file = (
        replace(file, delimiter=delimiter)
        if delimiter and len(delimiter) == 1
        else file.with_best_delimiter(needed, header)
    )
    sample = file.sample()
    widths = {row.width for row in sample}
    if not sample or sample[0].width == 1:
        return False
    lines_up = file.delimiter == "\t" or (len(widths) == 1 < len(sample))  # prose has no tabs, so they need not
    return widths == {len(header or ())} or (lines_up and header_place(sample, needed) == 0)
