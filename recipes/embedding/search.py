"""Finding each query's best documents: by their vectors, a batch at a time, or by their words."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from utils.hardware.processes import all_gather

DEPTH = 100  # results that are judged for each query
_KEPT = DEPTH + 1  # as one may be the query itself
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, in which each character is a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def nearest_documents(queries: Tensor, batches: Iterable[tuple[Sequence[int], Tensor]]) -> list[list[int]]:
    """Return the numbers of each query's nearest documents by cosine, best first.

    `batches` has the numbers and the vectors of this process's documents. Only the best so far are kept.
    """
    queries = F.normalize(queries, dim=1)
    best = torch.zeros(len(queries), 0, dtype=torch.int64)
    for numbers, vectors in batches:
        cosines = queries.to(vectors.device) @ F.normalize(vectors, dim=1).T
        # One integer holds the cosine and then the number, so that ties fall alike however the batches are shared.
        entries = (cosines.cpu().nan_to_num(-1) * 2**30).long() * 2**32 + torch.tensor(numbers)
        best = _largest([best, entries])
    return (_largest(all_gather(best)) % 2**32).tolist()


def _largest(parts: list[Tensor]) -> Tensor:
    entries = torch.cat(parts, 1)
    return entries.topk(min(_KEPT, entries.shape[1])).values


class BM25:
    """Okapi BM25 with Lucene's idf, on lower-cased words, with no stemming and no stop words."""

    def __init__(self, documents: Sequence[str], k1: float = 1.2, b: float = 0.75) -> None:
        self.documents = documents
        postings = defaultdict(list)
        lengths = np.zeros(len(documents))
        for number, text in enumerate(documents):
            words = _WORD.findall(text.casefold())
            lengths[number] = len(words)
            for word, count in Counter(words).items():
                postings[word].append((number, count))

        # For each word, the documents that have it and what it adds to their scores.
        self.weights = {}
        saturation = k1 * (1 - b + b * lengths / (lengths.mean() or 1))
        for word, entries in postings.items():
            numbers, counts = np.array(entries).T
            idf = np.log1p((len(documents) - len(numbers) + 0.5) / (len(numbers) + 0.5))
            self.weights[word] = numbers, idf * counts / (counts + saturation[numbers])

    def search(self, query: str, count: int = _KEPT) -> list[str]:
        """Return the best `count` of the documents that share a word with the query, best first."""
        scores = np.zeros(len(self.documents))
        for word in _WORD.findall(query.casefold()):
            if word in self.weights:
                numbers, weights = self.weights[word]
                scores[numbers] += weights
        least = np.partition(scores, -count)[-count] if count < len(scores) else 0
        found = np.flatnonzero((scores >= least) & (scores > 0))
        return [self.documents[number] for number in found[np.argsort(-scores[found], kind="stable")][:count]]
