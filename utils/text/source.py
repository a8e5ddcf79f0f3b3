"""A data file, together with the settings for reading it. docs/data.md explains each."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from utils.text.files import read_lines, read_start

Format = Literal["csv", "tsv", "json", "jsonl", "text", "parquet", "xlsx", "datasets", "fasttext", "folders"]


@dataclass
class DataFile:
    path: Path
    columns: Sequence[str] = ()  # those that are needed, by which a header is known
    split: str | None = None  # the one to read, of a file that holds several
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: str = "auto"
    quote: str | None = None
    skip_rows: int = 0
    sheet: str | None = None
    header: Sequence[str] | None = None  # names for a table with no header row, or for JSON rows that are lists
    keep_blank: bool = False  # the empty lines of plain text, and the "" rows of a table with one column
    split_column: str | None = None
    split_values: Mapping[str, Sequence[object]] | None = None  # what that column calls each of train, valid and test

    @functools.cached_property
    def start(self) -> str:
        """The start of its text, to tell its format by."""
        return read_start(self.path, self.encoding)

    @property
    def text_column(self) -> str:
        return self.columns[0] if self.columns else "text"

    def lines(self, newline: str = "") -> Iterator[tuple[int, str]]:
        return itertools.islice(read_lines(self.path, self.encoding, newline), self.skip_rows, None)

    def text_lines(self) -> Iterator[tuple[int, str]]:
        """Yield lines without their ends. A lone CR ends one only in a file whose lines mostly end so."""
        ends_in_returns = self.start.count("\r") - self.start.count("\r\n") > self.start.count("\n")
        for number, line in self.lines("" if ends_in_returns else "\n"):
            yield number, line.rstrip("\r\n").replace("\r", " ")
