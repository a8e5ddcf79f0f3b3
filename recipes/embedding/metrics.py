"""Scores of retrieval, from the `hits` that the loader finds, and of scored pairs."""

from collections.abc import Collection, Sequence
from typing import Annotated, SupportsFloat

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from base.weighted_score import summed_score
from recipes.embedding.search import DEPTH
from utils.errors import ConfigError
from utils.options import load_option

Cutoff = Annotated[int, Field(ge=1, le=DEPTH)]
Target = dict[str, Tensor]


def judged(
    queries: Sequence[str], rankings: Sequence[Sequence[str]], relevant: Sequence[Collection[str]]
) -> tuple[Tensor, Target]:
    """Return what the retrieval metrics take: whether each row's results are right, as bool [rows, DEPTH]."""
    hits = np.zeros((len(queries), DEPTH), dtype=bool)
    for row, query, ranking, right in zip(hits, queries, rankings, relevant, strict=True):
        # Where queries are documents too, finding itself is neither right nor wrong.
        found = [text in right for text in ranking if text != query or text in right][:DEPTH]
        row[: len(found)] = found
    # A query counts once, however many rows it has.
    is_first = torch.zeros(len(queries), dtype=torch.bool)
    is_first[list({query: row for row, query in reversed(list(enumerate(queries)))}.values())] = True
    return torch.from_numpy(hits), {"relevant": torch.tensor(list(map(len, relevant))), "is_first": is_first}


def retrieval_ndcg(hits: Tensor, target: Target, k: Cutoff = 10) -> float:
    """Normalised discounted cumulative gain, with a gain of 1 for each right document."""
    discounts = 1 / torch.arange(2, k + 2, dtype=torch.float64).log2()
    gain = _top(hits, target, k) @ discounts
    return _mean(gain / discounts.cumsum(0)[target["relevant"].clamp(max=k) - 1], target)


def retrieval_recall(hits: Tensor, target: Target, k: Cutoff = 10) -> float:
    """The share of a query's right documents that are among its first `k` results."""
    return _mean(_top(hits, target, k).sum(1) / target["relevant"], target)


def retrieval_mrr(hits: Tensor, target: Target, k: Cutoff = 10) -> float:
    """One over the rank of the first right document, or 0 if that is below `k`."""
    return _mean((_top(hits, target, k) / torch.arange(1, k + 1)).amax(1), target)


def _top(hits: Tensor, target: Target, k: int) -> Tensor:
    if "score" in target:
        raise ConfigError("metrics: scored pairs have no right document to retrieve. Use similarity_spearman.")
    return hits[:, :k].double()


def _mean(values: Tensor, target: Target) -> float:
    statistics = torch.stack([values * target["is_first"], target["is_first"]], 1).tolist()
    return summed_score(statistics, lambda totals: totals[0] / totals[1] if totals[1] else np.nan)


def similarity_spearman(vectors: Tensor, target: Target) -> SupportsFloat:
    """The rank correlation of the pairs' cosines with their scores."""
    if "score" not in target:
        raise ConfigError("metrics: similarity_spearman needs data_loader.args.score_column.")
    cosines = F.cosine_similarity(vectors[:, 0], vectors[:, 1])
    return load_option("statistics", "similarity_spearman").spearman(cosines, target["score"])
