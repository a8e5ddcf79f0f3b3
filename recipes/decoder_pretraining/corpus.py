"""The data sets of a decoder: documents in windows that it can read, and windows in blocks."""

import math
from dataclasses import dataclass

import numpy as np

from options.tokens.cache import TokenRows
from options.tokens.corpus import Corpus

CONTINUED_BLOCKS = 32  # at most so many have a text for test.py to continue


@dataclass
class Window:
    """A document, or as much of a longer one as the model reads at once."""

    ids: np.ndarray  # the token before it, and then its own. All but the last are inputs, and all but the first labels.
    text_bytes: float = 0.0
    prompt_length: int = 0  # how many of `ids` to generate from, if any


class PackedCorpus(Corpus):
    """An example is a block: a list of windows, with each token of the corpus in exactly one.

    Block i has the windows that begin among tokens i * length to (i + 1) * length. So a document that fits is never
    split, and blocks average `length` tokens with no padding. Without `pack`, each window is a block.
    """

    document_bytes: np.ndarray

    def __init__(
        self,
        rows: TokenRows,
        frame: tuple[list[int], list[int]],
        start_token: int,
        length: int,
        pack: bool,
        max_prompt: int,
    ) -> None:
        self.rows = rows
        self.frame = frame
        self.start_token = start_token
        self.max_prompt = max_prompt

        # A window begins where a document does, and every `length` tokens into it. Find the first from each mark on.
        marks = np.arange(0, len(rows.tokens), length)
        documents = np.searchsorted(rows.offsets, marks, "right") - 1
        next_window = marks + (rows.offsets[documents] - marks) % length
        starts = np.minimum(next_window, rows.offsets[documents + 1])
        self.bounds = np.union1d(starts, rows.offsets[-1:] if pack else rows.offsets)
        self.lengths = np.diff(self.bounds).astype(np.int32)

    def __getitem__(self, index: int) -> list[Window]:
        start, end = self.bounds[index : index + 2]
        first = int(np.searchsorted(self.rows.offsets, start, "right")) - 1
        after_last = int(np.searchsorted(self.rows.offsets, end))
        windows = [self._window(document, start, end) for document in range(first, after_last)]
        if index % math.ceil(len(self) / CONTINUED_BLOCKS) == 0:
            longest = max(windows, key=lambda window: len(window.ids))
            longest.prompt_length = min(len(longest.ids) // 2, self.max_prompt)
        return windows

    def _window(self, document: int, start: int, end: int) -> Window:
        """Return the part of a document that lies from `start` to `end` in the corpus."""
        opening, closing = self.rows.offsets[document : document + 2]
        before = self.start_token if start <= opening else self.rows.tokens[start - 1]
        ids = self.rows.tokens[max(start, opening) : min(end, closing)]
        share = len(ids) / (closing - opening)
        return Window(np.concatenate([[before], ids], dtype=np.int64), self.document_bytes[document] * share)

    def document(self, index: int) -> np.ndarray:
        opening, closing = self.frame
        return np.concatenate([opening, self.rows[index][:-1], closing]).astype(np.int64)


class Openings(list[list[Window]]):
    """Texts that the user wants continued."""

    texts: list[str]
    lengths: np.ndarray
