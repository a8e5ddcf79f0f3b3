"""Predicting on a file of any size, a part at a time."""

import contextlib
import logging
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from base import BaseDataLoader
from utils.errors import DataError
from utils.log import filtered, log, progress_bar
from utils.publish.predictions import with_other_columns
from utils.text.files import local_path, read_start
from utils.text.records import fold
from utils.types import JsonObject

# A part ends at either limit. Within it, inputs are batched by length.
PART_ROWS = 4096
PART_CHARACTERS = 2**24

Part = list[tuple[object, JsonObject]]  # inputs, each with the other columns of its row


def predict_in_parts(
    loader: BaseDataLoader, path: str, predict: Callable[[Sequence[object]], list[JsonObject]]
) -> Iterator[JsonObject]:
    """Yield the prediction for each row of a file. `predict` gives those of a list of inputs."""
    done = 0
    warned: set[tuple[str, int]] = set()
    with progress_bar("predicting", None, " rows", delay=1) as bar:
        for part in _parts(loader.stream_inputs(path)):
            inputs, others = zip(*part, strict=True)
            with _from_input(loader, done, len(part), warned):
                rows = predict(list(inputs))
            done += len(part)
            bar.update(len(rows))
            yield from map(with_other_columns, rows, others) if len(rows) == len(part) else rows
    if not done:
        raise DataError(f"{path} has no rows.")


def _parts(inputs: Iterable[tuple[object, JsonObject]]) -> Iterator[Part]:
    part: Part = []
    rows = characters = 0
    for item, others in inputs:
        part.append((item, others))
        rows += len(item) if isinstance(item, list) else 1
        characters += len(f"{item}{others}")
        if rows >= PART_ROWS or characters >= PART_CHARACTERS:
            yield part
            part, rows, characters = [], 0, 0
    if part:
        yield part


@contextlib.contextmanager
def _from_input(loader: BaseDataLoader, first: int, count: int, warned: set[tuple[str, int]]) -> Iterator[None]:
    """Number the inputs from the start of the file, and give a model that samples new seeds for this part.

    A warning such as "3 of 4096 texts are cut" names its part, and is left out if an earlier part gave one like it.
    """
    earlier = set(warned)

    def is_new(record: logging.LogRecord) -> bool:
        warned.add((record.pathname, record.lineno))
        if first or count >= PART_ROWS:
            record.msg = f"inputs {first + 1:,} to {first + count:,}, and perhaps later ones: {record.msg}"
        return (record.pathname, record.lineno) not in earlier

    loader.inputs_before = first
    loader.seed += first
    try:
        with filtered(is_new):
            yield
    finally:
        loader.inputs_before = 0
        loader.seed -= first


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
    fields = {fold(field.strip(' "')) for field in re.split("[,;\t|]", first_line)}
    if not fields.isdisjoint(map(fold, map(str, columns))):
        return ".csv"
    if re.fullmatch(r"[\w.-]*([,;\t|][\w.-]*)+", first_line):  # which is like a header
        log.warning("The standard input is read as a text a line, since its first line names no column %s.", columns)
    return ".txt"
