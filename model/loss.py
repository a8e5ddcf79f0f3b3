"""A function returns the mean over rows. A class with `count` returns sums, to be divided by those counts."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from utils.config.arguments import Amount, Share
from utils.errors import ConfigError, listing
from utils.tensors import to_device


def _check_classes(target: Tensor, loss: str) -> None:
    if not isinstance(target, Tensor):
        raise ConfigError(f"loss: {loss} needs one tensor as its target. Use the loss that goes with this loader.")
    if target.is_floating_point():
        raise ConfigError(
            f"loss: {loss} needs one class per row. Use binary_cross_entropy for multi-label data, "
            "or mse_loss for regression."
        )


def _like_output(target: Tensor, output: Tensor, loss: str) -> Tensor:
    if target.numel() != output.numel():
        raise ConfigError(
            f"loss: {loss} needs a target for each output, but got shapes {list(target.shape)} and "
            f"{list(output.shape)}. For one class per row, use cross_entropy."
        )
    return target.float().view_as(output)


def cross_entropy(output: Tensor, target: Tensor, label_smoothing: Share | None = 0.0) -> Tensor:
    """Logits [batch, classes] and class indices [batch]."""
    _check_classes(target, "cross_entropy")
    if output.shape[:1] + output.shape[2:] != target.shape:
        raise ConfigError(
            f"loss: cross_entropy cannot pair outputs {list(output.shape)} with targets {list(target.shape)}."
        )
    return F.cross_entropy(output.float(), target, label_smoothing=label_smoothing or 0.0)


def nll_loss(output: Tensor, target: Tensor) -> Tensor:
    """Log-probabilities [batch, classes] and class indices [batch]."""
    return F.nll_loss(output, target)


def binary_cross_entropy(output: Tensor, target: Tensor, pos_weight: list[Amount] | None = None) -> Tensor:
    """Logits and 0/1 targets, both [batch, labels]. `pos_weight` weighs each label's positive rows."""
    if pos_weight and len(pos_weight) != output.shape[-1]:
        raise ConfigError(f"loss.args.pos_weight has {len(pos_weight)} values for {output.shape[-1]} labels.")
    weight = to_device(torch.tensor(pos_weight), output.device) if pos_weight else None
    target = _like_output(target, output, "binary_cross_entropy")
    return F.binary_cross_entropy_with_logits(output.float(), target, pos_weight=weight)


def mse_loss(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output.float(), _like_output(target, output, "mse_loss"))


class WeightedCrossEntropy:
    """Cross-entropy averaged over the rows' class weights, as in torch. "balanced" is scikit-learn's formula."""

    def __init__(
        self,
        weights: Literal["balanced"] | list[Amount] | dict[str, Amount] = "balanced",
        label_smoothing: Share | None = 0.0,
        label_names: list[str] | None = None,
        label_counts: list[int] | None = None,
    ) -> None:
        names = label_names or []
        if isinstance(weights, str):
            if not label_counts:
                raise ConfigError('loss.args.weights: "balanced" needs a loader that describes its label_counts.')
            weights = [sum(label_counts) / (len(label_counts) * max(count, 1)) for count in label_counts]
        elif isinstance(weights, dict):
            if unknown := [name for name in weights if name not in names]:
                raise ConfigError(f"loss.args.weights: {listing(unknown)} is not among the labels: {listing(names)}.")
            weights = [weights.get(name, 1.0) for name in names]
        if names and len(weights) != len(names):
            raise ConfigError(f"loss.args.weights has {len(weights)} values for the labels {listing(names)}.")
        self.weights, self.label_smoothing = torch.tensor(weights, dtype=torch.float32), label_smoothing or 0.0

    def count(self, target: Tensor) -> dict[str, Tensor]:
        _check_classes(target, "WeightedCrossEntropy")
        return {"classes": self.weights[target.cpu()].sum()}

    def __call__(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        weights = to_device(self.weights, output.device)
        total = F.cross_entropy(output.float(), target, weights, reduction="sum", label_smoothing=self.label_smoothing)
        return {"classes": total}
