"""Choosing the lengths that the config does not set, from the data and the model."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from recipes.generation.pairs import Pair
from recipes.generation.prompts import PromptFormat
from utils.pretrained import Tokenizer
from utils.text.long_texts import batches, cut_text

_OUTPUT_WITH_NO_DATA = 128


class Limits(NamedTuple):
    """In tokens."""

    input: int  # with the prompt
    output: int  # where decoding stops
    target: int  # where a reference is truncated, for the loss


def choose_limits(
    layout: PromptFormat, pairs: Sequence[Pair], positions: int, max_input: int | None, max_target: int | None
) -> Limits:
    """Return limits that truncate only what does not fit in the model's `positions`, and keep the two that are set."""
    references = (reference for pair in pairs for reference in pair.references)
    targets = _lengths(layout.tokenizer, references, "text_target", positions)
    targets += len(layout.target_opening + layout.target_closing + layout.lead()[1])
    output = int(1.5 * targets.max()) + 8 if pairs else _OUTPUT_WITH_NO_DATA
    if layout.encoder_decoder:
        return Limits(max_input or positions, max_target or min(output, positions), max_target or positions)

    # A decoder-only model holds the input and the output in one sequence.
    is_plain = bool(pairs) and not pairs[0].text
    if is_plain:  # it trains on a whole text, and continues the first half
        inputs = targets = targets // 2
    else:
        inputs = _lengths(layout.tokenizer, (pair.text for pair in pairs), "text", positions)
    inputs = inputs + len(layout.prompt("")[0]) + 1

    def rest(taken: int) -> int:  # where nothing is left, the model says whether it can go past its positions
        return positions - taken if taken < positions else positions // 2

    if max_target:
        max_input = max_input or min(_input_share(positions, inputs, np.array([max_target])), rest(max_target))
        return Limits(max_input, max_target, max_target)
    max_input = max_input or _input_share(positions, inputs, targets)
    return Limits(max_input, min(output, rest(max_input)), rest(len(layout.start("")) if is_plain else max_input))


def _input_share(positions: int, inputs: np.ndarray, targets: np.ndarray) -> int:
    """Return the input's part of the positions. Each side gets what its texts need, and half of any that are spare."""
    for quantile in (1, 0.99):
        for_input, for_target = (int(np.quantile(side, quantile, method="higher")) for side in (inputs, targets))
        spare = positions - for_input - for_target
        if spare >= 0:
            return for_input + spare // 2
    return max(positions - for_target, min(for_input, positions // 2))  # the shorter side stays whole, up to half


def _lengths(tokenizer: Tokenizer, texts: Iterable[str], argument: str, limit: int) -> np.ndarray:
    """Return each text's tokens, counted as far as `limit`. `argument` is the tokenizer's name for such texts."""
    lengths: list[int] = []
    for batch in batches([cut_text(tokenizer, text, limit)] for text in texts):
        encoded = tokenizer(**{argument: [text for (text,) in batch]}, add_special_tokens=False, verbose=False)
        lengths += map(len, encoded["input_ids"])
    return np.minimum(lengths or [0], limit)
