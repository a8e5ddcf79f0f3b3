"""Very long texts, in pieces that a new tokenizer can learn from in bounded time and memory."""

import re
from collections.abc import Iterable, Iterator

from utils.text.long_texts import BATCH, pieces

_RUN = 1000  # characters with no white space, or with nothing else, that are too many for one word
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_RUN},}}|(?<!\s)\s{{{_RUN},}}")


def training_pieces(texts: Iterable[str]) -> Iterator[str]:
    """The texts as a new tokenizer learns from them: the same words, but in pieces."""
    for text in texts:
        if len(text) <= BATCH:
            yield text
            continue
        # A trainer takes a run with no spaces for one word, which costs time in the square of its length.
        # So runs are broken up, and a text gets only BATCH characters of them.
        room = BATCH
        start = 0
        for run in _LONG_RUN.finditer(text):
            yield from pieces(text[start : run.start()], BATCH)
            if room > 0:
                yield from pieces(run[0][:room], _RUN)
            room -= run.end() - run.start()
            start = run.end()
        yield from pieces(text[start:], BATCH)
