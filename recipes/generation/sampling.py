"""Sampling in which each row has a seed of its own, so that the rest of the batch cannot change its text."""

import numpy as np
import torch
from torch import Tensor

from utils.tensors import to_device


class SeededSampler:
    """A logits processor for greedy `generate`. It leaves each row one token, drawn from the model's distribution."""

    def __init__(self, seeds: list[int]) -> None:
        self.generators = [np.random.default_rng(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        draws = torch.tensor([[generator.random()] for generator in self.generators])
        cumulative = scores.float().softmax(1).cumsum(1)
        thresholds = to_device(draws, scores.device) * cumulative[:, -1:]  # which rounding leaves a little off 1
        tokens = torch.searchsorted(cumulative, thresholds)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)
