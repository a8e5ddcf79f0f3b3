"""Decoding text files, for data and configs alike: compression, byte-order marks, and errors that give the line."""

import codecs
import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from utils.compression import DAMAGED, open_stored, open_unpacked
from utils.errors import DataError
from utils.log import log

MAX_RECORD = 32 * 2**20  # characters in one line, row or JSON record
MAX_NESTING = 100  # levels of JSON lists and objects inside one record

_CHUNK_SIZE = 2**16
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark is its first half
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What errors="surrogateescape" makes of an undecodable byte, or NULs close together. A stray NUL is just a character.
_NOT_TEXT = re.compile("[\udc80-\udcff]|\0.?\0")


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path that can be opened whatever the locale, with ~ expanded."""
    utf8_bytes = os.fspath(path).encode("utf-8", "surrogateescape")
    return Path(os.path.expanduser(os.fsdecode(utf8_bytes)))


def locate(file: str) -> str:
    """A file named on the command line, in a form that does not depend on `data_dir`."""
    if "://" in file:
        return file
    return str(local_path(file).absolute())


def natural_order(path: Path) -> list[str]:
    """A sort key that puts part-2 before part-10, whatever the file system and the locale."""
    parts = re.split(r"(\d+)", str(path))
    return [part.zfill(20) if part.isdecimal() else part for part in parts]


def too_large(path: Path, line: int, hint: str = "") -> DataError:
    return DataError(f"{path}, line {line}: one record is over the limit of {MAX_RECORD:,} characters.{hint}")


class TextFile:
    """A text file that can be read from its start any number of times, in bounded memory.

    `head` is the start of its text. `remedy` is how the user names another encoding, or "" if they cannot.
    """

    def __init__(self, path: Path, encoding: str | None = None, remedy: str = "set data_loader.args.encoding") -> None:
        self.path = path
        self.remedy = remedy
        try:
            open_stored(path).close()
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None

        head = b""
        # Damage is reported later, by the read that meets it and so knows the line.
        with contextlib.suppress(*DAMAGED), open_unpacked(path) as file:
            while len(head) < _CHUNK_SIZE and (more := file.read(_CHUNK_SIZE // 8)):
                head += more
        self.encoding = self._choose_encoding(head, encoding)
        self.head = head.decode(self.encoding, "ignore")

    def lines(self, newline: str = "") -> Iterator[tuple[int, str]]:
        """(number, line with its end). Only LF, CRLF and CR end a line, or else only `newline`."""
        with self._open(self.encoding, newline=newline) as file:
            number = 1
            while line := self._read(file, number, whole_line=True):
                if len(line) > MAX_RECORD:
                    raise too_large(self.path, number)
                yield number, line
                number += 1

    def chunks(self) -> Iterator[str]:
        """The text in pieces, with every line end as LF."""
        with self._open(self.encoding) as file:
            number = 1
            while chunk := self._read(file, number, whole_line=False):
                yield chunk
                number += chunk.count("\n")

    @contextlib.contextmanager
    def _open(self, encoding: str, errors: str = "surrogateescape", newline: str | None = None) -> Iterator[TextIO]:
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open_unpacked(self.path))
            except DAMAGED as error:
                raise self._damaged(1, error) from None
            yield stack.enter_context(io.TextIOWrapper(file, encoding, errors, newline))

    def _damaged(self, line: int, error: Exception) -> DataError:
        return DataError(f"{self.path}, line {line}: the file is cut off or damaged ({error}). Fetch it again.")

    def _choose_encoding(self, head: bytes, asked: str | None) -> str:
        """The one that a byte-order mark gives, or else the one asked for, unless the text is plainly UTF-8."""
        try:
            "".encode(asked or "utf-8")  # unlike codecs.lookup, this also refuses codecs such as "hex"
        except LookupError:
            raise DataError(f"{self.path}: unknown encoding {asked!r}. Try cp1252, cp949 or utf-8.") from None
        for mark, name in _BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return name

        name = codecs.lookup(asked or "utf-8").name
        if name in ("utf-16", "utf-32"):  # with no mark, Python needs to be told the byte order
            byte_order = "be" if head.startswith(b"\0") else "le"
            return f"{name}-{byte_order}"
        if not name.startswith("utf") and self._looks_like_utf8():
            log.warning("%s is UTF-8, so it is read as that and not as %s.", self.path, asked)
            return "utf-8"
        return name

    def _looks_like_utf8(self) -> bool:
        """Other encodings almost never make valid UTF-8, while UTF-8 read as cp1252 is silently garbled."""
        with contextlib.suppress(*DAMAGED), self._open("utf-8") as file:
            while chunk := file.read(_CHUNK_SIZE):
                if not chunk.isascii():
                    sample = chunk + file.read(_CHUNK_SIZE)
                    return not _NOT_TEXT.search(sample)
        return False

    def _read(self, file: TextIO, number: int, whole_line: bool) -> str:
        """The next line or chunk, which starts on line `number`. "" at the end of the file."""
        try:
            text = file.readline(MAX_RECORD + 1) if whole_line else file.read(_CHUNK_SIZE)
        except DAMAGED as error:
            raise self._damaged(number, error) from None
        except UnicodeDecodeError:  # surrogateescape cannot escape a byte below 128, as in damaged UTF-16
            raise self._not_text(self._first_undecodable_line()) from None

        bad = _NOT_TEXT.search(text)
        if bad:
            number += text.count("\n", 0, bad.start())
            raise self._not_text(number, is_nul="\0" in bad[0])
        return text

    def _first_undecodable_line(self) -> int:
        number = 1
        with contextlib.suppress(*DAMAGED), self._open(self.encoding, errors="replace") as file:
            while chunk := file.read(_CHUNK_SIZE):
                before, found, _ = chunk.partition("\N{REPLACEMENT CHARACTER}")
                number += before.count("\n")
                if found:
                    break
        return number

    def _not_text(self, line: int, is_nul: bool = False) -> DataError:
        if is_nul:
            problem = "NUL bytes: the file is binary, damaged, or UTF-16 with no byte-order mark"
        else:
            problem = f"not valid {self.encoding.removesuffix('-sig').upper()} text"
        fix = "Save the file as UTF-8"
        if self.remedy:
            fix += f", or {self.remedy} (cp1252, cp949, utf-16...)"
        return DataError(f"{self.path}, line {line}: {problem}. {fix}.")
