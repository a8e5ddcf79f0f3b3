"""The loss and the metrics of the infilling models."""

import itertools
from typing import TypedDict

import numpy as np
from torch import Tensor

from recipes.infilling.base import TERMS
from recipes.infilling.decoding import Fillings
from utils.errors import require


class _Target(TypedDict):
    """As InfillingLoader gives it, with one entry per sentence in each field."""

    lengths: Tensor  # in tokens
    words: Tensor  # how many
    text: list[str]
    given: list[list[str]]  # the text of each token that is not hidden


class InfillingLoss:
    """Per word, an upper bound on the negative log-likelihood. The part named `order` is its constant, -log n!.

    A sentence of n tokens can be written in n! orders. Training draws k from 0 to n - 1, keeps k random tokens, and
    turns each missing run into a blank. With a the mean log-probability of the actions that write a missing token, the
    loss is -log n! - n * a, whose expectation is the bound. For InsT, k runs to n, where the only action is to stop,
    and the factor is n + 1. The batch's sum is divided by its words, of which a piece that ends in @@ is not one.
    """

    def count(self, target: _Target) -> dict[str, Tensor]:
        words = target["words"].sum()
        return dict.fromkeys([*TERMS, "order"], words)

    def __call__(self, output: dict[str, Tensor], target: _Target) -> dict[str, Tensor]:
        log_orders = (target["lengths"].float() + 1).lgamma()  # log n!
        terms = output | {"order": log_orders}
        return {name: -values.sum() for name, values in terms.items()}


class InfillingPerplexity:
    """Per word, from model.args.n_mc orders of each sentence.

    A sentence's probability is estimated as n! times its mean probability over those random orders. On average the
    perplexity falls towards the true one as n_mc grows.
    """

    method = "log_likelihood"

    def statistics(self, output: Tensor, target: _Target) -> list[Tensor]:
        nll = -output.cpu().double().sum()
        return [nll, target["words"].sum()]

    def score(self, totals: np.ndarray) -> float:
        nll, words = totals
        return float(np.exp(nll / words))


class InfillingBLEU:
    """Corpus BLEU, from 0 to 100, of the filled sentences against the originals. Words are split at spaces only."""

    method = "predict"

    def __init__(self) -> None:
        sacrebleu = require("sacrebleu", "metrics", "InfillingBLEU")
        self.bleu = sacrebleu.BLEU(tokenize="none", force=True)

    def statistics(self, output: Fillings, target: _Target) -> list[int]:
        """Ten counts that add up over batches: matching and all n-grams for n from 1 to 4, and the two lengths."""
        hypotheses = []
        for filling, given in zip(output, target["given"], strict=True):
            sentence = _interleave(filling["end"], given)
            hypotheses.append(_join_subwords(sentence))
        references = [_join_subwords(text) for text in target["text"]]

        result = self.bleu.corpus_score(hypotheses, [references])
        return [*result.counts, *result.totals, result.sys_len, result.ref_len]

    def score(self, totals: np.ndarray) -> float:
        counts = totals.astype(int).tolist()
        matches = counts[:4]
        ngrams = counts[4:8]
        hypothesis_length, reference_length = counts[8:]
        result = self.bleu.compute_bleu(matches, ngrams, hypothesis_length, reference_length, smooth_method="exp")
        return result.score


def _interleave(gaps: list[str], given: list[str]) -> str:
    """The sentence: gap, given token, gap and so on, without the empty ones."""
    pairs = itertools.zip_longest(gaps, given)
    pieces = itertools.chain.from_iterable(pairs)
    return " ".join(piece for piece in pieces if piece)


def _join_subwords(text: str) -> str:
    """Undo BPE, so that "un@@ beat@@ able" is scored as one word."""
    return text.replace("@@ ", "")
