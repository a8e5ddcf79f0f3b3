"""Walking through a JSON document of any size, holding one value in memory at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from utils.errors import DataError
from utils.text_files import MAX_NESTING, MAX_RECORD, TextFile, too_large

if TYPE_CHECKING:  # utils.types imports torch, which reading a file does not need
    from utils.types import Json

_NOT_SPACE = re.compile(r"[^ \t\n\xa0]")
_CLOSERS = {"[": "]", "{": "}"}


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """An object's members as a dict. Left to itself, json would keep the last of a repeated key in silence."""
    members = dict(pairs)
    if len(members) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key[:60]!r} is repeated")
            seen.add(key)
    return members


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def broken(path: Path, line: int, error: Exception | str) -> DataError:
    """The error to raise for what the decoder raised, or for a problem given in words."""
    if isinstance(error, RecursionError):
        return DataError(f"{path}, line {line}: nested more than {MAX_NESTING} levels deep.")
    if isinstance(error, json.JSONDecodeError):
        error = error.msg  # without its position, which counts from the start of a buffer
    problem = str(error).removesuffix(" at")
    return DataError(f"{path}, line {line}: broken JSON: {problem}.")


class JsonStream:
    """A cursor in a JSON file. It stands at `buffer[position]`, which is on line `line` of the file."""

    def __init__(self, text: TextFile) -> None:
        self.path = text.path
        self.chunks = text.chunks()
        self.buffer = ""
        self.position = 0
        self.line = 1

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _fill(self) -> bool:
        """Double what is unread, so that a long value is parsed only a few times. False at the end of the file."""
        unread = self.buffer[self.position :]
        # Go only just past the limit on a record: that is enough to tell that one is over it.
        wanted = min(len(unread), MAX_RECORD - len(unread) + 64)
        new_chunks = []
        for chunk in self.chunks:
            new_chunks.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        if not new_chunks:
            return False
        self.buffer = "".join([unread, *new_chunks])
        self.position = 0
        return True

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self.buffer, self.position)
            if found:
                self._advance(found.start())
                return found[0]
            self._advance(len(self.buffer))
            if not self._fill():
                return ""

    def take(self, allowed: str) -> str:
        """Step over the next character, which must be one of `allowed`."""
        found = self.peek()
        if not found or found not in allowed:
            expected = " or ".join(map(repr, allowed))
            shown = repr(found) if found else "the end"
            raise broken(self.path, self.line, f"expected {expected}, found {shown}")
        self.position += 1
        return found

    def value(self) -> "Json":
        """Parse the next value whole."""
        self.peek()
        while True:
            failure = None
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                failure = error
                end = error.pos
                if error.msg.startswith("Unterminated"):  # then `pos` is where the string starts
                    end = len(self.buffer)
            except (ValueError, RecursionError) as error:
                raise broken(self.path, self.line, error) from None
            if end - self.position > MAX_RECORD:
                raise too_large(self.path, self.line)
            # What ends near the end of the buffer, well or badly, may only have been cut short by it.
            near_the_end = end >= len(self.buffer) - 16
            if not near_the_end or not self._fill():
                break
        if failure:
            line = self.line + self.buffer.count("\n", self.position, failure.pos)
            raise broken(self.path, line, failure)
        self._advance(end)
        return value

    def entries(self) -> Iterator[str | None]:
        """Step into a list or object. Yields each key, or None in a list; the caller then reads that value."""
        opener = self.take("[{")
        closer = _CLOSERS[opener]
        if self.peek() == closer:
            self.take(closer)
            return
        while True:
            key = None
            if opener == "{":
                key = self._key()
            self.peek()  # so that `line` is that of the value
            yield key
            if self.take("," + closer) == closer:
                return
            if self.peek() == closer:
                raise broken(self.path, self.line, "a trailing comma")

    def _key(self) -> str:
        if self.peek() != '"':
            self.take('"')  # raises, and says what is there instead
        key = self.value()
        self.take(":")
        return key

    def skip(self, levels: int = 2) -> None:
        """Pass over a value, stepping into its first `levels` so that a whole split need not fit in memory."""
        if not levels or self.peek() not in _CLOSERS:
            self.value()
            return
        # The items of a list are rows or cells, and each of those does fit.
        inner_levels = 0 if self.peek() == "[" else levels - 1
        for _ in self.entries():
            self.skip(inner_levels)
