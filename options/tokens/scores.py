"""The loss and metrics of any model that predicts tokens at chosen positions.

`output` is logits [chosen, vocabulary], or a dict with them under "logits". In their place a dict may have
"log_probs" [chosen], those of the right tokens, which is enough for the plain loss and the perplexity.
`target` is [batch, length], with IGNORE at the other positions, or a dict with that under "labels".
The metrics keep two sums, so their memory does not grow with the data.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from utils.errors import ConfigError
from utils.tensors import IGNORE, labels_of, logits_of, on_host, to_device
from utils.types import Nested
from utils.validation import Fraction

Target = Tensor | Mapping[str, Nested]

_NEEDS_LOGITS = "needs all the logits. Set model.args.return_logits to true."


def _log_probs_of(output: Nested) -> Tensor | None:
    if isinstance(output, Mapping) and "logits" not in output:
        return cast(Tensor | None, output.get("log_probs"))
    return None


def _chosen_labels(target: Target) -> Tensor:
    """[chosen], to line up with the logits. They are picked on the host, so that nothing waits for the GPU."""
    labels = labels_of(target)
    host_labels = on_host(labels)
    chosen = host_labels[host_labels != IGNORE]
    return to_device(chosen, labels.device)


class _AutogradContext(Protocol):
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _SummedCrossEntropy(torch.autograd.Function):
    """F.cross_entropy's value and gradient from one tensor of the logits' size, where it makes three.

    The backward pass overwrites that tensor, so it runs once. Use F.cross_entropy for anything more.
    """

    @staticmethod
    def forward(ctx: _AutogradContext, logits: Tensor, labels: Tensor) -> Tensor:
        log_probs = logits.log_softmax(1, dtype=torch.float32)
        label_column = labels[:, None]
        ctx.save_for_backward(log_probs, label_column)
        return -log_probs.gather(1, label_column).sum()

    @staticmethod
    def backward(ctx: _AutogradContext, grad_loss: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled() or vars(ctx).get("has_run"):
            raise RuntimeError("For second derivatives or a second backward pass, set trainer.fast_paths to false.")
        vars(ctx)["has_run"] = True
        log_probs, label_column = ctx.saved_tensors
        # The gradient is grad_loss * (softmax - one_hot(labels)), computed in place.
        grad_logits = log_probs.exp_().mul_(grad_loss)
        grad_logits.scatter_add_(1, label_column, -grad_loss.expand(label_column.shape))
        return grad_logits, None


class TokenCrossEntropy:
    """Gives a sum and a count, so that the mean is over all of a step's tokens however the batch is split."""

    _is_fast = True  # for a subclass whose constructor does not call this one

    def __init__(self, label_smoothing: Fraction | None = 0.0, fast_paths: bool = True) -> None:
        self.label_smoothing = label_smoothing or 0.0
        self._is_fast = fast_paths

    def count(self, target: Target) -> dict[str, int]:
        return {"tokens": len(_chosen_labels(target))}

    def __call__(self, output: Nested, target: Target) -> dict[str, Tensor]:
        if (log_probs := _log_probs_of(output)) is not None:
            if self.label_smoothing:
                raise ConfigError(f"loss.args.label_smoothing {_NEEDS_LOGITS}")
            return {"tokens": -log_probs.sum()}
        logits = logits_of(output)
        labels = _chosen_labels(target)
        if self.label_smoothing or not self._is_fast:
            loss = F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=self.label_smoothing)
        else:
            loss = _SummedCrossEntropy.apply(logits, labels)
        if isinstance(output, Mapping) and "auxiliary_loss" in output:  # the model's own, as a mean
            loss = loss + cast(Tensor, output["auxiliary_loss"]) * len(labels)
        return {"tokens": loss}


class perplexity:  # in lower case like the other metrics, as the name is also the logged one
    """The exponential of the mean cross-entropy per token, with no label smoothing."""

    def statistics(self, output: Nested, target: Target) -> Sequence[Tensor | int]:
        if (log_probs := _log_probs_of(output)) is not None:
            return -log_probs.sum(), len(log_probs)
        logits = logits_of(output)
        loss = F.cross_entropy(logits.float(), _chosen_labels(target), reduction="sum")
        return loss, len(logits)

    def score(self, totals: np.ndarray) -> float:
        loss, tokens = totals
        with np.errstate(all="ignore"):  # no tokens give nan, and a huge loss gives inf
            return np.exp(loss / tokens)


class masked_accuracy:
    """The fraction of chosen positions at which the likeliest token is the right one."""

    def statistics(self, output: Nested, target: Target) -> Sequence[Tensor | int]:
        if _log_probs_of(output) is not None:
            raise ConfigError(f"metrics: masked_accuracy {_NEEDS_LOGITS}")
        logits = logits_of(output)
        correct = logits.argmax(-1) == _chosen_labels(target)
        return correct.sum(), len(logits)

    def score(self, totals: np.ndarray) -> float:
        correct, tokens = totals
        if not tokens:
            return float("nan")
        return correct / tokens
