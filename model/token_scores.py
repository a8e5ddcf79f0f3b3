"""The loss and metrics of any model that predicts tokens at chosen positions.

`output` is logits [chosen, vocabulary]. `target` is [batch, length], with IGNORE at the other positions,
or a dict with that under "labels".
The metrics keep two sums, so their memory does not grow with the data.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from utils.arguments import Share
from utils.tensors import IGNORE

Target = Tensor | dict[str, Any]


def _labels(target: Target) -> Tensor:
    labels = target if isinstance(target, Tensor) else target["labels"]
    return labels[labels != IGNORE]


class TokenCrossEntropy:
    def __init__(self, label_smoothing: Share | None = 0.0) -> None:
        self.label_smoothing = label_smoothing or 0.0

    def count(self, target: Target) -> dict[str, int]:
        return {"tokens": len(_labels(target))}

    def __call__(self, output: Tensor, target: Target) -> dict[str, Tensor]:
        labels = _labels(target)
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
