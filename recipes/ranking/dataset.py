"""A query's documents as one row of the token cache, as an example, and as part of a batch.

A row is the number of documents, the query's two keys, HEADER numbers for each document, and then each one's ids.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from base.seen_rows import row_keys, text_key
from data_loader.text_loader import note_truncated
from options.tokens.cache import TokenRows
from options.tokens.masking import Masker
from recipes.ranking.logs import Result
from utils.pretrained import Tokenizer
from utils.text.long_texts import cut_text, cut_texts

KEY_PARTS = 8  # two keys of 64 bits, in numbers of 16
HEADER = 5  # length, where the document starts, position, click, grade

# An example: columns with an entry for each document, which is an array over its tokens or else one number.
Query = dict[str, list[np.ndarray] | np.ndarray]


@dataclass
class Summary:
    """What a split holds, counted while it is tokenized so that later starts need not read it."""

    positions: dict[str, str] = field(default_factory=dict)  # each, with the place where it is first seen
    graded: bool = False
    clicks: int = 0
    rows: int = 0  # documents
    cut: int = 0  # documents truncated to max_length
    lone: int = 0  # lists of one document that is not at position 1

    def note_truncated(self, source: str, max_length: int) -> None:
        note_truncated(source, self.cut, self.rows, "max_length", max_length)


def encode_lists(
    lists: Iterable[list[Result]], tokenizer: Tokenizer, max_length: int, summary: Summary
) -> Iterator[list[int]]:
    """A row of the cache for each list. `summary` is filled in along the way."""
    separator = tokenizer.sep_token or tokenizer.eos_token
    separator_id = tokenizer.convert_tokens_to_ids(separator)
    for results in lists:
        queries = []
        documents = []
        for result in results:
            document = result.title + separator + result.abstract
            query, document = cut_texts(tokenizer, [result.query, document], max_length)
            queries.append(query)
            documents.append(document)
        # The very call that an exported model is given, so the two cannot differ.
        pairs = tokenizer(queries, documents, truncation=True, max_length=max_length, return_token_type_ids=True)

        header = [len(results), *_key_parts(results[0].query, tokenizer, max_length)]
        all_ids = []
        for result, ids, segments in zip(results, pairs["input_ids"], pairs["token_type_ids"], strict=True):
            start = _document_start(ids, segments, separator_id)
            header += [len(ids), start, result.position or 0, result.click or 0, result.grade or 0]
            all_ids += ids

        _count_labels(summary, results)
        encodings = pairs.encodings or []  # only a fast tokenizer has them
        summary.cut += sum(bool(encoding.overflowing) for encoding in encodings)
        yield header + all_ids


def _key_parts(query: str, tokenizer: Tokenizer, max_length: int) -> list[int]:
    """Return the keys by which every showing of a query is known: see base/seen_rows.py."""
    ids = tokenizer(cut_text(tokenizer, query, max_length), truncation=True, max_length=max_length)["input_ids"]
    return row_keys([text_key(query)], [ids]).astype("<i8").view("<u2")[0].tolist()


def query_keys(rows: TokenRows) -> np.ndarray:
    """Return those keys, as int64 [lists, 2]."""
    parts = np.empty((len(rows), KEY_PARTS), "<u2")
    for part in range(KEY_PARTS):
        parts[:, part] = rows.tokens[rows.offsets[:-1] + 1 + part]
    return parts.view("<i8")


def ids_start(n_documents: np.ndarray) -> np.ndarray:
    """Return where the token ids begin in a row with so many documents."""
    return 1 + KEY_PARTS + HEADER * n_documents


def _document_start(ids: list[int], segments: list[int], separator_id: int) -> int:
    if 1 in segments:
        return segments.index(1)
    return ids.index(separator_id) + 1  # RoBERTa has no segments


def _count_labels(summary: Summary, results: list[Result]) -> None:
    summary.rows += len(results)
    summary.lone += len(results) == 1 < (results[0].position or 0)
    summary.graded = results[0].grade is not None
    for result in results:
        if result.position:
            summary.positions.setdefault(str(result.position), result.place)
        summary.clicks += result.click or 0


@dataclass
class QueryDataset:
    """An example is a query: a dict of columns, each with one entry per document."""

    rows: TokenRows | list[np.ndarray]
    lengths: np.ndarray  # the tokens of all its documents
    summary: Summary
    source: Callable[[], Iterable[list[Result]]]  # reads the texts again, for readable predictions
    masker: Masker | None = None
    mask_query: bool = False
    row_keys: np.ndarray | None = None  # of the queries, so that all the showings of one are trained on or scored

    @property
    def text_keys(self) -> np.ndarray | None:
        return None if self.row_keys is None else self.row_keys[:, 0]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Query:
        row = np.array(self.rows[index], dtype=np.int64)
        header_end = ids_start(row[0])
        header = row[1 + KEY_PARTS : header_end].reshape(-1, HEADER)
        lengths, document_starts, positions, clicks, grades = header.T
        ids = row[header_end:]

        # The (query, document) pairs lie end to end in `ids`. They are masked together, and then cut apart.
        pair_ends = lengths.cumsum()
        pair_starts = pair_ends - lengths
        in_document = np.arange(len(ids)) >= np.repeat(pair_starts + document_starts, lengths)
        per_token = {
            "input_ids": ids,
            "token_type_ids": in_document,
            "attention_mask": np.ones_like(ids),
        }
        if self.masker:
            maskable = in_document | self.mask_query
            per_token["input_ids"], per_token["labels"] = self.masker(ids, maskable)

        bounds = list(itertools.pairwise([0, *pair_ends.tolist()]))
        example: Query = {}
        for key, values in per_token.items():
            example[key] = [values[start:end] for start, end in bounds]

        # The header holds zeros for the labels that a split lacks.
        if self.summary.positions:
            example["position"] = positions
            example["click"] = clicks
        if self.summary.graded:
            example["grade"] = grades
        return example
