"""A partly written sentence, the same for all three models: m words, and the m + 1 gaps around them.

A gap holds the number of words that it is still owed, so a blank is a gap above zero.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

OPTIONAL = -1  # a gap that is owed nothing but may take more. Only the Insertion Transformer has these.


@dataclass
class CanvasDraft:
    """One canvas while it is being filled."""

    words: list[int]
    gaps: list[int]
    given: list[bool]  # for each word, whether it was there at the start
    rng: np.random.Generator  # its own, so that a sample does not depend on the rest of the batch

    def write(self, gap: int, word: int, left: int, right: int) -> None:
        self.words.insert(gap, word)
        self.given.insert(gap, False)
        self.gaps[gap : gap + 1] = [left, right]

    def fillings(self, decode: Callable[[list[int]], str], show_blank: Callable[[int], str]) -> list[str]:
        """The text that stands in each gap between the given words."""
        contents: list[list[int | str]] = [[]]
        for gap, word, given in itertools.zip_longest(self.gaps, self.words, self.given):
            if gap > 0:
                contents[-1].append(show_blank(gap))
            if given:
                contents.append([])
            elif word is not None:
                contents[-1].append(word)

        def text(items: list) -> str:
            runs = itertools.groupby(items, type)
            return " ".join(decode(list(run)) if kind is int else next(run) for kind, run in runs)

        return [text(items) for items in contents]


@dataclass
class CanvasBatch:
    words: Tensor  # [batch, m], padded with any ids
    counts: Tensor  # [batch], of words
    gaps: Tensor  # [batch, m + 1], padded with zeros

    @classmethod
    def from_sentences(cls, tokens: Tensor, known: Tensor, missing: Tensor) -> Self:
        """Each [batch, length]. A run of missing tokens becomes one blank."""
        words, counts = compact_rows(tokens, known)
        gaps = tokens.new_zeros(len(tokens), words.shape[1] + 1).scatter_add(1, known.cumsum(1), missing.long())
        return cls(words, counts, gaps)

    @classmethod
    def from_drafts(cls, drafts: Sequence[CanvasDraft], device: torch.device) -> Self:
        counts = [len(draft.words) for draft in drafts]
        words, gaps = (np.zeros((len(drafts), max(counts) + extra), dtype=np.int64) for extra in (0, 1))
        for row, (draft, count) in enumerate(zip(drafts, counts, strict=True)):
            words[row, :count], gaps[row, : count + 1] = draft.words, draft.gaps
        return cls(*(torch.as_tensor(values, device=device) for values in (words, counts, gaps)))

    @property
    def gap_numbers(self) -> Tensor:
        return torch.arange(self.gaps.shape[1], device=self.gaps.device)

    def room(self, max_length: int) -> Tensor:
        """How many words each row can take beyond those it has and is owed."""
        return (max_length - self.counts - self.gaps.clamp(min=0).sum(1)).clamp(min=0)


def compact_rows(values: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Move the kept values to the front of each row. Returns them, and how many each row has."""
    counts = keep.sum(1)
    return values.gather(1, (~keep).byte().argsort(dim=1, stable=True)[:, : int(counts.max())]), counts
