"""Scores as functions of how often each example counts, for intervals and for scores by column.

Nothing here runs the model again. Examples are numbered in the data set's order, from 0.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsFloat, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from base.contracts import Loss, Metric, StreamingMetric, WholeSetMetric
from base.weighted_score import WeightedScore
from utils.run.state import loss_means
from utils.seeding import generator
from utils.tensors import columns_like, has_rows, is_columns, take_rows
from utils.types import Nested

SAMPLE_SIZE = 5000  # the most examples that an interval takes one by one

Part = tuple[Nested, Nested]  # the output and the target of one example


@dataclass
class Rescorer:
    score: Callable[[np.ndarray], SupportsFloat]  # from a weight for each example
    sample: np.ndarray | None = None  # [examples]: 1 for those that are enough for an interval. None for all.
    calls_metric: bool = False  # so it may be slow


def sample_mask(examples: int) -> np.ndarray:
    """The same for every run, so that two runs can be compared on it."""
    return generator("interval sample").permutation(examples) < SAMPLE_SIZE


def of_whole_set(metric: WholeSetMetric, value: SupportsFloat, output: Nested, target: Nested, rows: int) -> Rescorer:
    if isinstance(value, WeightedScore):
        return Rescorer(value.with_weights)

    def score(weights: np.ndarray) -> SupportsFloat:
        chosen = np.repeat(np.arange(rows), weights.astype(np.int64)).tolist()
        return metric(take_rows(output, chosen), take_rows(target, chosen))

    return Rescorer(score, sample_mask(rows), calls_metric=True)


def metric_statistics(metric: StreamingMetric, parts: Sequence[Part]) -> np.ndarray:
    """[examples, numbers]."""
    return np.array([[float(value) for value in metric.statistics(*part)] for part in parts])


def loss_statistics(loss: Loss, parts: Sequence[Part], terms: Sequence[str]) -> np.ndarray:
    """[examples, 2 * terms]: the sum of each term, and then what each is a mean over."""
    rows = []
    for output, target in parts:
        sums = loss(output, target)
        if isinstance(sums, Mapping) and hasattr(loss, "count"):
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


T = TypeVar("T")


def split_by_rows(value: T, sizes: list[int]) -> list[T]:
    """Into parts of so many rows. What has another number of rows, such as a value for the whole batch, is in each."""
    parts: Sequence[object]
    if isinstance(value, Mapping):
        columns = {key: split_by_rows(item, sizes) for key, item in value.items()}
        parts = [{key: column[number] for key, column in columns.items()} for number in range(len(sizes))]
    elif is_columns(value):
        parts = [
            columns_like(value, list(part))
            for part in zip(*(split_by_rows(item, sizes) for item in value), strict=True)
        ]
    elif not has_rows(value, sum(sizes)):
        parts = [value] * len(sizes)
    elif isinstance(value, Tensor):
        parts = value.split(sizes)
    else:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        parts = [cast(Sequence[object], value)[start:end] for start, end in bounds]
    return cast(list[T], list(parts))
