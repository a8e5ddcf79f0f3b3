"""Writing replies a token at a time, with none of the model's generation settings.

Replies that are equal so far share a row of the batch, and finished ones leave it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.generation.stepping import Decoder
from utils.tensors import to_device


@dataclass
class Sample:
    tokens: list[int] = field(default_factory=list)  # with the one that ends it, if it came to an end
    log_probs: list[float] = field(default_factory=list)  # of each, at the temperature
    entropy: float = 0.0  # summed over its tokens


def write_replies(
    decoder: Decoder, seeds: Sequence[Sequence[int]], temperature: float, limit: int, stops: Collection[int]
) -> list[Sample]:
    """Return a reply for each seed of each of the decoder's prompts. A temperature of 0 takes the likeliest tokens."""
    generators = [np.random.default_rng(seed) for own in seeds for seed in own]
    samples = [Sample() for _ in generators]
    row_of = dict(enumerate(row for row, own in enumerate(seeds) for _ in own))  # for each reply that goes on
    while True:
        rows = to_device(torch.tensor(list(row_of.values())), decoder.logits.device)
        log_probs = (decoder.logits / (temperature or 1)).log_softmax(1)
        probs = log_probs.exp()
        entropies = -(probs * log_probs).nansum(1)
        if temperature:
            tokens = _draw(probs, rows, [generators[number] for number in row_of])
        else:
            tokens = decoder.logits.argmax(1)[rows]

        branches: dict[tuple[int, int], int] = {}  # the next batch's rows, by their present row and new token
        drawn = zip(tokens.tolist(), log_probs[rows, tokens].tolist(), entropies[rows].tolist(), strict=True)
        for number, (token, log_prob, entropy) in zip(list(row_of), drawn, strict=True):
            sample = samples[number]
            sample.tokens.append(token)
            sample.log_probs.append(log_prob)
            sample.entropy += entropy
            if token in stops or len(sample.tokens) == limit:
                del row_of[number]
            else:
                row_of[number] = branches.setdefault((row_of[number], token), len(branches))
        if not branches:
            return samples
        decoder.select([row for row, _ in branches])
        decoder.extend([[token] for _, token in branches])


def _draw(probs: Tensor, rows: Tensor, generators: list[np.random.Generator]) -> Tensor:
    """Return a token for each generator, from its one of the `rows` of probs [rows, vocabulary].

    The largest of probability / exponential noise is a fair draw. Unlike a search of the running sum, it hardly ever
    changes with rounding, which differs from batch to batch. Drawing a block and then a token takes far less noise.
    """
    side = math.isqrt(probs.shape[1] - 1) + 1
    grid = F.pad(probs, (0, side * side - probs.shape[1])).view(-1, side, side)
    noise = np.stack([generator.standard_exponential((2, side)) for generator in generators])
    for_block, for_token = to_device(torch.from_numpy(noise).float(), probs.device).unbind(1)
    blocks = (grid.sum(2)[rows] / for_block).argmax(1)
    return blocks * side + (grid[rows, blocks] / for_token).argmax(1)
