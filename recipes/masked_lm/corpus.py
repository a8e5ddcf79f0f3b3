"""The data sets of a masked LM."""

import math

import numpy as np

from options.tokens.cache import TokenRows
from options.tokens.corpus import Corpus
from options.tokens.masking import Masker

Example = tuple[np.ndarray, np.ndarray]  # the model's input ids, and the labels


class MaskedCorpus(Corpus):
    """With `pack`, the documents run end to end and an example is the next block of tokens.

    Without it, an example is one document, cut to size. Either way `frame`, such as [CLS] and [SEP], goes around it.
    """

    def __init__(
        self, rows: TokenRows, frame: tuple[list[int], list[int]], length: int, pack: bool, masker: Masker
    ) -> None:
        self.rows = rows
        self.frame = frame
        self.pack = pack
        self.masker = masker
        frame_length = sum(map(len, frame))
        self.room = length - frame_length  # the tokens of text in a full example
        self.keeps_end = False  # of a document that does not fit
        self.cut = 0  # the documents that do not fit

        if pack:
            self.end = max(len(rows.tokens) - 1, 0)  # the frame closes the last document, in place of its separator
            blocks = math.ceil(self.end / self.room)
            self.lengths = np.full(blocks, length, dtype=np.int32)
            unfilled = blocks * self.room - self.end
            self.lengths[-1:] -= unfilled
        else:
            # In place, since there may be very many documents.
            self.lengths = rows.lengths()
            self.lengths += frame_length - 1  # the frame replaces the separator
            self.cut = int((self.lengths > length).sum())
            self.lengths.clip(max=length, out=self.lengths)

    @property
    def row_keys(self) -> np.ndarray | None:
        """A block is no row."""
        return None if self.pack else self.document_keys

    def __getitem__(self, index: int) -> Example:
        if not self.pack:
            return self.masker(self.document(index))
        start = index * self.room
        return self.masker(self._framed(self.rows.tokens[start : min(start + self.room, self.end)]))

    def document(self, index: int) -> np.ndarray:
        ids = self.rows[index][:-1]  # without its separator
        if not self.pack:
            ids = ids[-self.room :] if self.keeps_end else ids[: self.room]
        return self._framed(ids)

    def _framed(self, ids: np.ndarray) -> np.ndarray:
        opening, closing = self.frame
        return np.concatenate([opening, ids, closing]).astype(np.int64)


class MaskedInputs(list[Example]):
    """Texts that the user masked."""

    texts: list[str]
    lengths: np.ndarray
