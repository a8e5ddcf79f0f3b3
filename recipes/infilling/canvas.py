"""A partly written sentence, the same for all three models: m words, and the m + 1 gaps around them.

A gap holds the number of words that it is still owed, so a blank is a gap above zero.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from utils.tensors import host_copy, to_device

OPTIONAL = -1  # a gap that is owed nothing but may take more. Only the Insertion Transformer has these.


@dataclass
class CanvasDraft:
    """One canvas while it is being filled."""

    words: list[int]
    gaps: list[int]
    given: list[bool]  # for each word, whether it was there at the start
    rng: np.random.Generator  # its own, so that a sample does not depend on the rest of the batch

    def write(self, gap: int, word: int, left: int, right: int) -> None:
        """Put `word` into a gap, which it splits into two that are owed `left` and `right`."""
        self.words.insert(gap, word)
        self.given.insert(gap, False)
        self.gaps[gap : gap + 1] = [left, right]

    def fillings(self, decode: Callable[[list[int]], str], show_blank: Callable[[int], str]) -> list[str]:
        """The text that stands in each gap between the given words."""
        contents: list[list[int | str]] = [[]]  # the ids of written words, and the texts of blanks
        for owed, word, given in itertools.zip_longest(self.gaps, self.words, self.given):
            if owed > 0:
                contents[-1].append(show_blank(owed))
            if given:
                contents.append([])
            elif word is not None:  # no word follows the last gap
                contents[-1].append(word)
        return [_to_text(items, decode) for items in contents]


def _to_text(items: list[int | str], decode: Callable[[list[int]], str]) -> str:
    """Neighbouring ids are decoded together, as they may be pieces of one word."""
    texts = []
    for kind, group in itertools.groupby(items, type):
        run = list(group)
        if kind is int:
            texts.append(decode(cast(list[int], run)))
        else:
            texts.extend(cast(list[str], run))
    return " ".join(texts)


@dataclass
class CanvasBatch:
    """Canvases as tensors, for the model to read."""

    words: Tensor  # [batch, m], padded with any ids
    counts: Tensor  # [batch], of words
    gaps: Tensor  # [batch, m + 1], padded with zeros

    @classmethod
    def from_sentences(cls, tokens: Tensor, known: Tensor, missing: Tensor) -> Self:
        """Each [batch, length]. A run of missing tokens becomes one blank."""
        words, counts = compact_rows(tokens, known)
        batch, most_words = words.shape
        gap_of_token = known.cumsum(1)  # a missing token with k known ones before it is in gap k
        gaps = tokens.new_zeros(batch, most_words + 1)
        gaps = gaps.scatter_add(1, gap_of_token, missing.long())
        return cls(words, counts, gaps)

    @classmethod
    def from_drafts(cls, drafts: Sequence[CanvasDraft], device: torch.device) -> Self:
        counts = [len(draft.words) for draft in drafts]
        most_words = max(counts)
        words = np.zeros((len(drafts), most_words), dtype=np.int64)
        gaps = np.zeros((len(drafts), most_words + 1), dtype=np.int64)
        for row, draft in enumerate(drafts):
            count = counts[row]
            words[row, :count] = draft.words
            gaps[row, : count + 1] = draft.gaps
        return cls(
            torch.as_tensor(words, device=device),
            torch.as_tensor(counts, device=device),
            torch.as_tensor(gaps, device=device),
        )

    def to(self, device: torch.device) -> Self:
        return type(self)(*to_device((self.words, self.counts, self.gaps), device))

    def on_host(self) -> Self:
        return type(self)(*map(host_copy, (self.words, self.counts, self.gaps)))

    @property
    def gap_numbers(self) -> Tensor:
        """[m + 1]. A row's last gap is the one whose number is its count of words, and later ones are padding."""
        return torch.arange(self.gaps.shape[1], device=self.gaps.device)

    def room(self, max_length: int) -> Tensor:
        """How many words each row can take beyond those it has and is owed."""
        owed = self.gaps.clamp(min=0).sum(1)  # an OPTIONAL gap counts as none
        return (max_length - self.counts - owed).clamp(min=0)


def compact_rows(values: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Move the kept values to the front of each row. Returns them, and how many each row has."""
    counts = keep.sum(1)
    width = int(counts.max())
    dropped = (~keep).byte()
    kept_first = dropped.argsort(dim=1, stable=True)
    return values.gather(1, kept_first[:, :width]), counts
