"""The loss and metrics of any model that predicts tokens at chosen positions.

`output` is logits [chosen, vocabulary]. `target` is [batch, length], with IGNORE at the other positions,
or a dict with that under "labels".
The metrics keep two sums, so their memory does not grow with the data.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from utils.config.arguments import Share
from utils.tensors import IGNORE, on_host, to_device

Target = Tensor | dict[str, Any]


def _labels(target: Target) -> Tensor:
    labels = target if isinstance(target, Tensor) else target["labels"]
    return to_device(on_host(labels)[on_host(labels) != IGNORE], labels.device)


class _SummedCrossEntropy(torch.autograd.Function):
    """F.cross_entropy's value and gradient from one tensor of the logits' size, where it makes three.

    The backward pass overwrites that tensor, so it runs once. Use F.cross_entropy for anything more.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        log_chances = logits.log_softmax(1, dtype=torch.float32)
        ctx.save_for_backward(log_chances, labels[:, None])
        return -log_chances.gather(1, labels[:, None]).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("For second derivatives, use F.cross_entropy in model/token_scores.py.")
        log_chances, labels = ctx.saved_tensors
        return log_chances.exp_().mul_(scale).scatter_add_(1, labels, -scale.expand(labels.shape)), None


class TokenCrossEntropy:
    def __init__(self, label_smoothing: Share | None = 0.0) -> None:
        self.label_smoothing = label_smoothing or 0.0

    def count(self, target: Target) -> dict[str, int]:
        return {"tokens": len(_labels(target))}

    def __call__(self, output: Tensor, target: Target) -> dict[str, Tensor]:
        labels = _labels(target)
        if not self.label_smoothing:
            return {"tokens": _SummedCrossEntropy.apply(output, labels)}
        return {
            "tokens": F.cross_entropy(output.float(), labels, reduction="sum", label_smoothing=self.label_smoothing)
        }


class perplexity:  # in lower case like the other metrics, as the name is also the logged one
    def statistics(self, output: Tensor, target: Target) -> Sequence[Tensor | int]:
        return F.cross_entropy(output.float(), _labels(target), reduction="sum"), len(output)

    def score(self, totals: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return np.exp(totals[0] / totals[1])


class masked_accuracy:
    def statistics(self, output: Tensor, target: Target) -> Sequence[Tensor | int]:
        return (output.argmax(-1) == _labels(target)).sum(), len(output)

    def score(self, totals: np.ndarray) -> float:
        return totals[0] / totals[1] if totals[1] else float("nan")
