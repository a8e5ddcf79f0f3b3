"""Predicting on a file of any size, a part at a time."""

import contextlib
import logging
from collections.abc import Iterable, Iterator

from base import BaseDataLoader
from utils.log import filtered, progress_bar
from utils.types import JsonObject

# A part ends at either limit. Within it, inputs are batched by length.
PART_ROWS = 4096
PART_CHARACTERS = 2**24

Part = list[tuple[object, JsonObject]]  # inputs, each with the other columns of its row


def in_parts(loader: BaseDataLoader, inputs: Iterable[tuple[object, JsonObject]]) -> Iterator[Part]:
    """Yield the parts. Until the next is asked for, the loader knows where in the file this one stands."""
    done = 0
    warned: set[tuple[str, int]] = set()
    with progress_bar("predicting", None, " rows", delay=1) as bar:
        for part in _parts(inputs):
            with _from_input(loader, done, len(part), warned):
                yield part
            done += len(part)
            bar.update(len(part))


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
