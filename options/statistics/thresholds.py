"""Thresholds move a classifier's predictions, and the metrics of those. Probabilities and the loss stay as they are."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from torch import Tensor

from base.base_data_loader import BaseDataLoader
from base.batching import MicroBatch
from base.contracts import Metric, StreamingMetric, metric_name
from base.evaluation import method_of
from utils.errors import UserError
from utils.tensors import labels_of, logits_of
from utils.types import JsonObject, Nested

T = TypeVar("T")


def move_predictions(loader: BaseDataLoader, thresholds: list[float]) -> None:
    """Have the rows of `loader.readable` take their "prediction", and nothing else, from the shifted logits."""
    loader.readable = functools.partial(_readable, loader, thresholds)  # type: ignore[method-assign]


def _readable(
    loader: BaseDataLoader, thresholds: list[float], output: Nested, batch: MicroBatch
) -> list[JsonObject | None]:
    rows = type(loader).readable(loader, output, batch)
    moved = type(loader).readable(loader, _shifted(output, thresholds), batch)
    return [row and new and row | {"prediction": new["prediction"]} for row, new in zip(rows, moved, strict=True)]


def with_thresholds(metric: Metric, thresholds: list[float]) -> Metric:
    """Return a metric that scores the moved predictions, if predictions are all that it reads."""
    if method_of(metric) not in ("forward", "predict"):
        return metric
    moved: Metric
    if isinstance(metric, StreamingMetric):
        moved = _MovedStreamingMetric(metric, thresholds)
    else:
        moved = functools.partial(_score, metric, thresholds)
    vars(moved).update(__name__=metric_name(metric), method=method_of(metric))
    return moved


class _MovedStreamingMetric:
    def __init__(self, metric: StreamingMetric, thresholds: list[float]) -> None:
        self.statistics = functools.partial(_score, metric.statistics, thresholds)
        self.score = metric.score


def _score(score: Callable[[Nested, Nested], T], thresholds: list[float], output: Nested, target: Nested) -> T:
    """A metric of predictions, such as F1, is one that gives the same when it is told only what was predicted."""
    logits = logits_of(output)
    if labels_of(target).shape != logits.shape:  # one of two classes
        logits = logits - logits.mean(1, keepdim=True)
    value = score(output, target)
    if np.array_equal(_numbers(value), _numbers(score(_with_logits(output, logits.sign()), target)), equal_nan=True):
        return score(_shifted(output, thresholds), target)
    return value


def _numbers(value: object) -> np.ndarray:
    values = value if isinstance(value, Tensor) else np.array(value, dtype=object)
    return np.array([float(item) for item in values.flatten()])


def _shifted(output: Nested, thresholds: list[float]) -> Nested:
    logits = logits_of(output).float()
    if logits.shape[-1] != len(thresholds):
        raise UserError(
            f"There are {len(thresholds)} thresholds for {logits.shape[-1]} labels. Run test.py --fit again."
        )
    return _with_logits(output, logits - logits.new_tensor(thresholds))


def _with_logits(output: Nested, logits: Tensor) -> Nested:
    return {**output, "logits": logits} if isinstance(output, Mapping) else logits
