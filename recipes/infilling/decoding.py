"""Filling a batch of canvases. Each step writes one word into every canvas that is not finished.

Greedy decoding takes the likeliest gap, and then the likeliest pair of a word and what to leave beside it. A sample
depends on the seed and the input's row number, and not on its batch.
"""

import math
from typing import Literal, Protocol, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.infilling.canvas import CanvasBatch, CanvasDraft, compact_rows
from utils.errors import DataError
from utils.pretrained import Tokenizer

CANDIDATES_AT_ONCE = 8192  # bounds the memory of greedy search when many words are about equally likely


class _Model(Protocol):
    """What decoding needs of a model. InfillingModel explains each part."""

    tokenizer: Tokenizer
    vocab_size: int
    max_length: int
    reads_lengths: bool
    decoding: Literal["greedy", "sample"]
    write_unknown: bool
    show_steps: bool

    def starting_gaps(self, canvas: CanvasBatch, between_words: Tensor) -> Tensor: ...
    def gap_states(self, canvas: CanvasBatch) -> Tensor: ...
    def next_gap_scores(self, states: Tensor, canvas: CanvasBatch) -> Tensor: ...
    def word_logits(self, states: Tensor, in_last_gap: Tensor) -> Tensor: ...
    def split_sides(self, owed: Tensor) -> tuple[Tensor, Tensor]: ...
    def split_log_probs(self, states: Tensor, words: Tensor, owed: Tensor) -> Tensor: ...


class _Filling(TypedDict, total=False):
    """The text in each gap between a sentence's given tokens."""

    start: list[str]
    steps: list[list[str]]  # at the start and after each word; only with model.args.show_steps
    end: list[str]


Fillings = list[_Filling]


@torch.no_grad()
def fill_canvases(model: _Model, data: dict[str, Tensor]) -> Fillings:
    """Fill the hidden tokens of each row, greedily or by sampling."""
    _check_blanks(model, data)
    drafts = _starting_drafts(model, data)
    device = data["tokens"].device
    renderer = _Renderer(model)

    fillings: Fillings = []
    for draft in drafts:
        filling = _Filling(start=renderer.gap_texts(draft))
        if model.show_steps:
            filling["steps"] = [filling["start"]]
        fillings.append(filling)

    while rows := _unfinished_rows(drafts):
        actions = _choose_actions(model, [drafts[row] for row in rows], device)
        for row, (gap, word, left, right) in zip(rows, actions, strict=True):
            draft = drafts[row]
            if gap >= len(draft.gaps):  # the model chose to stop, so every gap is closed
                draft.gaps = [0] * len(draft.gaps)
                continue
            draft.write(gap, word, left, right)
            if model.show_steps:
                fillings[row]["steps"].append(renderer.gap_texts(draft))

    for filling, draft in zip(fillings, drafts, strict=True):
        filling["end"] = renderer.gap_texts(draft)
    return fillings


class _Renderer:
    """Turns what has been written into a draft, and the blanks that remain, into text."""

    def __init__(self, model: _Model) -> None:
        self.tokenizer = model.tokenizer
        self.shows_lengths = model.reads_lengths
        # A piece such as ##ing loses its marker only when decoded after a word. So one goes first, and is cut off.
        self.prefix_ids = self.tokenizer.encode("a", add_special_tokens=False)
        self.prefix_length = len(self._decode(self.prefix_ids))

    def gap_texts(self, draft: CanvasDraft) -> list[str]:
        return draft.fillings(self._show_words, self._show_blank)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _show_words(self, ids: list[int]) -> str:
        text = self._decode(self.prefix_ids + ids)
        return text[self.prefix_length :].strip()

    def _show_blank(self, owed: int) -> str:
        if self.shows_lengths:
            return f"<blank_{owed}>"
        return "___"


def _check_blanks(model: _Model, data: dict[str, Tensor]) -> None:
    name = type(model).__name__
    if model.reads_lengths and data["lacks_length"].any():
        raise DataError(f"{name} needs the length of every blank: write <blank_3> for three tokens, in place of ___.")
    if not model.reads_lengths and data["demands_length"].any():
        raise DataError(f"{name} chooses how long a filling is: write ___. For <blank_3> and the like, train an LBLM.")


def _starting_drafts(model: _Model, data: dict[str, Tensor]) -> list[CanvasDraft]:
    tokens = data["tokens"]
    hidden = data["hidden"]
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    known = ~hidden & (positions < data["lengths"][:, None])
    canvas = CanvasBatch.from_sentences(tokens, known, hidden)

    # A gap is between words if it is the first, or if the token before it ends a word.
    word_ends, _ = compact_rows(data["word_ends"], known)
    between_words = F.pad(word_ends, (1, 0), value=True)

    words = canvas.words.tolist()
    gaps = model.starting_gaps(canvas, between_words).tolist()
    seeds = data["seed"].tolist()
    drafts = []
    for row, count in enumerate(canvas.counts.tolist()):
        draft = CanvasDraft(
            words=words[row][:count],
            gaps=gaps[row][: count + 1],
            given=[True] * count,
            rng=np.random.default_rng(seeds[row]),
        )
        drafts.append(draft)
    return drafts


def _unfinished_rows(drafts: list[CanvasDraft]) -> list[int]:
    """Those with a gap that is owed a word, or may still take one."""
    return [row for row, draft in enumerate(drafts) if any(draft.gaps)]


def _choose_actions(model: _Model, drafts: list[CanvasDraft], device: torch.device) -> list[list[int]]:
    """(gap, word, left, right) for each draft. A gap beyond its last means stop."""
    canvas = CanvasBatch.from_drafts(drafts, device)
    rows = torch.arange(len(drafts), device=device)

    # The gap. A row that stops goes through the rest with its last gap, and its word is not used.
    states = model.gap_states(canvas)
    gap_or_stop = _choose(model, model.next_gap_scores(states, canvas), drafts)
    gap = gap_or_stop.minimum(canvas.counts)
    states = states[rows, gap]
    owed = canvas.gaps[rows, gap]

    # A new blank is a promise of a word, so none is made that the length limit could not keep.
    left, right = model.split_sides(owed)
    left = left.expand(len(drafts), -1)
    right = right.expand(len(drafts), -1)
    growth = left + right + 1 - owed[:, None]
    too_long = growth > canvas.room(model.max_length)[:, None]

    # The word, and then the split.
    word_scores = _writable_logits(model, states, in_last_gap=gap == canvas.counts)
    if model.decoding == "greedy":  # the likeliest word may not be the word of the likeliest (word, split) pair
        word_scores = _joint_scores(model, states, owed, word_scores, too_long)
    word = _choose(model, word_scores, drafts)
    split_scores = model.split_log_probs(states, word, owed).masked_fill(too_long, -math.inf)
    split = _choose(model, split_scores, drafts)

    actions = [gap_or_stop, word, left[rows, split], right[rows, split]]
    return torch.stack(actions, dim=1).tolist()


def _writable_logits(model: _Model, states: Tensor, in_last_gap: Tensor) -> Tensor:
    """[rows, vocabulary]. A stop token's column is left out, since stopping is chosen with the gap."""
    logits = model.word_logits(states, in_last_gap)[:, : model.vocab_size]
    if not model.write_unknown and model.tokenizer.unk_token_id is not None:
        logits[:, model.tokenizer.unk_token_id] = -math.inf
    return logits


def _joint_scores(model: _Model, states: Tensor, owed: Tensor, logits: Tensor, too_long: Tensor) -> Tensor:
    """Each word's score with its best split. Words that cannot win get -inf, so few of the vocabulary are tried."""

    def score_with_best_split(rows: Tensor, words: Tensor) -> Tensor:
        splits = model.split_log_probs(states[rows], words, owed[rows])
        splits = splits.masked_fill(too_long[rows], -math.inf)
        return logits[rows, words] + splits.amax(1)

    # A split only lowers a word's score, so a word that is already below the top word's pair cannot win.
    all_rows = torch.arange(len(logits), device=logits.device)
    to_beat = score_with_best_split(all_rows, logits.argmax(1))
    candidates = (logits >= to_beat[:, None]).nonzero()

    joint_scores = torch.full_like(logits, -math.inf)
    for chunk in candidates.split(CANDIDATES_AT_ONCE):
        rows, words = chunk.unbind(1)
        joint_scores[rows, words] = score_with_best_split(rows, words)
    return joint_scores


def _choose(model: _Model, scores: Tensor, drafts: list[CanvasDraft]) -> Tensor:
    if model.decoding == "greedy":
        return scores.argmax(1)
    return _sample(scores, drafts)


def _sample(scores: Tensor, drafts: list[CanvasDraft]) -> Tensor:
    """A column of each row, drawn from the softmax of `scores` with that draft's generator."""
    cumulative = scores.softmax(1).cpu().double().cumsum(1)
    draws = torch.tensor([draft.rng.random() for draft in drafts], dtype=torch.float64)
    # Rounding leaves a row's total a little off 1. Scaled by it, a draw never falls past the last column.
    thresholds = draws[:, None] * cumulative[:, -1:]
    columns = (cumulative <= thresholds).sum(1)
    return columns.to(scores.device)
