"""Each is called once, on the whole evaluation set.

`output` is logits [rows, classes], or a dict that has them under "logits". `target` is labels, or a dict that has
them under "labels": class indices [rows], 0/1 [rows, classes] for multi-label data, or numbers [rows] for regression.
A metric may return a plain number. One that returns a WeightedScore need not be called again for its interval.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from base.weighted_score import WeightedScore, mean_score
from utils.errors import ConfigError
from utils.tensors import labels_of, logits_of
from utils.types import Nested

Average = Literal["macro", "micro", "weighted", "binary"]


def accuracy(output: Nested, target: Nested) -> float:
    """For multi-label data, the share of rows with every label right."""
    logits = logits_of(output)
    labels = labels_of(target)
    if is_multi_label(logits, labels):
        correct_labels = (logits > 0) == (labels > 0)
        correct = correct_labels.all(1)
    else:
        correct = logits.argmax(1) == labels
    return mean_score(correct.reshape(len(correct), -1).double().mean(1).cpu().numpy())


def top_k_acc(output: Nested, target: Nested, k: PositiveInt = 3) -> float:
    """The share of rows whose label is among the `k` classes that score highest."""
    logits = logits_of(output)
    labels = labels_of(target)
    require_single_label(logits, labels, "top_k_acc")
    top_classes = logits.argsort(dim=1, stable=True)[:, -k:]  # breaks ties as scikit-learn does
    correct = (top_classes == labels[:, None]).any(1)
    return mean_score(correct.cpu().numpy())


def precision(output: Nested, target: Nested, average: Average = "macro") -> float:
    return _f_score(output, target, average, recall_weight=0.0)


def recall(output: Nested, target: Nested, average: Average = "macro") -> float:
    return _f_score(output, target, average, recall_weight=1.0)


def f1(output: Nested, target: Nested, average: Average = "macro") -> float:
    return _f_score(output, target, average, recall_weight=0.5)


def macro_f1(output: Nested, target: Nested) -> float:
    return f1(output, target, "macro")


def micro_f1(output: Nested, target: Nested) -> float:
    return f1(output, target, "micro")


def rmse(output: Nested, target: Nested) -> float:
    predictions, labels = regression_values(output, target)
    squared_errors = mean_score((labels - predictions) ** 2)
    return WeightedScore(lambda weights: math.sqrt(squared_errors.with_weights(weights)), len(labels))


def is_multi_label(logits: Tensor, labels: Tensor) -> bool:
    """Labels that are neither class indices nor a 0 or 1 for each output are an error."""
    same_shape = labels.shape == logits.shape
    if labels.is_floating_point():
        is_binary = (labels == 0) | (labels == 1)
        if not (same_shape and is_binary.all()):
            raise ConfigError("metrics: this one needs class labels. For regression, use pearson, spearman or rmse.")
    if not same_shape and labels.shape != logits.shape[:1]:
        raise ConfigError(
            f"metrics: this one cannot pair outputs {list(logits.shape)} with targets {list(labels.shape)}."
        )
    return same_shape


def require_single_label(logits: Tensor, labels: Tensor, metric: str) -> None:
    if is_multi_label(logits, labels):
        raise ConfigError(f"metrics: {metric} needs one class per row.")


def from_class_counts(logits: Tensor, labels: Tensor, score: Callable[[Tensor, Tensor, Tensor], Tensor]) -> float:
    """`score` gets, for each class, how many rows are (correctly predicted, predicted, actually) of that class."""
    if is_multi_label(logits, labels):
        predicted, actual = (logits > 0).flatten(1).cpu(), (labels > 0).flatten(1).cpu()
        width = actual.shape[1]
        marked = [mask.nonzero().T.numpy() for mask in (predicted & actual, predicted, actual)]
    else:
        width = logits.shape[1]
        predicted, actual = (
            torch.stack([torch.arange(len(labels)), each.cpu()]) for each in (logits.argmax(1), labels)
        )
        marked = [pairs.numpy() for pairs in (actual[:, predicted[1] == actual[1]], predicted, actual)]

    def with_weights(weights: np.ndarray) -> Tensor:
        return score(*(torch.tensor(np.bincount(classes, weights[rows], width)).double() for rows, classes in marked))

    return WeightedScore(with_weights, len(labels))


def _f_score(output: Nested, target: Nested, average: Average, recall_weight: float) -> float:
    """Precision, F1 and recall all divide the correct count by a blend of the predicted and the actual count."""
    logits = logits_of(output)
    labels = labels_of(target)
    is_single_label = labels.shape != logits.shape

    def of_counts(correct: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        blend = (1 - recall_weight) * predicted + recall_weight * actual
        if average == "micro":
            return (correct.sum() / blend.sum()).nan_to_num()

        scores = (correct / blend).nan_to_num()  # 0 / 0 counts as 0
        if average == "binary":
            if len(scores) != 2:
                raise ConfigError(f'metrics: average "binary" needs two classes, not {len(scores)}.')
            return scores[1]
        if average == "weighted":
            return (scores @ actual / actual.sum()).nan_to_num()
        # As in scikit-learn, a single-label class that is neither present nor predicted does not count.
        if is_single_label:
            scores = scores[predicted + actual > 0]
        return scores.mean()

    return from_class_counts(logits, labels, of_counts)


def regression_values(output: Nested, target: Nested) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and the labels, each as float64 [rows]."""
    predictions = logits_of(output)
    labels = labels_of(target)
    if predictions.numel() != labels.numel():
        raise ConfigError("metrics: pearson, spearman and rmse are for regression, with one output per row.")
    return predictions.double().flatten().numpy(force=True), labels.double().flatten().numpy(force=True)
