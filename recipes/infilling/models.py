"""The three models. They differ in how they read a canvas, and in what a new word leaves beside it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.infilling.base import InfillingModel
from recipes.infilling.canvas import OPTIONAL, CanvasBatch, compact_rows
from utils.tensors import to_device
from utils.types import Json

_BLM_SPLITS = 4  # two bits: a new blank on the left, and one on the right


class BLM(InfillingModel):
    """The Blank Language Model. A word replaces a blank, and may leave a new one on its left and on its right."""

    def __init__(self, **options: Json) -> None:
        super().__init__(**options)
        if self.reads_lengths:  # LBLM has a kind of blank, and a split, for each length
            n_blanks = self.max_length
            n_splits = self.max_length
        else:
            n_blanks = 1
            n_splits = _BLM_SPLITS

        width = self.size.width
        self.marks = nn.Embedding(n_blanks, width)
        self.split = nn.Sequential(
            nn.Linear(2 * width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, n_splits),
        )
        if self.source:
            self.load_exported(self.source)

    def gap_states(self, canvas: CanvasBatch) -> Tensor:
        """The encoder reads the words and the blanks. The state of any other gap is never used."""
        device = canvas.gaps.device
        canvas = canvas.on_host()
        blank_kinds = canvas.gaps.clamp(1, self.marks.num_embeddings) - 1
        blank_ids = self.vocab_size + blank_kinds
        word_ids = F.pad(canvas.words, (0, 1))
        is_blank = canvas.gaps > 0
        is_word = canvas.gap_numbers < canvas.counts[:, None]

        # Lay out gap, word, gap, word..., and squeeze out the empty gaps and the padding.
        ids = _alternate(blank_ids, word_ids)
        present = _alternate(is_blank, is_word)
        ids, lengths = compact_rows(ids, present)
        states = self.encode(*to_device((ids, lengths), device))

        # The gaps were in the even columns. Find where each has moved to.
        gap_positions = (present.cumsum(1)[:, ::2] - 1).clamp(min=0)
        index = to_device(gap_positions, device)[..., None].expand(-1, -1, states.shape[2])
        return states.gather(1, index)

    def gap_log_probs(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        logits = self.location(states)[..., 0].float()
        return _masked_log_softmax(logits, excluded=canvas.gaps == 0)

    def split_logits(self, states: Tensor, words: Tensor) -> Tensor:
        features = torch.cat([states, self.embedding(words)], dim=1)
        return self.split(features).float()

    def split_log_probs(self, states: Tensor, words: Tensor, owed: Tensor) -> Tensor:
        return self.split_logits(states, words).log_softmax(1)

    def split_of(self, left: Tensor, right: Tensor) -> Tensor:
        left_bit = (left > 0).long()
        right_bit = (right > 0).long()
        return 2 * left_bit + right_bit

    def split_sides(self, owed: Tensor) -> tuple[Tensor, Tensor]:
        splits = torch.arange(_BLM_SPLITS, device=owed.device)
        return splits // 2, splits % 2


class LBLM(BLM):
    """Blanks carry their length. The split is how much of it goes to the left of the word."""

    reads_lengths = True

    def split_log_probs(self, states: Tensor, words: Tensor, owed: Tensor) -> Tensor:
        _, right = self.split_sides(owed)
        logits = self.split_logits(states, words)
        return _masked_log_softmax(logits, excluded=right < 0)  # the left cannot take more than the blank holds

    def split_of(self, left: Tensor, right: Tensor) -> Tensor:
        return left

    def split_sides(self, owed: Tensor) -> tuple[Tensor, Tensor]:
        left = torch.arange(self.max_length, device=owed.device)
        right = owed[:, None] - 1 - left
        return left, right


class InsT(InfillingModel):
    """The Insertion Transformer. It sees no blanks: a word may go into any gap, and a stop token into the last."""

    stops = True

    def __init__(self, insert_anywhere: bool = False, **options: Json) -> None:
        super().__init__(**options)
        self.insert_anywhere = insert_anywhere
        width = self.size.width
        self.marks = nn.Embedding(2, width)  # start and end
        self.neighbours = nn.Linear(2 * width, width)
        self.stop = nn.Linear(width, 1)
        if self.source:
            self.load_exported(self.source)

    def gap_states(self, canvas: CanvasBatch) -> Tensor:
        """A gap's state is made from those on either side of it. Start and end marks give the outer gaps two."""
        start_id = self.vocab_size
        end_id = self.vocab_size + 1
        ids = F.pad(canvas.words, (1, 1), value=start_id)
        end_positions = canvas.counts[:, None] + 1
        ids = ids.scatter(1, end_positions, end_id)
        states = self.encode(ids, canvas.counts + 2)

        before = states[:, :-1]
        after = states[:, 1:]
        return self.neighbours(torch.cat([before, after], dim=2))

    def gap_log_probs(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        padding = canvas.gap_numbers > canvas.counts[:, None]
        logits = self.location(states)[..., 0].float()
        return _masked_log_softmax(logits, excluded=padding)

    def word_logits(self, states: Tensor, in_last_gap: Tensor) -> Tensor:
        stop = self.stop(states).float()
        stop = stop.masked_fill(~in_last_gap[:, None], -math.inf)
        words = super().word_logits(states, in_last_gap)
        return torch.cat([words, stop], dim=1)

    # There is only one split, which leaves both sides open.

    def split_log_probs(self, states: Tensor, words: Tensor, owed: Tensor) -> Tensor:
        return torch.zeros(len(words), 1, device=words.device)

    def split_of(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.zeros_like(left)

    def split_sides(self, owed: Tensor) -> tuple[Tensor, Tensor]:
        left = owed.new_full((1,), OPTIONAL)
        right = owed.new_full((1,), OPTIONAL)
        return left, right

    # Filling.

    def starting_gaps(self, canvas: CanvasBatch, between_words: Tensor) -> Tensor:
        """A blank is owed one word. Other gaps are closed, unless `insert_anywhere` opens those between words."""
        gaps = torch.zeros_like(canvas.gaps)
        if self.insert_anywhere:
            gaps = gaps.masked_fill(between_words, OPTIONAL)
        return gaps.masked_fill(canvas.gaps > 0, 1)

    def next_gap_scores(self, states: Tensor, canvas: CanvasBatch) -> Tensor:
        """The last gap's probability is divided between writing there and stopping, as either may be ruled out."""
        scores = self.gap_log_probs(states, canvas)
        is_last = canvas.gap_numbers == canvas.counts[:, None]
        token_log_probs = self.word_logits(states[is_last], is_last.any(1)).log_softmax(1)
        stop_scores = scores[is_last] + token_log_probs[:, -1]
        scores[is_last] += token_log_probs[:, :-1].logsumexp(1)

        # Blanks come first: a model that would leave one empty would otherwise overfill the others.
        is_blank = canvas.gaps > 0
        is_optional = canvas.gaps == OPTIONAL
        all_filled = ~is_blank.any(1)
        may_grow = all_filled & (canvas.room(self.max_length) > 0)
        allowed = is_blank | (is_optional & may_grow[:, None])

        scores = scores.masked_fill(~allowed, -math.inf)
        stop_scores = stop_scores.masked_fill(~all_filled, -math.inf)
        return torch.cat([scores, stop_scores[:, None]], dim=1)


def _alternate(first: Tensor, second: Tensor) -> Tensor:
    """Two of [batch, n] -> [batch, 2n], taking a column from each in turn."""
    return torch.stack([first, second], dim=2).flatten(1)


def _masked_log_softmax(logits: Tensor, excluded: Tensor) -> Tensor:
    return logits.masked_fill(excluded, -math.inf).log_softmax(1)
