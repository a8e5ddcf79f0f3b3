"""Metrics of correlation and of ranking. They take what those of model/metric.py do."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from base.weighted_score import WeightedScore
from model.metric import from_class_counts, is_multi_label, regression_values, require_single_label
from utils.tensors import labels_of, logits_of
from utils.types import Nested


def matthews(output: Nested, target: Nested) -> float:
    """Matthews' correlation, for any number of classes. 0 if all the labels or all the predictions are the same."""
    logits = logits_of(output)
    labels = labels_of(target)
    require_single_label(logits, labels, "matthews")

    def of_counts(correct: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        rows = actual.sum()
        covariance = correct.sum() * rows - predicted @ actual
        predicted_variance = rows**2 - predicted @ predicted
        actual_variance = rows**2 - actual @ actual
        scale = (predicted_variance * actual_variance).sqrt()
        return torch.where(scale == 0, 0, covariance / scale)

    return from_class_counts(logits, labels, of_counts)


def roc_auc(output: Nested, target: Nested) -> float:
    """One against the rest, averaged over the classes that have both positive and negative rows."""
    scores = logits_of(output).detach().cpu().double()
    labels = labels_of(target).cpu()
    if not is_multi_label(scores, labels):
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
    predictions, labels = regression_values(output, target)
    return WeightedScore(lambda weights: _correlation(predictions, labels, weights), len(labels))


def spearman(output: Nested, target: Nested) -> float:
    predictions, labels = regression_values(output, target)
    if np.isnan(predictions + labels).any():
        return float("nan")
    prediction_levels = np.unique(predictions, return_inverse=True)[1]
    label_levels = np.unique(labels, return_inverse=True)[1]

    def with_weights(weights: np.ndarray) -> float:
        return _correlation(_ranks(prediction_levels, weights), _ranks(label_levels, weights), weights)

    return WeightedScore(with_weights, len(labels))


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
