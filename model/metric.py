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
import torch.nn.functional as F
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
    if _is_multi_label(logits, labels):
        correct_labels = (logits > 0) == (labels > 0)
        correct = correct_labels.all(1)
    else:
        correct = logits.argmax(1) == labels
    return mean_score(correct.reshape(len(correct), -1).double().mean(1).cpu().numpy())


def top_k_acc(output: Nested, target: Nested, k: PositiveInt = 3) -> float:
    """The share of rows whose label is among the `k` classes that score highest."""
    logits = logits_of(output)
    labels = labels_of(target)
    _require_single_label(logits, labels, "top_k_acc")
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


def matthews(output: Nested, target: Nested) -> float:
    """Matthews' correlation, for any number of classes. 0 if all the labels or all the predictions are the same."""
    logits = logits_of(output)
    labels = labels_of(target)
    _require_single_label(logits, labels, "matthews")

    def of_counts(correct: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        rows = actual.sum()
        covariance = correct.sum() * rows - predicted @ actual
        predicted_variance = rows**2 - predicted @ predicted
        actual_variance = rows**2 - actual @ actual
        scale = (predicted_variance * actual_variance).sqrt()
        return torch.where(scale == 0, 0, covariance / scale)

    return _from_class_counts(logits, labels, of_counts)


def roc_auc(output: Nested, target: Nested) -> float:
    """One against the rest, averaged over the classes that have both positive and negative rows."""
    scores = logits_of(output).detach().cpu().double()
    labels = labels_of(target).cpu()
    if not _is_multi_label(scores, labels):
        labels = F.one_hot(labels, scores.shape[1])
        scores = scores.softmax(1)
    if scores.isnan().any():
        return float("nan")
    # Rows with equal scores share a level. The levels of a class are numbered from its lowest score.
    levels_by_class = [np.unique(column, return_inverse=True)[1] for column in scores.T.numpy()]
    positives_by_class = [np.flatnonzero(column) for column in (labels.T > 0).numpy()]

    def with_weights(weights: np.ndarray) -> float:
        areas = []
        for levels, positives in zip(levels_by_class, positives_by_class, strict=True):
            negatives_at = np.bincount(levels, weights)
            np.subtract.at(negatives_at, levels[positives], weights[positives])
            negatives_up_to = negatives_at.cumsum()
            pairs = weights[positives].sum() * negatives_up_to[-1]
            if pairs:
                # The Mann-Whitney statistic: how many (positive, negative) pairs are in the right order. A tie is half.
                below = negatives_up_to[levels[positives]] - negatives_at[levels[positives]] / 2
                areas.append(weights[positives] @ below / pairs)
        if not areas:
            return float("nan")
        return sum(areas) / len(areas)

    return WeightedScore(with_weights, len(scores))


def pearson(output: Nested, target: Nested) -> float:
    predictions, labels = _regression_values(output, target)
    return WeightedScore(lambda weights: _correlation(predictions, labels, weights), len(labels))


def spearman(output: Nested, target: Nested) -> float:
    predictions, labels = _regression_values(output, target)
    if np.isnan(predictions + labels).any():
        return float("nan")
    prediction_levels = np.unique(predictions, return_inverse=True)[1]
    label_levels = np.unique(labels, return_inverse=True)[1]

    def with_weights(weights: np.ndarray) -> float:
        return _correlation(_ranks(prediction_levels, weights), _ranks(label_levels, weights), weights)

    return WeightedScore(with_weights, len(labels))


def rmse(output: Nested, target: Nested) -> float:
    predictions, labels = _regression_values(output, target)
    squared_errors = mean_score((labels - predictions) ** 2)
    return WeightedScore(lambda weights: math.sqrt(squared_errors.with_weights(weights)), len(labels))


def _is_multi_label(logits: Tensor, labels: Tensor) -> bool:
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


def _require_single_label(logits: Tensor, labels: Tensor, metric: str) -> None:
    if _is_multi_label(logits, labels):
        raise ConfigError(f"metrics: {metric} needs one class per row.")


def _from_class_counts(logits: Tensor, labels: Tensor, score: Callable[[Tensor, Tensor, Tensor], Tensor]) -> float:
    """`score` gets, for each class, how many rows are (correctly predicted, predicted, actually) of that class."""
    # Each of these is a pair of tensors, (rows, classes).
    if _is_multi_label(logits, labels):
        is_predicted = (logits > 0).reshape(len(logits), -1).cpu()
        is_actual = (labels > 0).reshape(len(labels), -1).cpu()
        class_count = is_actual.shape[1]
        correct = (is_predicted & is_actual).nonzero(as_tuple=True)
        predicted = is_predicted.nonzero(as_tuple=True)
        actual = is_actual.nonzero(as_tuple=True)
    else:
        class_count = logits.shape[1]
        predicted = torch.arange(len(labels)), logits.argmax(1).cpu()
        actual = torch.arange(len(labels)), labels.cpu()
        correct_rows = (predicted[1] == actual[1]).nonzero()[:, 0]
        correct = correct_rows, actual[1][correct_rows]

    def with_weights(weights: np.ndarray) -> Tensor:
        counts = []
        for rows, classes in (correct, predicted, actual):
            count = np.bincount(classes.numpy(), weights[rows.numpy()], minlength=class_count)
            counts.append(torch.from_numpy(count).double())
        return score(counts[0], counts[1], counts[2])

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

    return _from_class_counts(logits, labels, of_counts)


def _correlation(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """NaN if either is the same in every row."""

    def centred(values: np.ndarray) -> np.ndarray:
        values = values - values[weights.argmax()]  # first, so that equal values give exactly 0
        return values - weights @ values / weights.sum()

    with np.errstate(invalid="ignore", divide="ignore"):
        x, y = centred(x), centred(y)
        weighted_x = weights * x
        return np.clip(weighted_x @ y / np.sqrt((weighted_x @ x) * ((weights * y) @ y)), -1, 1)


def _ranks(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`levels` number the distinct values from the lowest. Ties share the mean of their ranks."""
    sizes = np.bincount(levels, weights)
    return (sizes.cumsum() - (sizes - 1) / 2)[levels]


def _regression_values(output: Nested, target: Nested) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and the labels, each as float64 [rows]."""
    predictions = logits_of(output)
    labels = labels_of(target)
    if predictions.numel() != labels.numel():
        raise ConfigError("metrics: pearson, spearman and rmse are for regression, with one output per row.")
    return predictions.double().flatten().numpy(force=True), labels.double().flatten().numpy(force=True)
