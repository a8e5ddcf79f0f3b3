"""Ranking metrics, in lower case like the others. Each is NaN on data that lacks its grades or clicks.

Documents with the same score get the mean over all their orders, so the order of the file never counts.
"""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

Tensors = dict[str, Tensor]


class _Mean:
    """For a metric whose `statistics` are a sum and a count."""

    def score(self, totals: np.ndarray) -> float:
        total, count = totals
        if not count:
            return np.nan
        return total / count


class _MeanOverQueries(_Mean):
    """For a metric of each query's top `k` documents. A subclass defines `of_query`."""

    def __init__(self, k: PositiveInt = 10) -> None:
        self.k = k

    def of_query(self, scores: np.ndarray, grades: np.ndarray) -> float:
        raise NotImplementedError

    def statistics(self, output: Tensors, target: Tensors) -> tuple[float, int]:
        if "grade" not in target:
            return 0, 0
        scores = output["relevance"].cpu().double().numpy()
        grades = target["grade"].cpu().double().numpy()
        queries = target["rows"].cpu().numpy()
        if np.isnan(scores).any():  # sorting would hide them
            return np.nan, len(queries)

        values = []
        for padded_rows in queries:
            rows = padded_rows[padded_rows >= 0]
            values.append(self.of_query(scores[rows], grades[rows]))
        return sum(values), len(queries)


class dcg(_MeanOverQueries):
    """Discounted cumulative gain."""

    def of_query(self, scores: np.ndarray, grades: np.ndarray) -> float:
        # Documents with equal scores form a group, the highest first. Each is given its group's mean gain.
        _, group, group_sizes = np.unique(-scores, return_inverse=True, return_counts=True)
        gains = 2**grades - 1
        mean_gains = np.bincount(group, gains) / group_sizes
        top_gains = np.repeat(mean_gains, group_sizes)[: self.k]

        ranks = np.arange(1, len(top_gains) + 1)
        discounts = 1 / np.log2(ranks + 1)
        return float(top_gains @ discounts)


class ndcg(dcg):
    """DCG as a share of that of the ideal order. A query with no relevant document scores 0."""

    def of_query(self, scores: np.ndarray, grades: np.ndarray) -> float:
        if not grades.any():
            return 0.0
        ideal = super().of_query(grades, grades)
        return super().of_query(scores, grades) / ideal


class mrr(_MeanOverQueries):
    """The reciprocal rank of the first document with a grade of 1 or more."""

    def of_query(self, scores: np.ndarray, grades: np.ndarray) -> float:
        if not grades.any():
            return 0.0
        is_relevant = grades >= 1
        best_score = scores[is_relevant].max()
        is_tied = scores == best_score
        n_above = (scores > best_score).sum()
        n_tied = is_tied.sum()
        n_relevant = (is_tied & is_relevant).sum()

        # Draw the tied documents one by one, until a relevant one is certain or the top k are full.
        n_draws = min(n_tied - n_relevant + 1, self.k - n_above)
        expected = 0.0
        p_not_found = 1.0
        for drawn in range(n_draws):
            p_found_here = p_not_found * n_relevant / (n_tied - drawn)
            rank = n_above + drawn + 1
            expected += p_found_here / rank
            p_not_found -= p_found_here
        return expected


class click_nll(_Mean):
    """A click's probability is sigmoid(r), sigmoid(r + e) with a position table, or p sigmoid(r) under IPS."""

    def statistics(self, output: Tensors, target: Tensors) -> tuple[Tensor | float, int]:
        if "click" not in target:
            return 0, 0
        logits = output["relevance"]
        if "examination" in output:
            logits = logits + output["examination"]
        if "propensity" in target:
            # logit(p sigmoid(r)), in a form that cannot overflow.
            examined = target["propensity"].clamp(max=1)
            log_unexamined = (1 - examined).log()
            logits = examined.log() - torch.logaddexp(log_unexamined, -logits)
        nll = F.binary_cross_entropy_with_logits(logits, target["click"], reduction="sum")
        return nll, len(logits)
