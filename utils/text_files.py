"""Decoding text files, for data and configs alike: gzip, byte-order marks, and errors that give the line."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from utils.errors import DataError
from utils.log import log

MAX_RECORD = 32 * 2**20  # characters in one line, row or JSON record
MAX_NESTING = 100  # levels of JSON lists and objects inside one record

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark is its first half
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Undecodable bytes become a marker, so that the error can name their line rather than their buffer.
codecs.register_error("mark", lambda error: ("\udcff", getattr(error, "end", 0)))
_BAD_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)
_NOT_TEXT = re.compile("[\0\udcff]")


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path that can be opened whatever the locale, with ~ expanded."""
    return Path(os.path.expanduser(os.fsdecode(os.fspath(path).encode("utf-8", "surrogateescape"))))


def locate(file: str) -> str:
    """A file named on the command line, in a form that does not depend on `data_dir`."""
    return file if "://" in file else str(local_path(file).absolute())


def too_large(path: Path, line: int, hint: str = "") -> DataError:
    return DataError(f"{path}, line {line}: one record is over the limit of {MAX_RECORD:,} characters.{hint}")


class TextFile:
    """A text file that can be read from its start any number of times, in bounded memory."""

    def __init__(self, path: Path, encoding: str | None = None, remedy: str = "set data_loader.args.encoding") -> None:
        self.path, self.remedy = path, remedy
        head = b""
        try:
            with self._open() as file:
                head = file.read1(2**16)
        except _BAD_GZIP:
            pass  # reading reports it, with the line
        self.encoding = self._choose_encoding(head, encoding)
        self.head = head.decode(self.encoding, "ignore")

    def _open(self) -> Any:
        try:
            with self.path.open("rb") as file:
                zipped = file.read(2) == b"\x1f\x8b"
            return gzip.open(self.path) if zipped else self.path.open("rb")
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _choose_encoding(self, head: bytes, asked: str | None) -> str:
        try:
            "".encode(asked or "utf-8")
        except LookupError:
            raise DataError(f"{self.path}: unknown encoding {asked!r}. Try cp1252, cp949 or utf-8.") from None
        if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
            return marked
        name = codecs.lookup(asked or "utf-8").name
        if name in ("utf-16", "utf-32"):
            return f"{name}-{'be' if head.startswith(bytes(1)) else 'le'}"
        if not name.startswith("utf") and self._looks_like_utf8():
            log.warning("%s is UTF-8, so it is read as that and not as %s.", self.path, asked)
            return "utf-8"
        return name

    def _looks_like_utf8(self) -> bool:
        """Other encodings almost never make valid UTF-8, while UTF-8 read as cp1252 is silently garbled."""
        with contextlib.suppress(*_BAD_GZIP), io.TextIOWrapper(self._open(), "utf-8", "mark") as file:
            while chunk := file.read(2**16):
                if not chunk.isascii():
                    return not _NOT_TEXT.search(chunk + file.read(2**16))
        return False

    def lines(self) -> Iterator[tuple[int, str]]:
        """(number, line with its end). Only LF, CRLF and CR end a line: U+2028 and form feeds are text."""
        with io.TextIOWrapper(self._open(), self.encoding, "mark", newline="") as file:
            number = 1
            while line := self._read(file, number, whole_line=True):
                if len(line) > MAX_RECORD:
                    raise too_large(self.path, number)
                yield number, line
                number += 1

    def chunks(self) -> Iterator[str]:
        """The text in pieces, with every line end as LF."""
        with io.TextIOWrapper(self._open(), self.encoding, "mark") as file:
            number = 1
            while chunk := self._read(file, number, whole_line=False):
                yield chunk
                number += chunk.count("\n")

    def _read(self, file: IO[str], number: int, whole_line: bool) -> str:
        try:
            text = file.readline(MAX_RECORD + 1) if whole_line else file.read(2**16)
        except _BAD_GZIP as error:
            problem = f"the gzip file is cut off or damaged ({error}). Fetch it again."
            raise DataError(f"{self.path}, line {number}: {problem}") from None
        if bad := _NOT_TEXT.search(text):
            number += text.count("\n", 0, bad.start())
            problem = (
                "a NUL byte: the file is binary, damaged, or UTF-16 with no byte-order mark"
                if bad[0] == "\0"
                else f"not valid {self.encoding.removesuffix('-sig').upper()} text"
            )
            remedy = f", or {self.remedy} (cp1252, cp949, utf-16...)" if self.remedy else ""
            raise DataError(f"{self.path}, line {number}: {problem}. Save the file as UTF-8{remedy}.")
        return text
