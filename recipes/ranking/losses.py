"""The six objectives for learning from clicks. README.md gives their formulas.

`output` has relevance and perhaps examination logits, and `target` clicks and perhaps propensities, each [rows].
target["rows"] is [queries, most documents]: each query's rows in order of position, and then -1.
The weights on the clicks carry no gradient. ips_listwise and dla learn nothing from a query with no click, unless
`normalize` is set, which trains such a query towards equal scores.
"""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from options.tokens.scores import TokenCrossEntropy

POINTWISE = ("naive_pointwise", "two_tower", "ips_pointwise")
_MIN_LOG_PROB = math.log(1e-9)

Tensors = dict[str, Tensor]
Weight = Annotated[float, Field(ge=1)]


class ClickLoss:
    """`objective` comes from the loader, and `has_old_rules` from the checkpoint.

    `normalize` concerns only ips_listwise and dla. It is off unless a run began when it was the default, as it cancels
    the weight of a query's only click.
    """

    def __init__(
        self,
        objective: str,
        max_weight: Weight = 10.0,
        normalize: bool | None = None,
        fast_paths: bool = True,
        has_old_rules: bool = False,
    ) -> None:
        self.objective = objective
        self.max_weight = max_weight
        self.normalize = has_old_rules if normalize is None else normalize
        self.token_loss = TokenCrossEntropy(fast_paths=fast_paths)

    def count(self, target: Tensors) -> dict[str, int]:
        """A pointwise loss is a mean over documents, and a listwise one over queries."""
        if "click" not in target:  # judgments
            return {"click": 0}

        counted = "click" if self.objective in POINTWISE else "rows"
        counts = {"click": len(target[counted])}
        if self.objective == "dla":
            counts["examination"] = counts["click"]
        if "labels" in target:
            counts["masked_lm"] = self.token_loss.count(target)["tokens"]
        return counts

    def __call__(self, output: Tensors, target: Tensors) -> Tensors:
        if "click" not in target:
            return {"click": output["relevance"].new_zeros(())}

        if self.objective in POINTWISE:
            sums = {"click": self._pointwise(output, target)}
        else:
            sums = self._listwise(output, target)
        if "labels" in target:
            sums["masked_lm"] = self.token_loss(output["tokens"], target)["tokens"]
        return sums

    def _weighted(self, clicks: Tensor, weights: Tensor) -> Tensor:
        """The weights are constants to the optimizer, and are clipped to limit the variance."""
        return clicks * weights.detach().clamp(max=self.max_weight)

    def _pointwise(self, output: Tensors, target: Tensors) -> Tensor:
        logits = output["relevance"]
        clicks = target["click"]
        if self.objective == "two_tower":
            logits = logits + output["examination"]
        if self.objective != "ips_pointwise":
            return F.binary_cross_entropy_with_logits(logits, clicks, reduction="sum")

        # A label above 1 rewards an ever larger logit. A floor on the probabilities bounds that reward.
        labels = self._weighted(clicks, 1 / target["propensity"])
        log_relevant = F.logsigmoid(logits).clamp(min=_MIN_LOG_PROB)
        log_irrelevant = F.logsigmoid(-logits).clamp(min=_MIN_LOG_PROB)
        log_likelihoods = labels * log_relevant + (1 - labels) * log_irrelevant
        return -log_likelihoods.sum()

    def _listwise(self, output: Tensors, target: Tensors) -> Tensors:
        # From here on, every tensor is [queries, most documents].
        rows = target["rows"]
        is_real = rows >= 0
        relevance = output["relevance"][rows]
        clicks = target["click"][rows].masked_fill(~is_real, 0)

        if self.objective == "naive_listwise":
            return {"click": _cross_entropy(relevance, clicks, is_real)}
        if self.objective == "ips_listwise":
            weights = 1 / target["propensity"][rows]
            return {"click": self._weighted_cross_entropy(relevance, clicks, weights, is_real)}

        # DLA: relevance and examination are each corrected by the present estimate of the other.
        examination = output["examination"][rows]
        inverse_examination = _inverse_weights(examination)
        inverse_relevance = _inverse_weights(relevance)
        return {
            "click": self._weighted_cross_entropy(relevance, clicks, inverse_examination, is_real),
            "examination": self._weighted_cross_entropy(examination, clicks, inverse_relevance, is_real),
        }

    def _weighted_cross_entropy(self, logits: Tensor, clicks: Tensor, weights: Tensor, is_real: Tensor) -> Tensor:
        labels = self._weighted(clicks, weights)
        if self.normalize:  # each query's labels sum to 1, and are uniform if it has no click
            has_click = labels.sum(1, keepdim=True) > 0
            labels = torch.where(has_click, labels, is_real)
            labels = labels / labels.sum(1, keepdim=True)
        return _cross_entropy(logits, labels, is_real)


def _inverse_weights(logits: Tensor) -> Tensor:
    """Under a softmax over each query, the first document's probability divided by each one's."""
    return (logits[:, :1] - logits).exp()


def _cross_entropy(logits: Tensor, labels: Tensor, is_real: Tensor) -> Tensor:
    """Each is [queries, most documents]. The softmax is over a query's real rows."""
    padding = ~is_real
    log_probs = logits.masked_fill(padding, -torch.inf).log_softmax(1)
    log_probs = log_probs.masked_fill(padding, 0)  # or 0 * -inf would give NaN
    return -(labels * log_probs).sum()
