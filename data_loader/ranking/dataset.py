"""A query's documents as one row of the token cache, as an example, and as part of a batch.

A row is the number of documents, then HEADER numbers for each, then each one's ids.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from data_loader.masking import Masker
from data_loader.ranking.logs import Result
from data_loader.text_loader import warn_about_tokens
from utils.pretrained import Tokenizer, unknown_token_id

HEADER = 5  # length, where the document starts, position, click, grade


@dataclass
class Summary:
    """What a split holds, noted while it is tokenized so that later starts need not read it."""

    positions: dict[str, str] = field(default_factory=dict)  # each, with the place where it is first seen
    graded: bool = False
    clicks: int = 0
    rows: int = 0
    cut: int = 0
    tokens: int = 0
    unknown: int = 0

    def warn(self, source: str, max_length: int) -> None:
        warn_about_tokens(source, self.rows, self.cut, self.tokens, self.unknown, f"max_length ({max_length})")


def encode_lists(
    lists: Iterable[list[Result]], tokenizer: Tokenizer, max_length: int, summary: Summary
) -> Iterator[list[int]]:
    """By the very call that an exported model is given, so the two cannot differ."""
    separator, separator_id, unknown_id = tokenizer.sep_token, tokenizer.sep_token_id, unknown_token_id(tokenizer)
    for results in lists:
        queries = [result.query for result in results]
        documents = [result.title + separator + result.abstract for result in results]
        pairs = tokenizer(queries, documents, truncation=True, max_length=max_length, return_token_type_ids=True)
        header = [len(results)]
        for result, ids, segments in zip(results, pairs["input_ids"], pairs["token_type_ids"], strict=True):
            start = segments.index(1) if 1 in segments else ids.index(separator_id) + 1  # RoBERTa has no segments
            header += [len(ids), start, result.position or 0, result.click or 0, result.grade or 0]
            if result.position:
                summary.positions.setdefault(str(result.position), result.place)
            summary.clicks += result.click or 0
        ids = list(itertools.chain(*pairs["input_ids"]))
        summary.graded = results[0].grade is not None
        summary.rows += len(results)
        summary.cut += sum(bool(pair.overflowing) for pair in pairs.encodings or [])
        summary.tokens += len(ids)
        summary.unknown += ids.count(unknown_id)
        yield header + ids


@dataclass
class QueryDataset:
    """An example is a query: a dict of columns, each with one entry per document."""

    rows: Any  # TokenRows, or a list of arrays
    lengths: np.ndarray  # the tokens of all its documents
    summary: Summary
    source: Callable[[], Iterable[list[Result]]]  # reads the texts again, for readable predictions
    masker: Masker | None = None
    mask_query: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = np.array(self.rows[index], dtype=np.int64)
        header, ids = np.split(row[1:], [HEADER * row[0]])
        lengths, starts, positions, clicks, grades = header.reshape(-1, HEADER).T
        ends = lengths.cumsum()
        in_document = np.arange(len(ids)) >= np.repeat(ends - lengths + starts, lengths)
        by_token = {"input_ids": ids, "token_type_ids": in_document, "attention_mask": np.ones_like(ids)}
        if self.masker:
            by_token["input_ids"], by_token["labels"] = self.masker(ids, in_document | self.mask_query)
        bounds = list(itertools.pairwise([0, *ends.tolist()]))
        example: dict[str, Any] = {key: [values[a:b] for a, b in bounds] for key, values in by_token.items()}
        if self.summary.positions:
            example |= {"position": positions, "click": clicks}
        if self.summary.graded:
            example["grade"] = grades
        return example
