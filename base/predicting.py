"""Predicting on a file of any size, a part at a time."""

import contextlib
import logging
import os
import re
import shutil
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from base import BaseDataLoader
from utils.errors import DataError, format_names
from utils.log import log, progress_bar
from utils.publish.predictions import with_other_columns
from utils.text.files import local_path, read_start
from utils.types import JsonObject

# A part ends at either limit. Within it, inputs are batched by length.
PART_ROWS = 4096
PART_CHARACTERS = 2**24

Part = list[tuple[object, JsonObject]]  # inputs, each with the other columns of its row


def predict_in_parts(
    loader: BaseDataLoader, path: str, predict: Callable[[Sequence[object]], list[JsonObject]]
) -> Iterator[JsonObject]:
    """`predict` gives the rows for a list of inputs."""
    done = 0
    warnings = _RepeatedWarnings()
    with progress_bar("predicting", None, " rows", delay=1) as bar:
        for part in _parts(loader.stream_inputs(path)):
            inputs, others = zip(*part, strict=True)
            with _from_input(loader, done), warnings.once_for(done + 1, done + len(part)):
                rows = predict(list(inputs))
            done += len(part)
            bar.update(len(rows))
            if len(rows) == len(part):
                rows = list(map(with_other_columns, rows, others))
            yield from rows
    if not done:
        raise DataError(f"{path} has no rows.")
    warnings.summarise()


def _parts(inputs: Iterable[tuple[object, JsonObject]]) -> Iterator[Part]:
    part: Part = []
    rows = 0
    characters = 0
    for item, others in inputs:
        part.append((item, others))
        rows += len(item) if isinstance(item, list) else 1
        characters += _characters([item, others])
        if rows >= PART_ROWS or characters >= PART_CHARACTERS:
            yield part
            part = []
            rows = 0
            characters = 0
    if part:
        yield part


def _characters(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return 1


@contextlib.contextmanager
def _from_input(loader: BaseDataLoader, number: int) -> Iterator[None]:
    """Messages number the inputs from the start of the file, and a model that samples gets new seeds for each part."""
    seed = loader.seed
    loader.inputs_before = number
    loader.seed = seed + number
    try:
        yield
    finally:
        loader.inputs_before = 0
        loader.seed = seed


class _RepeatedWarnings:
    """A warning such as "3 of 4096 texts are cut" would come again with every part."""

    def __init__(self) -> None:
        self.first: dict[tuple[str, int], str] = {}  # by the line of code that gave it
        self.repeats = Counter[tuple[str, int]]()

    @contextlib.contextmanager
    def once_for(self, first_input: int, last_input: int) -> Iterator[None]:
        earlier = set(self.first)

        def is_new(record: logging.LogRecord) -> bool:
            source = record.pathname, record.lineno
            if source in earlier:
                self.repeats[source] += 1
                return False
            self.first.setdefault(source, record.getMessage())
            if first_input > 1 or last_input >= PART_ROWS:
                record.msg = f"inputs {first_input:,} to {last_input:,}: {record.getMessage()}"
                record.args = ()
            return True

        log.addFilter(is_new)
        try:
            yield
        finally:
            log.removeFilter(is_new)

    def summarise(self) -> None:
        for source, count in self.repeats.items():
            log.warning("%d later parts of the file gave a warning like this one: %s", count, self.first[source])


def is_piped() -> bool:
    """Whether the standard input comes from a pipe or a file."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, AttributeError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


@contextlib.contextmanager
def as_file(name: str, columns: Sequence[object]) -> Iterator[str]:
    """`name` itself, or for "-" or a pipe, a copy that can be read more than once."""
    path = local_path(name)
    if name != "-" and not path.is_fifo() and not path.is_char_device():
        yield name
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        source = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
        copy = Path(folder) / "input"
        with copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        if not copy.stat().st_size:
            raise DataError("The standard input is empty. Give texts, or a file with --data.")
        yield str(copy.rename(copy.with_suffix(path.suffix or _suffix_for(copy, columns))))


def _suffix_for(file: Path, columns: Sequence[object]) -> str:
    """A stream has no name to go by. As .txt, it is a table if it has a header, and otherwise a text a line."""
    first_line = read_start(file).lstrip().partition("\n")[0].strip()
    if re.match(r'\[?\s*\{\s*("|$)|\[$', first_line):
        return ".json"
    if first_line.strip('"') in columns:
        return ".csv"
    fields = {field.strip(' "').casefold() for field in re.split("[,;\t|]", first_line)}
    is_like_a_header = len(fields) > 1 and all(re.fullmatch(r"[\w.-]*", field) for field in fields)
    if is_like_a_header and fields.isdisjoint(str(name).casefold() for name in columns):
        log.warning(
            f"The standard input is read as a text a line, since its first line names no column {format_names(columns)}. "
            "If it is a table, name its column with --set."
        )
    return ".txt"
