"""Pairs and single texts as token ids, and their batches."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from base.seen_rows import row_keys, token_key
from data_loader.readers import Record
from data_loader.text_loader import note_truncated, pad, text_keys
from recipes.embedding.pairs import Pair
from recipes.embedding.settings import EmbeddingSettings
from utils.pretrained import Tokenizer
from utils.tensors import IGNORE
from utils.text.long_texts import batches, cut_text

Tokens = dict[str, np.ndarray]  # the ids of each text


@dataclass
class Example:
    index: int
    texts: list[np.ndarray]  # the ids of a query, its positive and its negatives, or of one text
    not_negative: list[int] = field(default_factory=list)  # the token_key of each text that is right for the query
    score: float | None = None


@dataclass
class TextEncoder:
    """Tokenizes texts, each after its prompt."""

    tokenizer: Tokenizer
    settings: EmbeddingSettings
    max_length: int

    def __call__(self, texts: Iterable[str], is_query: bool, source: str) -> Tokens:
        """`source` is what the log calls these texts."""
        unique = list(dict.fromkeys(texts))
        prompt = self.settings.query_prompt if is_query else self.settings.document_prompt
        tokens = dict(zip(unique, self._ids(unique, prompt, self.max_length), strict=True))
        # A text that fills max_length was truncated only if it grows when it is given room for one more token.
        full = [text for text, ids in tokens.items() if len(ids) == self.max_length]
        longer = sum(len(ids) > self.max_length for ids in self._ids(full, prompt, self.max_length + 1))
        note_truncated(source, longer, len(unique), "max_length", self.max_length)
        return tokens

    def _ids(self, texts: Sequence[str], prompt: str, limit: int) -> Iterable[np.ndarray]:
        prompted = ((prompt + text).lower() if self.settings.lowercase else prompt + text for text in texts)
        for chunk in batches([cut_text(self.tokenizer, text, limit)] for text in prompted):
            encoded = self.tokenizer([text for (text,) in chunk], truncation=True, max_length=limit)
            # A tokenizer with no special tokens makes nothing of an empty text.
            yield from (np.array(ids or [0], dtype=np.int32) for ids in encoded["input_ids"])


class SingleTexts:
    """Texts to embed one by one: a corpus, or predict.py's inputs."""

    def __init__(self, ids: Sequence[np.ndarray], records: Sequence[Record] = ()) -> None:
        self.ids = ids
        self.records = records
        self.lengths = np.array(list(map(len, ids)), dtype=np.int32)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Example:
        return Example(index, [self.ids[index]])


class PairDataset:
    """A pair's length is that of all its texts. It is known by its query, or by both its texts if it has a score."""

    group_keys: np.ndarray | None = None

    def __init__(self, pairs: list[Pair], encode: TextEncoder, split: str) -> None:
        self.pairs = pairs
        self.records = [pair.record for pair in pairs]
        self.queries = encode((pair.query for pair in pairs), True, f"{split} queries")
        documents = (text for pair in pairs for text in (pair.positive, *pair.negatives, *pair.also_relevant))
        self.documents = encode(documents, False, f"{split} documents")

        # What is right for a query in any row of the file is right in all of them.
        self.relevant: dict[str, set[str]] = defaultdict(set)
        self._not_negative: dict[int, set[int]] = defaultdict(set)  # by tokens, as the model tells texts apart
        for pair in pairs:
            right = [pair.positive, *pair.also_relevant]
            self.relevant[pair.query].update(right)
            if pair.query in self.documents:  # as when queries and documents are of one kind
                right.append(pair.query)
            self.not_negative(pair).update(token_key(self.documents[text]) for text in right)

        identities = list(map(self._identity, pairs))
        self.text_keys = text_keys(text for text, _ in identities)
        self.row_keys = row_keys(self.text_keys, (ids for _, ids in identities))
        self.measure()

    def _identity(self, pair: Pair) -> tuple[str, Sequence[int] | np.ndarray]:
        if pair.score is None:
            return pair.query, self.queries[pair.query]
        first, second = sorted([self.queries[pair.query].tolist(), self.documents[pair.positive].tolist()])
        return "\0".join(sorted([pair.query, pair.positive])), [*first, -1, *second]

    def measure(self) -> None:
        """Set `lengths`, which must follow any change to the negatives."""
        self.lengths = np.array([sum(map(len, self._texts(pair))) for pair in self.pairs], dtype=np.int32)

    def not_negative(self, pair: Pair) -> set[int]:
        """Return the token_key of each document that is right for the pair's query."""
        return self._not_negative[token_key(self.queries[pair.query])]

    def _texts(self, pair: Pair) -> list[np.ndarray]:
        return [self.queries[pair.query], *(self.documents[text] for text in (pair.positive, *pair.negatives))]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Example:
        pair = self.pairs[index]
        return Example(index, self._texts(pair), sorted(self.not_negative(pair)), pair.score)


def collate_texts(examples: list[Example], pad_id: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return input_ids and attention_mask as [rows, texts, length], and the target of the loss."""
    shape = len(examples), max(len(example.texts) for example in examples)
    empty = np.zeros(0, dtype=np.int32)
    texts = list(itertools.chain(*(example.texts + [empty] * (shape[1] - len(example.texts)) for example in examples)))
    data = {"input_ids": pad(texts, pad_id), "attention_mask": pad(list(map(np.ones_like, texts)), 0)}

    target = {"index": torch.tensor([example.index for example in examples])}
    if examples[0].score is not None:
        target["score"] = torch.tensor([example.score for example in examples])
    elif shape[1] > 1:
        target["documents"] = pad([list(map(token_key, example.texts[1:])) for example in examples], IGNORE)
        target["not_negative"] = pad([example.not_negative for example in examples], IGNORE)
    return {name: tensor.unflatten(0, shape) for name, tensor in data.items()}, target
