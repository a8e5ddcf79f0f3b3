"""The three models. They differ in how they read a canvas, and in what a new word leaves beside it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.infilling.base import InfillingModel
from model.infilling.canvas import OPTIONAL, CanvasBatch, compact_rows


class BLM(InfillingModel):
    """The Blank Language Model. A word replaces a blank, and may leave a new one on its left and on its right."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        width = self.size.width
        blanks, splits = (self.max_length, self.max_length) if self.reads_lengths else (1, 4)
        self.marks = nn.Embedding(blanks, width)
        self.split = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.ReLU(), nn.Linear(2 * width, splits))
        if self.source:
            self.load_exported(self.source)

    def gap_states(self, canvas: CanvasBatch) -> Tensor:
        """The encoder reads the words and the blanks. The state of any other gap is never used."""
        blanks = self.vocab_size + canvas.gaps.clamp(1, self.marks.num_embeddings) - 1
        ids = torch.stack([blanks, F.pad(canvas.words, (0, 1))], dim=2).flatten(1)  # gap, word, gap, word...
        present = torch.stack([canvas.gaps > 0, canvas.gap_numbers < canvas.counts[:, None]], dim=2).flatten(1)
        states = self.encode(*compact_rows(ids, present))
        places = (present.cumsum(1)[:, ::2] - 1).clamp(min=0)
        return states.gather(1, places[..., None].expand(-1, -1, states.shape[2]))

    def gap_log_probs(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        return self.location(states)[..., 0].float().masked_fill(canvas.gaps == 0, -math.inf).log_softmax(1)

    def split_logits(self, states: Tensor, words: Tensor) -> Tensor:
        return self.split(torch.cat([states, self.embedding(words)], dim=1)).float()

    def split_log_probs(self, states: Tensor, words: Tensor, owed: Tensor) -> Tensor:
        return self.split_logits(states, words).log_softmax(1)

    def split_of(self, left: Tensor, right: Tensor) -> Tensor:
        return 2 * (left > 0) + (right > 0)

    def split_sides(self, owed: Tensor) -> tuple[Tensor, Tensor]:
        splits = torch.arange(4, device=owed.device)
        return splits // 2, splits % 2


class LBLM(BLM):
    """Blanks carry their length. The split is how much of it goes to the left of the word."""

    reads_lengths = True

    def split_log_probs(self, states: Tensor, words: Tensor, owed: Tensor) -> Tensor:
        _, right = self.split_sides(owed)
        return self.split_logits(states, words).masked_fill(right < 0, -math.inf).log_softmax(1)

    def split_of(self, left: Tensor, right: Tensor) -> Tensor:
        return left

    def split_sides(self, owed: Tensor) -> tuple[Tensor, Tensor]:
        left = torch.arange(self.max_length, device=owed.device)
        return left, owed[:, None] - 1 - left


class InsT(InfillingModel):
    """The Insertion Transformer. It sees no blanks: a word may go into any gap, and a stop token into the last."""

    stops = True

    def __init__(self, insert_anywhere: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.insert_anywhere = insert_anywhere
        self.marks = nn.Embedding(2, self.size.width)  # start and end
        self.neighbours = nn.Linear(2 * self.size.width, self.size.width)
        self.stop = nn.Linear(self.size.width, 1)
        if self.source:
            self.load_exported(self.source)

    def gap_states(self, canvas: CanvasBatch) -> Tensor:
        ids = F.pad(canvas.words, (1, 1), value=self.vocab_size)
        states = self.encode(ids.scatter(1, canvas.counts[:, None] + 1, self.vocab_size + 1), canvas.counts + 2)
        return self.neighbours(torch.cat([states[:, :-1], states[:, 1:]], dim=2))

    def gap_log_probs(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        padding = canvas.gap_numbers > canvas.counts[:, None]
        return self.location(states)[..., 0].float().masked_fill(padding, -math.inf).log_softmax(1)

    def word_logits(self, states: Tensor, in_last_gap: Tensor) -> Tensor:
        stop = self.stop(states).float().masked_fill(~in_last_gap[:, None], -math.inf)
        return torch.cat([super().word_logits(states, in_last_gap), stop], dim=1)

    # There is only one split, which leaves both sides open.

    def split_log_probs(self, states: Tensor, words: Tensor, owed: Tensor) -> Tensor:
        return torch.zeros(len(words), 1, device=words.device)

    def split_of(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.zeros_like(left)

    def split_sides(self, owed: Tensor) -> tuple[Tensor, Tensor]:
        return owed.new_full((1,), OPTIONAL), owed.new_full((1,), OPTIONAL)

    def starting_gaps(self, canvas: CanvasBatch, between_words: Tensor) -> Tensor:
        return torch.where(canvas.gaps > 0, 1, OPTIONAL * (between_words & self.insert_anywhere))

    def next_gap_scores(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        """The last gap's probability is divided between writing there and stopping, as either may be ruled out."""
        scores = self.gap_log_probs(states, canvas)
        last = canvas.gap_numbers == canvas.counts[:, None]
        tokens = self.word_logits(states[last], last.any(1)).log_softmax(1)
        # Blanks come first: a model that would leave one empty would otherwise overfill the others.
        blanks = canvas.gaps > 0
        all_filled = ~blanks.any(1)
        stop = (scores[last] + tokens[:, -1]).masked_fill(~all_filled, -math.inf)
        scores[last] += tokens[:, :-1].logsumexp(1)
        allowed = blanks | ((canvas.gaps == OPTIONAL) & (all_filled & (canvas.room(self.max_length) > 0))[:, None])
        return torch.cat([scores.masked_fill(~allowed, -math.inf), stop[:, None]], dim=1)
