"""From words to the model's inputs. A text that is too long for one pass is covered by overlapping windows."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from utils.errors import ConfigError
from utils.pretrained import Tokenizer, frame_of
from utils.tensors import IGNORE
from utils.text.records import clean

WordPiece = Literal["first", "last"]  # the piece at which a word is tagged

_WORDS_AT_ONCE = 4096  # so that the tokenizer's own memory does not grow with a text
_LONGEST_WORD = 1000  # characters. The pieces of any more would not fit in a window.


class Window(NamedTuple):
    """The arrays are [length]. `labels` is IGNORE except at one piece of each word that this window answers for."""

    input_ids: np.ndarray
    labels: np.ndarray
    wordless: int = 0  # in a text's first window: its spans that have no word of their own


class WindowCutter:
    """Windows have at most `max_length` tokens, end between words, and share up to `overlap` tokens."""

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, overlap: int | None, word_piece: WordPiece = "first"
    ) -> None:
        self.word_piece = word_piece
        self.tokenizer = tokenizer
        self.opening, self.closing = frame_of(tokenizer)
        self.room = max_length - len(self.opening) - len(self.closing)
        if self.room < 1:
            raise ConfigError(f"data_loader.args.max_length: {max_length} leaves no room for text.")
        self.overlap = self.room // 4 if overlap is None else overlap
        if self.overlap >= self.room:
            raise ConfigError(
                f"data_loader.args.overlap must be below {self.room}, the tokens of text in a window of max_length."
            )
        self.placeholder = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id

    def cut(self, words: Sequence[str], labels: Sequence[int]) -> list[Window]:
        """Every word is labelled in exactly one window. A text with no words gets one window, with no labels."""
        if not words:
            return [self._framed(np.array([self.placeholder]), np.array([IGNORE]))]
        ids, firsts = self._pieces(words)
        spans = window_spans(firsts, self.room, self.overlap)
        tagged = firsts[:-1] if self.word_piece == "first" else firsts[1:] - 1

        windows = []
        own_start = 0
        for number, (start, end) in enumerate(spans):
            # Shared words are divided at the middle, so that each is answered where it has the more context.
            own_end = end
            if number + 1 < len(spans):
                next_start = spans[number + 1][0]
                own_end = max(own_start, (next_start + end + 1) // 2)
            window_ids = ids[firsts[start] : firsts[end]]
            window_labels = np.full(len(window_ids), IGNORE)
            window_labels[tagged[own_start:own_end] - firsts[start]] = labels[own_start:own_end]
            windows.append(self._framed(window_ids, window_labels))
            own_start = own_end
        return windows

    def _pieces(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the words in a row, and [words + 1] where each word starts among them.

        Each word is tokenized alone, with the space before it that a byte-level tokenizer needs to see. That asks for
        no offsets, which some tokenizers lack and normalising blurs.
        """
        ids: list[int] = []
        firsts = [0]
        for start in range(0, len(words), _WORDS_AT_ONCE):
            spaced = [" " + clean(word[:_LONGEST_WORD]) for word in words[start : start + _WORDS_AT_ONCE]]
            if start == 0:
                spaced[0] = spaced[0].lstrip()
            distinct = list(dict.fromkeys(spaced))
            encoded = self.tokenizer(distinct, add_special_tokens=False, return_attention_mask=False, verbose=False)
            pieces_of = dict(zip(distinct, encoded["input_ids"], strict=True))
            for word in spaced:
                ids += pieces_of[word][: self.room] or [self.placeholder]  # a word that becomes nothing keeps its place
                firsts.append(len(ids))
        return np.array(ids), np.array(firsts)

    def _framed(self, ids: np.ndarray, labels: np.ndarray) -> Window:
        """With the special tokens around it."""
        framed_ids = np.concatenate([self.opening, ids, self.closing])
        framed_labels = np.concatenate([[IGNORE] * len(self.opening), labels, [IGNORE] * len(self.closing)])
        return Window(framed_ids.astype(np.int32), framed_labels.astype(np.int32))


def window_spans(firsts: np.ndarray, room: int, overlap: int) -> list[tuple[int, int]]:
    """The first word of each window and the one after its last. No word may have more than `room` pieces."""
    word_count = len(firsts) - 1
    spans = []
    start = 0
    while True:
        end = int(np.searchsorted(firsts, firsts[start] + room, side="right")) - 1
        spans.append((start, end))
        if end == word_count:
            return spans
        # Step back by the overlap, but only so far that the next new word still fits.
        earliest_piece = max(firsts[end] - overlap, firsts[end + 1] - room)
        start = int(np.searchsorted(firsts, earliest_piece, side="left"))
