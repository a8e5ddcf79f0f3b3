"""Walking through a JSON document of any size, holding one value in memory at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from utils.errors import DataError
from utils.text_files import MAX_NESTING, MAX_RECORD, TextFile, too_large

_SPACE = re.compile(r"[ \t\n\xa0]*")


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"the key {repeated[:60]!r} is repeated")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=_no_repeats, strict=False)


def broken(path: Path, line: int, error: Exception | str) -> DataError:
    if isinstance(error, RecursionError):
        return DataError(f"{path}, line {line}: nested more than {MAX_NESTING} levels deep.")
    problem = error.msg if isinstance(error, json.JSONDecodeError) else error
    return DataError(f"{path}, line {line}: broken JSON: {str(problem).removesuffix(' at')}.")


class JsonStream:
    def __init__(self, text: TextFile) -> None:
        self.path, self.chunks = text.path, text.chunks()
        self.buffer, self.position, self.line = "", 0, 1

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _fill(self) -> bool:
        """Double what is unread, so that a long value is parsed only a few times."""
        parts = [self.buffer[self.position :]]
        wanted = size = min(len(parts[0]), MAX_RECORD - len(parts[0]) + 64)
        while chunk := next(self.chunks, ""):
            parts.append(chunk)
            if (size := size - len(chunk)) <= 0 or wanted <= 0:
                break
        if len(parts) > 1:
            self.buffer, self.position = "".join(parts), 0
        return len(parts) > 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._fill():
                return self.buffer[self.position : self.position + 1]

    def take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            wanted = " or ".join(map(repr, allowed))
            raise broken(self.path, self.line, f"expected {wanted}, found {repr(found) if found else 'the end'}")
        self.position += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            failure = None
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                failure, end = error, len(self.buffer) if error.msg.startswith("Unterminated") else error.pos
            except (ValueError, RecursionError) as error:
                raise broken(self.path, self.line, error) from None
            if end - self.position > MAX_RECORD:
                raise too_large(self.path, self.line)
            # What ends near the end of the buffer, well or badly, may only have been cut short by it.
            if end < len(self.buffer) - 16 or not self._fill():
                break
        if failure:
            raise broken(self.path, self.line + self.buffer.count("\n", self.position, failure.pos), failure)
        self._advance(end)
        return value

    def entries(self) -> Iterator[str | None]:
        """Step into a list or object. Yields each key, or None in a list; the caller then reads that value."""
        closer = "]" if self.take("[{") == "[" else "}"
        if self.peek() == closer:
            self.take(closer)
            return
        while True:
            key = None
            if closer == "}":
                if self.peek() != '"':
                    self.take('"')
                key = self.value()
                self.take(":")
            self.peek()
            yield key
            if self.take("," + closer) == closer:
                return
            if self.peek() == closer:
                raise broken(self.path, self.line, "a trailing comma")

    def skip(self, levels: int = 2) -> None:
        """Pass over a value, stepping into its first `levels` so that a whole split need not fit in memory."""
        if levels and self.peek() in ("[", "{"):
            is_list = self.peek() == "["
            for _ in self.entries():
                self.skip(0 if is_list else levels - 1)
        else:
            self.value()
