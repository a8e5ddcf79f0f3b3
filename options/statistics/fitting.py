"""Fitting a temperature and thresholds on validation data. The temperature goes into a classifier's last layer."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from base.evaluation import Evaluator
from model.model import TextClassifier
from options.statistics.calibration import Calibration, load_calibration
from utils.errors import RunError, UserError
from utils.log import log
from utils.run.resume import CheckpointSource
from utils.tensors import labels_of, logits_of
from utils.types import Nested

TEMPERATURE_RANGE = 0.05, 20.0  # the lowest and the highest


@runtime_checkable
class RescalesLogits(Protocol):
    def rescale_logits(self, scale: float, shifts: None) -> None:
        """From now on multiply the logits by `scale`."""


def calibrate(model: nn.Module, calibration: Calibration) -> None:
    """From now on the logits are divided by the temperature."""
    if isinstance(model, RescalesLogits):
        model.rescale_logits(1 / calibration.temperature, None)
    elif isinstance(model, TextClassifier):
        _rescale_head(model, 1 / calibration.temperature)
    else:
        raise UserError(f"--fit is for classifiers, and {type(model).__name__} has no rescale_logits method.")


@torch.no_grad()
def _rescale_head(model: TextClassifier, scale: float) -> None:
    """Rescale the head's own weights, so that the export needs no code of its own."""
    if model.transformer.config.problem_type == "regression":
        raise UserError("--fit is for classifiers, and this model predicts a number.")
    for parameter in model.output_layer().parameters():
        parameter.mul_(scale)


def calibration_path(source: CheckpointSource) -> Path | None:
    """Return where test.py --fit keeps what it fits: in the run folder, or beside a checkpoint that has none."""
    if not source.path or not source.checkpoint:
        return None
    folder = source.run_dir.path if source.run_dir else source.path.parent
    run = hashlib.sha256(ascii(source.checkpoint.get("run", {}).get("id")).encode()).hexdigest()[:8]
    return folder / f"calibration-step{source.checkpoint['step']}-{run}.json"


def apply_calibration(model: nn.Module, source: CheckpointSource) -> Calibration | None:
    """Give the model what was fitted for this checkpoint, if anything was."""
    path = calibration_path(source)
    if not path or not path.exists():
        return None
    calibration = load_calibration(path)
    calibrate(model, calibration)
    return calibration


def fit_and_calibrate(validation: Evaluator, wanted: Collection[str]) -> Calibration:
    """Fit on the validation data, and calibrate the model. `wanted` has "temperature", "thresholds" or both."""
    model = validation.model

    def outputs(max_batches: int | None = None) -> tuple[Tensor, Tensor]:
        kept = []

        def keep(output: Nested, target: Nested) -> float:
            kept.append((logits_of(output).double(), labels_of(target)))
            return 0.0

        replace(validation, loss_fn=None, metrics=[keep], predict=False, max_batches=max_batches).run()
        return kept[0]

    calibrate(model, Calibration())  # which changes nothing, but refuses any other kind of model at once
    first_logits, _ = outputs(max_batches=1)
    calibration = fit(*outputs(), wanted)
    calibrate(model, calibration)

    # A subclass may do more to the logits after its last layer.
    expected = first_logits / calibration.temperature
    tolerance = 0.02 * (1 + expected.abs().max().item())  # enough for bf16
    if not torch.allclose(outputs(max_batches=1)[0], expected, rtol=0, atol=tolerance):
        raise UserError(f"--fit: {type(model).__name__}.rescale_logits does not rescale its output. Override it.")
    return calibration


def fit(logits: Tensor, labels: Tensor, wanted: Collection[str]) -> Calibration:
    """Fit to logits [rows, outputs], with a class for each row or a 0 or 1 for each output."""
    if not logits.isfinite().all():
        raise RunError("--fit: the model's outputs on the validation data are not finite.")
    is_multi_label = labels.shape == logits.shape
    if "thresholds" in wanted and not is_multi_label and logits.shape[1] != 2:
        raise UserError(f"--fit thresholds is for two classes or multi-label data, not {logits.shape[1]} classes.")

    temperature = 1.0
    if "temperature" in wanted:
        temperature = _fit_temperature(logits, labels, is_multi_label)
    if "thresholds" not in wanted:
        return Calibration(temperature)

    scores = (logits / temperature).numpy()
    if is_multi_label:
        columns = zip(scores.T, (labels > 0).numpy().T, strict=True)
        thresholds = [_best_threshold(column, is_positive, both_classes=False) for column, is_positive in columns]
    else:
        thresholds = [0.0, _best_threshold(scores[:, 1] - scores[:, 0], (labels == 1).numpy(), both_classes=True)]
    return Calibration(temperature, thresholds)


def _fit_temperature(logits: Tensor, labels: Tensor, is_multi_label: bool) -> float:
    """Return the temperature with the least log loss. That is convex in 1 / temperature, so bisection finds it."""
    if is_multi_label:
        truth = labels.double()
    else:
        truth = F.one_hot(labels, logits.shape[1]).double()

    if ((logits > 0) == (truth > 0)).all() if is_multi_label else (logits.argmax(1) == labels).all():
        log.info("The temperature stays at 1: with no mistake in the validation data, any lower one would seem better.")
        return 1.0

    def slope(temperature: float) -> float:
        scaled = logits / temperature
        probabilities = scaled.sigmoid() if is_multi_label else scaled.softmax(1)
        return ((probabilities - truth) * logits).sum().item()

    low, high = TEMPERATURE_RANGE
    for _ in range(30):
        middle = math.sqrt(low * high)
        if slope(middle) > 0:  # too confident
            low = middle
        else:
            high = middle
    temperature = float(f"{low:.5g}")
    if temperature in TEMPERATURE_RANGE:
        reason = "The validation data may be too small, or the model may have learnt little"
        log.info("The temperature stopped at its limit, %g. %s.", temperature, reason)
    return temperature


def _best_threshold(scores: np.ndarray, is_positive: np.ndarray, both_classes: bool) -> float:
    """Return the score above which to predict positive, for the best F1, or with `both_classes` macro-F1."""
    if is_positive.all() or not is_positive.any():
        return 0.0
    # Try 0, each point halfway between two scores, and one beyond each end.
    levels = np.unique(scores)
    thresholds = np.concatenate([[0.0, levels[0] - 1, levels[-1] + 1], (levels[:-1] + levels[1:]) / 2])
    # Of equally good ones, the nearest to 0 wins.
    thresholds = thresholds[np.argsort(np.abs(thresholds), kind="stable")]

    positives = np.sort(scores[is_positive])
    negatives = np.sort(scores[~is_positive])
    false_negatives = np.searchsorted(positives, thresholds, side="right")
    true_negatives = np.searchsorted(negatives, thresholds, side="right")
    true_positives = len(positives) - false_negatives
    errors = false_negatives + len(negatives) - true_negatives

    f1 = 2 * true_positives / (2 * true_positives + errors)
    if both_classes:
        f1 += 2 * true_negatives / (2 * true_negatives + errors)
    return float(thresholds[f1.argmax()])
