"""Filling a batch of canvases. Each step writes one word into every canvas that is not finished."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.infilling.canvas import CanvasBatch, CanvasDraft, compact_rows
from utils.errors import DataError

if TYPE_CHECKING:
    from model.infilling.base import InfillingModel

RIVALS_AT_ONCE = 8192  # bounds the memory of greedy search when many words are about equally likely


@torch.no_grad()
def fill_canvases(model: "InfillingModel", data: dict[str, Tensor]) -> list[dict[str, Any]]:
    _check_blanks(model, data)
    drafts = _start(model, data)
    decode = functools.partial(model.tokenizer.decode, clean_up_tokenization_spaces=False)
    anchor = model.tokenizer.encode("a", add_special_tokens=False)
    skip = len(decode(anchor))

    def show(draft: CanvasDraft) -> list[str]:
        # Decoded after a word, a piece such as ##ing loses its marker.
        return draft.fillings(
            lambda ids: decode(anchor + ids)[skip:].strip(),
            lambda owed: f"<blank_{owed}>" if model.reads_lengths else "___",
        )

    results: list[dict[str, Any]] = [{"start": show(draft)} for draft in drafts]
    for result in results if model.show_steps else []:
        result["steps"] = [result["start"]]
    while rows := [row for row, draft in enumerate(drafts) if any(draft.gaps)]:
        actions = _choose_actions(model, [drafts[row] for row in rows], data["tokens"].device)
        for row, (gap, word, left, right) in zip(rows, actions, strict=True):
            draft = drafts[row]
            if gap >= len(draft.gaps):
                draft.gaps = [0] * len(draft.gaps)
                continue
            draft.write(gap, word, left, right)
            if model.show_steps:
                results[row]["steps"].append(show(draft))
    return [result | {"end": show(draft)} for result, draft in zip(results, drafts, strict=True)]


def _check_blanks(model: "InfillingModel", data: dict[str, Tensor]) -> None:
    name = type(model).__name__
    if model.reads_lengths and data["lacks_length"].any():
        raise DataError(f"{name} needs the length of every blank: write <blank_3> for three tokens, in place of ___.")
    if not model.reads_lengths and data["demands_length"].any():
        raise DataError(f"{name} chooses how long a filling is: write ___. For <blank_3> and the like, train an LBLM.")


def _start(model: "InfillingModel", data: dict[str, Tensor]) -> list[CanvasDraft]:
    tokens, hidden = data["tokens"], data["hidden"]
    known = ~hidden & (torch.arange(tokens.shape[1], device=tokens.device) < data["lengths"][:, None])
    canvas = CanvasBatch.from_sentences(tokens, known, hidden)
    between_words = F.pad(compact_rows(data["word_ends"], known)[0], (1, 0), value=True)
    columns = canvas.words, model.starting_gaps(canvas, between_words), canvas.counts, data["seed"]
    return [
        CanvasDraft(words[:count], gaps[: count + 1], [True] * count, np.random.default_rng(seed))
        for words, gaps, count, seed in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _choose_actions(model: "InfillingModel", drafts: list[CanvasDraft], device: torch.device) -> list[list[int]]:
    """(gap, word, left, right) for each draft. A gap beyond its last means stop."""
    greedy = model.decoding == "greedy"
    canvas = CanvasBatch.from_drafts(drafts, device)
    states = model.gap_states(canvas)
    scores = model.next_gap_scores(states, canvas)
    choice = scores.argmax(1) if greedy else _sample(scores, drafts)

    rows, gap = torch.arange(len(drafts), device=device), choice.minimum(canvas.counts)
    states, owed = states[rows, gap], canvas.gaps[rows, gap]
    logits = model.word_logits(states, gap == canvas.counts)[:, : model.vocab_size]
    if not model.write_unknown and model.tokenizer.unk_token_id is not None:
        logits[:, model.tokenizer.unk_token_id] = -math.inf

    # A new blank is a promise of a word, so none is made that the length limit could not keep.
    left, right = (side.expand(len(drafts), -1) for side in model.split_sides(owed))
    too_long = left + right + 1 - owed[:, None] > canvas.room(model.max_length)[:, None]
    word = _best_word(model, states, owed, logits, too_long) if greedy else _sample(logits, drafts)
    scores = model.split_log_probs(states, word, owed).masked_fill(too_long, -math.inf)
    split = scores.argmax(1) if greedy else _sample(scores, drafts)
    return torch.stack([choice, word, left[rows, split], right[rows, split]], dim=1).tolist()


def _best_word(model: "InfillingModel", states: Tensor, owed: Tensor, logits: Tensor, too_long: Tensor) -> Tensor:
    """The word of the likeliest (word, split) pair, found exactly without trying the whole vocabulary."""

    def with_best_split(row: Tensor, word: Tensor) -> Tensor:
        splits = model.split_log_probs(states[row], word, owed[row]).masked_fill(too_long[row], -math.inf)
        return logits[row, word] + splits.amax(1)

    # A split only lowers a word's score, so a word that is already below the favourite's pair cannot win.
    to_beat = with_best_split(torch.arange(len(logits), device=logits.device), logits.argmax(1))
    joint = torch.full_like(logits, -math.inf)
    for rivals in (logits >= to_beat[:, None]).nonzero().split(RIVALS_AT_ONCE):
        joint[rivals[:, 0], rivals[:, 1]] = with_best_split(*rivals.T)
    return joint.argmax(1)


def _sample(scores: Tensor, drafts: list[CanvasDraft]) -> Tensor:
    """A column of each row, drawn from the softmax of `scores` with that draft's generator."""
    cumulative = scores.softmax(1).cpu().double().cumsum(1)
    draws = torch.tensor([[draft.rng.random()] for draft in drafts], dtype=torch.float64)
    return (cumulative <= draws * cumulative[:, -1:]).sum(1).to(scores.device)
