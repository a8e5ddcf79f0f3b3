"""The six objectives for learning from clicks. docs/ranking.md gives their formulas.

`output` has relevance and perhaps examination logits, and `target` clicks and perhaps propensities, each [rows].
target["rows"] is [queries, most documents]: each query's rows in order of position, and then -1.
"""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from model.token_scores import TokenCrossEntropy
from utils.config.arguments import Within

POINTWISE = ("naive_pointwise", "two_tower", "ips_pointwise")

Tensors = dict[str, Tensor]
Weight = Annotated[float, Within("a number from 1 up", lambda x: x >= 1)]


class ClickLoss:
    """`objective` comes from the loader. `normalize` concerns only ips_listwise and dla."""

    def __init__(self, objective: str, max_weight: Weight = 10.0, normalize: bool = True) -> None:
        self.objective, self.max_weight, self.normalize = objective, max_weight, normalize
        self.token_loss = TokenCrossEntropy()

    def count(self, target: Tensors) -> dict[str, int]:
        if "click" not in target:  # judgments
            return {"click": 0}
        counts = {"click": len(target["click" if self.objective in POINTWISE else "rows"])}
        if self.objective == "dla":
            counts["examination"] = counts["click"]
        if "labels" in target:
            counts["masked_lm"] = self.token_loss.count(target)["tokens"]
        return counts

    def __call__(self, output: Tensors, target: Tensors) -> Tensors:
        if "click" not in target:
            return {"click": output["relevance"].new_zeros(())}
        sums = self._pointwise(output, target) if self.objective in POINTWISE else self._listwise(output, target)
        if "labels" in target:
            sums["masked_lm"] = self.token_loss(output["tokens"], target)["tokens"]
        return sums

    def _weighted(self, clicks: Tensor, weights: Tensor) -> Tensor:
        return clicks * weights.detach().clamp(max=self.max_weight)

    def _pointwise(self, output: Tensors, target: Tensors) -> Tensors:
        logits, clicks = output["relevance"], target["click"]
        if self.objective == "two_tower":
            logits = logits + output["examination"]
        if self.objective != "ips_pointwise":
            return {"click": F.binary_cross_entropy_with_logits(logits, clicks, reduction="sum")}
        # A target above 1 rewards an ever larger logit. A floor on the probabilities bounds that reward.
        wanted = self._weighted(clicks, 1 / target["propensity"])
        yes, no = (F.logsigmoid(z).clamp(min=math.log(1e-9)) for z in (logits, -logits))
        return {"click": -(wanted * yes + (1 - wanted) * no).sum()}

    def _listwise(self, output: Tensors, target: Tensors) -> Tensors:
        rows = target["rows"]
        real = rows >= 0
        relevance, clicks = output["relevance"][rows], target["click"][rows] * real
        if self.objective == "naive_listwise":
            return {"click": _cross_entropy(relevance, clicks, real)}

        def corrected(logits: Tensor, weights: Tensor) -> Tensor:
            wanted = self._weighted(clicks, weights)
            if self.normalize:
                wanted = torch.where(wanted.sum(1, keepdim=True) > 0, wanted, real)
                wanted = wanted / wanted.sum(1, keepdim=True)
            return _cross_entropy(logits, wanted, real)

        if self.objective == "ips_listwise":
            return {"click": corrected(relevance, 1 / target["propensity"][rows])}
        examination = output["examination"][rows]
        return {
            "click": corrected(relevance, (examination[:, :1] - examination).exp()),
            "examination": corrected(examination, (relevance[:, :1] - relevance).exp()),
        }


def _cross_entropy(logits: Tensor, wanted: Tensor, real: Tensor) -> Tensor:
    """Each is [queries, most documents]. The softmax is over a query's real rows."""
    return -(wanted * logits.masked_fill(~real, -torch.inf).log_softmax(1).masked_fill(~real, 0)).sum()
