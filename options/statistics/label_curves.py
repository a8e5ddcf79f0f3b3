"""A classifier's calibration curve, and its ROC and precision-recall curves, from the rows of predictions.jsonl."""

from collections.abc import Sequence

import numpy as np

from utils.publish.sections import Curves
from utils.types import JsonObject

BINS = 10
MAX_POINTS = 200  # of a curve


def single_label(names: Sequence[str], rows: Sequence[JsonObject]) -> list[Curves]:
    confidence = np.array([row["probabilities"][row["prediction"]] for row in rows], dtype=float)
    is_right = np.array([row["label"] == row["prediction"] for row in rows])
    curves = [_calibration(confidence, is_right, "probability of the predicted label")]
    if len(names) == 2:
        probabilities = np.array([row["probabilities"][names[1]] for row in rows], dtype=float)
        is_positive = np.array([row["label"] == names[1] for row in rows])
        if is_positive.any() and not is_positive.all():
            curves += _ranking_curves(probabilities, is_positive, names[1])
    return curves


def multi_label(names: Sequence[str], rows: Sequence[JsonObject]) -> list[Curves]:
    """Each label of each row counts as one prediction."""
    probabilities = np.array([row["probabilities"][name] for row in rows for name in names], dtype=float)
    is_present = np.array([name in row["label"] for row in rows for name in names])
    return [_calibration(probabilities, is_present, "probability of a label")]


def _calibration(probabilities: np.ndarray, is_true: np.ndarray, x_label: str) -> Curves:
    bins = np.clip(np.ceil(np.nan_to_num(probabilities) * BINS) - 1, 0, BINS - 1)  # each includes its upper edge
    points = []
    error = 0.0
    for number in np.unique(bins):
        in_bin = bins == number
        predicted = probabilities[in_bin].mean()
        observed = is_true[in_bin].mean()
        points.append((predicted, observed))
        error += in_bin.mean() * abs(predicted - observed)
    note = f"Expected calibration error {error:.4f}, over {BINS} bins."
    return Curves("Calibration", x_label, {"share that is right": points, "ideal": [(0, 0), (1, 1)]}, note)


def _ranking_curves(probabilities: np.ndarray, is_positive: np.ndarray, positive: str) -> list[Curves]:
    # The counts at or above each probability, from the highest down.
    _, level = np.unique(-probabilities, return_inverse=True)
    predicted = np.bincount(level).cumsum()
    true_positives = np.bincount(level, is_positive).cumsum()
    false_positives = predicted - true_positives

    recall = np.append(0, true_positives / true_positives[-1])
    false_positive_rate = np.append(0, false_positives / false_positives[-1])
    precision = true_positives / predicted
    area = np.trapezoid(recall, false_positive_rate)
    average_precision = np.diff(recall) @ precision

    roc = Curves("ROC", "false positive rate", {}, f"For {positive}. Area {area:.4f}.")
    roc.series["true positive rate"] = _downsampled(false_positive_rate, recall)
    roc.series["chance"] = [(0, 0), (1, 1)]

    note = f"For {positive}. Average precision {average_precision:.4f}."
    precision_recall = Curves("Precision and recall", "recall", {}, note)
    precision_recall.series["precision"] = _downsampled(recall[1:], precision)
    precision_recall.series["chance"] = [(0, precision[-1]), (1, precision[-1])]
    return [roc, precision_recall]


def _downsampled(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
    kept = np.unique(np.linspace(0, len(x) - 1, MAX_POINTS).astype(int))
    return list(zip(x[kept], y[kept], strict=True))
