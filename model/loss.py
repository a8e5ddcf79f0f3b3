"""A function returns the mean over rows. A class with `count` returns sums, to be divided by those counts.

`output` is the logits, or a dict that has them under "logits". `target` is the labels alone.
"""

from collections.abc import Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from utils.errors import ConfigError, format_names
from utils.tensors import labels_of, logits_of, to_device
from utils.types import Nested
from utils.validation import Fraction


def cross_entropy(
    output: Nested, target: Nested, label_smoothing: Fraction | None = 0.0, class_weights: list[float] | None = None
) -> Tensor:
    """Logits [batch, classes] and class indices [batch]. `class_weights` come with trainer.weigh_classes."""
    labels = _class_labels(target, "cross_entropy")
    logits = logits_of(output)
    shape_without_classes = logits.shape[:1] + logits.shape[2:]
    if labels.shape != shape_without_classes:
        raise ConfigError(
            f"loss: cross_entropy cannot pair outputs {list(logits.shape)} with targets {list(labels.shape)}."
        )
    if not class_weights:
        return F.cross_entropy(logits.float(), labels, label_smoothing=label_smoothing or 0.0)
    losses = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=label_smoothing or 0.0)
    return (to_device(torch.tensor(class_weights), logits.device)[labels] * losses).mean()


def nll_loss(output: Nested, target: Nested) -> Tensor:
    """Log-probabilities [batch, classes] and class indices [batch]."""
    labels = _labels_alone(target, "nll_loss")
    log_probs = logits_of(output)
    # On a GPU only in evaluation, as reading the answer makes the host wait.
    is_cheap = (log_probs.is_cpu or not log_probs.requires_grad) and not torch.compiler.is_compiling()
    if is_cheap and log_probs.ndim > 1 and log_probs.float().logsumexp(1).abs().max() > 0.05:
        raise ConfigError(
            "loss: nll_loss needs log-probabilities, and the model's outputs are not. "
            "Use cross_entropy for logits, or end the model with log_softmax."
        )
    return F.nll_loss(log_probs, labels)


def binary_cross_entropy(
    output: Nested,
    target: Nested,
    pos_weight: list[NonNegativeFloat] | None = None,
    class_weights: list[float] | None = None,
) -> Tensor:
    """Logits and 0/1 targets, both [batch, labels]. `pos_weight` weighs each label's positive rows."""
    labels = _labels_alone(target, "binary_cross_entropy")
    logits = logits_of(output)
    weight = None
    if pos_weight := pos_weight or class_weights:
        label_count = logits.shape[-1]
        if len(pos_weight) != label_count:
            raise ConfigError(f"loss.args.pos_weight has {len(pos_weight)} values for {label_count} labels.")
        weight = to_device(torch.tensor(pos_weight), logits.device)
    labels = _shaped_like(logits, labels, "binary_cross_entropy")
    return F.binary_cross_entropy_with_logits(logits.float(), labels, pos_weight=weight)


def mse_loss(output: Nested, target: Nested, target_scale: list[float] | None = None) -> Tensor:
    """Outputs [batch, 1] and targets [batch], say. With the loader's `target_scale`, it is a share of the variance."""
    labels = _labels_alone(target, "mse_loss")
    predictions = logits_of(output)
    labels = _shaped_like(predictions, labels, "mse_loss")
    _, deviation = target_scale or (0.0, 1.0)
    return F.mse_loss(predictions.float() / deviation, labels / deviation)


class WeightedCrossEntropy:
    """Cross-entropy averaged over the rows' class weights, as in torch. "balanced" is scikit-learn's formula.

    `label_names` and `label_counts` come from the loader.
    """

    def __init__(
        self,
        weights: Literal["balanced"] | list[NonNegativeFloat] | dict[str, NonNegativeFloat] = "balanced",
        label_smoothing: Fraction | None = 0.0,
        label_names: list[str] | None = None,
        label_counts: list[int] | None = None,
    ) -> None:
        names = label_names or []
        if isinstance(weights, str):
            weights = _balanced_weights(label_counts)
        elif isinstance(weights, dict):
            weights = _weights_in_order(weights, names)
        if names and len(weights) != len(names):
            raise ConfigError(f"loss.args.weights has {len(weights)} values for the labels {format_names(names)}.")
        self.weights = torch.tensor(weights, dtype=torch.float32)
        self.label_smoothing = label_smoothing or 0.0

    def count(self, target: Nested) -> dict[str, Tensor]:
        """What the sum is divided by: the total weight of the rows."""
        labels = _class_labels(target, "WeightedCrossEntropy")
        row_weights = self.weights[labels.cpu()]
        return {"classes": row_weights.sum()}

    def __call__(self, output: Nested, target: Nested) -> dict[str, Tensor]:
        labels = _labels_alone(target, "WeightedCrossEntropy")
        logits = logits_of(output)
        weights = to_device(self.weights, logits.device)
        total = F.cross_entropy(logits.float(), labels, weights, reduction="sum", label_smoothing=self.label_smoothing)
        return {"classes": total}


def _balanced_weights(counts: list[int] | None) -> list[float]:
    """Weights under which every class adds up to the same total."""
    if not counts:
        raise ConfigError('loss.args.weights: "balanced" needs a loader that describes its label_counts.')
    rows = sum(counts)
    classes = len(counts)
    return [rows / (classes * max(count, 1)) for count in counts]


def _weights_in_order(weights: dict[str, float], names: list[str]) -> list[float]:
    """A label that is not named gets 1."""
    unknown = [name for name in weights if name not in names]
    if unknown:
        raise ConfigError(f"loss.args.weights: {format_names(unknown)} is not among the labels: {format_names(names)}.")
    return [weights.get(name, 1.0) for name in names]


def _labels_alone(target: Nested, loss: str) -> Tensor:
    """A dict is refused, since a column beside the labels, such as a weight, would be ignored in silence."""
    if isinstance(target, Mapping):
        raise ConfigError(
            f"loss: {loss} reads one tensor of labels, but the loader's target is a dict of {format_names(target)}. "
            "Use the loss that goes with this loader, or write a loss that reads the dict: see docs/editing.md."
        )
    return labels_of(target)


def _class_labels(target: Nested, loss: str) -> Tensor:
    """Floats are refused, since torch would take them for class probabilities."""
    labels = _labels_alone(target, loss)
    if labels.is_floating_point():
        raise ConfigError(
            f"loss: {loss} needs one class per row. Use binary_cross_entropy for multi-label data, "
            "or mse_loss for regression."
        )
    return labels


def _shaped_like(output: Tensor, labels: Tensor, loss: str) -> Tensor:
    """`labels` as floats in the shape of `output`, so that torch does not broadcast one against the other."""
    if labels.numel() != output.numel():
        raise ConfigError(
            f"loss: {loss} needs a target for each output, but got shapes {list(labels.shape)} and "
            f"{list(output.shape)}. For one class per row, use cross_entropy."
        )
    return labels.float().view_as(output)
