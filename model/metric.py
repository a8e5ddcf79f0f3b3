"""Each is called once, on the whole evaluation set.

`output` is logits [rows, classes], or a dict that has them under "logits". `target` is labels, or a dict that has
them under "labels": class indices [rows], 0/1 [rows, classes] for multi-label data, or numbers [rows] for regression.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from utils.config.arguments import Positive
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
    return correct.double().mean().item()


def top_k_acc(output: Nested, target: Nested, k: Positive = 3) -> float:
    """The share of rows whose label is among the `k` classes that score highest."""
    logits = logits_of(output)
    labels = labels_of(target)
    _require_single_label(logits, labels, "top_k_acc")
    top_classes = logits.argsort(dim=1, stable=True)[:, -k:]  # breaks ties as scikit-learn does
    correct = (top_classes == labels[:, None]).any(1)
    return correct.double().mean().item()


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
    correct, predicted, actual = _class_counts(logits, labels)
    rows = len(labels)
    covariance = correct.sum() * rows - predicted @ actual
    predicted_variance = rows**2 - predicted @ predicted
    actual_variance = rows**2 - actual @ actual
    scale = (predicted_variance * actual_variance).sqrt()
    if scale == 0:
        return 0.0
    return (covariance / scale).item()


def roc_auc(output: Nested, target: Nested) -> float:
    """One against the rest, averaged over the classes that have both positive and negative rows."""
    scores = logits_of(output)
    labels = labels_of(target)
    if not _is_multi_label(scores, labels):
        labels = F.one_hot(labels, scores.shape[1])
        scores = scores.double().softmax(1)
    areas = []
    for class_scores, is_positive in zip(scores.T, labels.T > 0, strict=True):
        positives = int(is_positive.sum())
        negatives = len(is_positive) - positives
        if positives and negatives:
            # The Mann-Whitney statistic: how many (positive, negative) pairs are in the right order.
            rank_sum = _ranks(class_scores)[is_positive].sum().item()
            ordered_pairs = rank_sum - positives * (positives + 1) / 2
            areas.append(ordered_pairs / (positives * negatives))
    if not areas:
        return float("nan")
    return sum(areas) / len(areas)


def pearson(output: Nested, target: Nested) -> float:
    predictions, labels = _regression_values(output, target)
    correlations = torch.stack([predictions, labels]).corrcoef()
    return correlations[0, 1].item()


def spearman(output: Nested, target: Nested) -> float:
    predictions, labels = _regression_values(output, target)
    return pearson(_ranks(predictions), _ranks(labels))


def rmse(output: Nested, target: Nested) -> float:
    predictions, labels = _regression_values(output, target)
    errors = labels - predictions
    return errors.square().mean().sqrt().item()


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


def _class_counts(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each class, the number of rows that are (correctly predicted, predicted, actually) of that class."""
    if _is_multi_label(logits, labels):
        is_predicted = logits > 0
        is_actual = labels > 0
        correct = (is_predicted & is_actual).sum(0)
        predicted = is_predicted.sum(0)
        actual = is_actual.sum(0)
    else:
        classes = logits.shape[1]
        predictions = logits.argmax(1)
        correct = labels[predictions == labels].bincount(minlength=classes)
        predicted = predictions.bincount(minlength=classes)
        actual = labels.bincount(minlength=classes)
    return correct.double(), predicted.double(), actual.double()


def _f_score(output: Nested, target: Nested, average: Average, recall_weight: float) -> float:
    """Precision, F1 and recall all divide the correct count by a blend of the predicted and the actual count."""
    logits = logits_of(output)
    labels = labels_of(target)
    correct, predicted, actual = _class_counts(logits, labels)
    blend = (1 - recall_weight) * predicted + recall_weight * actual
    if average == "micro":
        pooled = correct.sum() / blend.sum()
        return pooled.nan_to_num().item()

    scores = (correct / blend).nan_to_num()  # 0 / 0 counts as 0
    if average == "binary":
        if len(scores) != 2:
            raise ConfigError(f'metrics: average "binary" needs two classes, not {len(scores)}.')
        return scores[1].item()
    if average == "weighted":
        weighted = scores @ actual / actual.sum()
        return weighted.nan_to_num().item()
    # As in scikit-learn, a single-label class that is neither present nor predicted does not count.
    if labels.shape != logits.shape:
        scores = scores[predicted + actual > 0]
    return scores.mean().item()


def _ranks(values: Tensor) -> Tensor:
    """From 1, with ties sharing the mean of their ranks. A NaN has the rank NaN."""
    _, group_of_value, group_sizes = values.unique(return_inverse=True, return_counts=True)
    last_ranks = group_sizes.cumsum(0)
    mean_ranks = last_ranks - (group_sizes.double() - 1) / 2
    return mean_ranks[group_of_value].masked_fill(values.isnan(), torch.nan)


def _regression_values(output: Nested, target: Nested) -> tuple[Tensor, Tensor]:
    """The predictions and the labels, each as float64 [rows]."""
    predictions = logits_of(output)
    labels = labels_of(target)
    if predictions.numel() != labels.numel():
        raise ConfigError("metrics: pearson, spearman and rmse are for regression, with one output per row.")
    return predictions.double().flatten(), labels.double().flatten()
