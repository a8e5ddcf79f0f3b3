"""Ranking metrics, in lower case like the others. Each is NaN on data that lacks its grades or clicks.

Documents with the same score get the mean over all their orders, so the order of the file never counts.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from utils.config.arguments import Positive

Tensors = dict[str, Tensor]


class _Mean:
    def score(self, totals: np.ndarray) -> float:
        return totals[0] / totals[1] if totals[1] else np.nan


class _MeanOverQueries(_Mean):
    def __init__(self, k: Positive = 10) -> None:
        self.k = k

    def of_query(self, scores: np.ndarray, grades: np.ndarray) -> float:
        raise NotImplementedError

    def statistics(self, output: Tensors, target: Tensors) -> tuple[float, int]:
        if "grade" not in target:
            return 0, 0
        scores, grades = (values.cpu().double().numpy() for values in (output["relevance"], target["grade"]))
        queries = [rows[rows >= 0] for rows in target["rows"].cpu().numpy()]
        total = np.nan if np.isnan(scores).any() else sum(self.of_query(scores[q], grades[q]) for q in queries)
        return total, len(queries)


class dcg(_MeanOverQueries):
    def of_query(self, scores: np.ndarray, grades: np.ndarray) -> float:
        _, tie, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
        gains = np.repeat(np.bincount(tie, 2**grades - 1) / sizes, sizes)[: self.k]
        return float(gains @ (1 / np.log2(np.arange(len(gains)) + 2)))


class ndcg(dcg):
    def of_query(self, scores: np.ndarray, grades: np.ndarray) -> float:
        return super().of_query(scores, grades) / super().of_query(grades, grades) if grades.any() else 0.0


class mrr(_MeanOverQueries):
    def of_query(self, scores: np.ndarray, grades: np.ndarray) -> float:
        if not grades.any():
            return 0.0
        best = scores[grades >= 1].max()
        above, tied, relevant = (scores > best).sum(), (scores == best).sum(), (grades[scores == best] >= 1).sum()
        total, not_yet = 0.0, 1.0
        for passed in range(min(tied - relevant + 1, self.k - above)):  # draw the tied documents one by one
            here = not_yet * relevant / (tied - passed)
            total, not_yet = total + here / (above + passed + 1), not_yet - here
        return total


class click_nll(_Mean):
    """A click's probability is sigmoid(r), sigmoid(r + e) with a position table, or p sigmoid(r) under IPS."""

    def statistics(self, output: Tensors, target: Tensors) -> tuple[Tensor | float, int]:
        if "click" not in target:
            return 0, 0
        logits = output["relevance"] + output.get("examination", 0)
        if "propensity" in target:
            seen = target["propensity"].clamp(max=1)
            logits = seen.log() - torch.logaddexp(
                (1 - seen).log(), -logits
            )  # logit(p sigmoid(r)), which cannot overflow
        return F.binary_cross_entropy_with_logits(logits, target["click"], reduction="sum"), len(logits)
