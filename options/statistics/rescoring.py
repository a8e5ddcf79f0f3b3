"""Scores as functions of how often each example counts, for intervals and for scores by column.

Nothing here runs the model again. Examples are numbered in the data set's order, from 0.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np
import torch

from base.contracts import CountedLoss, Loss, Metric, StreamingMetric, WholeSetMetric
from base.weighted_score import WeightedScore
from options.statistics.batches import Example
from utils.run.state import loss_means
from utils.seeding import generator
from utils.tensors import take_rows
from utils.types import Nested

SAMPLE_SIZE = 5000  # the most examples that an interval takes one by one


@dataclass
class Rescorer:
    score: Callable[[np.ndarray], SupportsFloat]  # from a weight for each example
    sample: np.ndarray | None = None  # [examples]: 1 for those that are enough for an interval. None for all.
    calls_metric: bool = False  # so it may be slow


def sample_mask(examples: int) -> np.ndarray:
    """Return which examples are sampled. They are the same for every run, so that intervals can be paired."""
    return generator("interval sample").permutation(examples) < SAMPLE_SIZE


def of_whole_set(metric: WholeSetMetric, value: SupportsFloat, output: Nested, target: Nested, rows: int) -> Rescorer:
    if isinstance(value, WeightedScore):
        return Rescorer(value.with_weights)

    def score(weights: np.ndarray) -> SupportsFloat:
        chosen = np.repeat(np.arange(rows), weights.astype(np.int64)).tolist()
        return metric(take_rows(output, chosen), take_rows(target, chosen))

    return Rescorer(score, sample_mask(rows), calls_metric=True)


def metric_statistics(metric: StreamingMetric, examples: Sequence[Example]) -> np.ndarray:
    """Return the metric's statistics of each example, as [examples, numbers]."""
    return np.array([[float(value) for value in metric.statistics(*example)] for example in examples])


def loss_statistics(loss: Loss, examples: Sequence[Example], terms: Sequence[str]) -> np.ndarray:
    """Return [examples, 2 * terms]: the sum of each term, and then what each is a mean over."""
    rows = []
    for output, target in examples:
        sums = loss(output, target)
        if isinstance(sums, Mapping) and isinstance(loss, CountedLoss):
            counts = loss.count(target)
            rows.append([float(values.get(term, 0)) for values in (sums, counts) for term in terms])
        elif isinstance(sums, torch.Tensor):
            rows.append([float(sums), 1.0])
    return np.array(rows)


def of_streaming(metric: Metric, statistics: np.ndarray, sample: np.ndarray | None) -> Rescorer:
    assert isinstance(metric, StreamingMetric)
    return Rescorer(lambda weights: metric.score(weights @ statistics), sample)


def of_loss(name: str, terms: Sequence[str], statistics: np.ndarray, sample: np.ndarray | None) -> Rescorer:
    """`name` is "loss", or that under which one term is reported."""

    def score(weights: np.ndarray) -> float:
        sums, counts = np.split(weights @ statistics, 2)
        return loss_means(dict(zip(terms, sums, strict=True)), dict(zip(terms, counts, strict=True)))[name]

    return Rescorer(score, sample)
