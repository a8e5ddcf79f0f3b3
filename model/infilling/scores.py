"""The loss and the metrics. A target has each sentence's number of tokens, `lengths`, and of `words`."""

import itertools
from typing import Any

import numpy as np
from torch import Tensor

from model.infilling.base import TERMS
from utils.errors import require


class InfillingLoss:
    """Per word, an upper bound on the negative log-likelihood. The part named `order` is its constant, -log n!."""

    def count(self, target: dict[str, Any]) -> dict[str, Tensor]:
        return dict.fromkeys([*TERMS, "order"], target["words"].sum())

    def __call__(self, output: dict[str, Tensor], target: dict[str, Any]) -> dict[str, Tensor]:
        log_orders = (target["lengths"].float() + 1).lgamma()
        return {name: -value.sum() for name, value in (output | {"order": log_orders}).items()}


class InfillingPerplexity:
    """Per word, from model.args.n_mc orders of each sentence."""

    method = "log_likelihood"

    def statistics(self, output: Tensor, target: dict[str, Any]) -> list[Tensor]:
        return [-output.cpu().double().sum(), target["words"].sum()]

    def score(self, totals: np.ndarray) -> float:
        return float(np.exp(totals[0] / totals[1]))


class InfillingBLEU:
    """Corpus BLEU, from 0 to 100, of the filled sentences against the originals. Words are split at spaces only."""

    method = "predict"

    def __init__(self) -> None:
        self.bleu = require("sacrebleu", "metrics", "InfillingBLEU").BLEU(tokenize="none", force=True)

    def statistics(self, output: list[dict[str, Any]], target: dict[str, Any]) -> list[int]:
        filled = [
            " ".join(filter(None, itertools.chain(*itertools.zip_longest(row["end"], given))))
            for row, given in zip(output, target["given"], strict=True)
        ]
        filled, originals = ([text.replace("@@ ", "") for text in texts] for texts in (filled, target["text"]))
        found = self.bleu.corpus_score(filled, [originals])
        return [*found.counts, *found.totals, found.sys_len, found.ref_len]

    def score(self, totals: np.ndarray) -> float:
        counts = totals.astype(int).tolist()
        return self.bleu.compute_bleu(counts[:4], counts[4:8], *counts[8:], smooth_method="exp").score
