"""A corpus of any size as masked blocks of tokens."""

import contextlib
import copy
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self, TypedDict

import numpy as np
from pydantic import PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from base.holding_out import KEEPS_PARENT_SPLIT, WAY_OUT, remembered
from base.seen_rows import is_seen, text_key, token_key
from data_loader.readers import Record, read_records
from data_loader.sample_data import docstrings, split_of
from data_loader.text_loader import TextLoader, group_of, note_truncated, text_of
from options.tokens.cache import TokenRows, cached_keys, cached_rows, cached_tokenizer, tokenize_stream
from options.tokens.masking import Masker
from recipes.masked_lm.corpus import Example, MaskedCorpus, MaskedInputs
from recipes.masked_lm.split import DocumentSplit, is_in
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.pretrained import Tokenizer, UntrainedTokenizer, frame_of
from utils.tensors import IGNORE, logits_of
from utils.text.long_texts import cut_text
from utils.text.records import clean, fold
from utils.types import Json, JsonObject, Nested, State
from utils.validation import Fraction

BLOCK_LENGTH = 128  # of packed examples, unless the config or the model says otherwise
_SAMPLE = 1000  # documents on which a pretrained tokenizer is tried

_Batch = MicroBatch[dict[str, Tensor], Tensor]


class _Candidate(TypedDict):
    """One of the likeliest tokens for a masked position."""

    token: str
    probability: float


class MaskedLMLoader(TextLoader[str, Nested]):
    """A batch is ({input_ids, positions, attention_mask if padded}, labels), each [batch, length]."""

    dataset: MaskedCorpus | MaskedInputs
    takes_group_column = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        text_column: str = "text",
        max_length: PositiveInt | None = None,
        pack: bool = True,
        mask_rate: Fraction = 0.15,
        mask_split: tuple[Fraction, Fraction, Fraction] = (0.8, 0.1, 0.1),
        whole_word: bool = False,
        top_k: PositiveInt = 5,
        **options: Json,
    ) -> None:
        super().__init__(**options)
        self.text_column = text_column
        self.shown_columns = [text_column]
        self.files.name_columns(text_column=text_column)
        self.pack = pack
        self.top_k = top_k
        if self.fold:
            raise ConfigError("data_loader.args.folds needs rows that are held in memory, and a corpus is streamed.")
        if not mask_rate and "train" in self.splits and not self.history.checkpoint:
            raise ConfigError("data_loader.args.mask_rate is 0, so there would be nothing to learn.")

        # Held out by document and before the tokenizer is trained, which the base class could not do.
        self.hold_out = self.take_validation_split()
        self.document_split: DocumentSplit | None = None
        if self.hold_out:
            self.document_split = self._split_documents()
            self.held_out_record = self.document_split.record
            self.splits.append("valid")

        self.tokenizer = self._fit_tokenizer(tokenizer)
        self.masker = Masker(self.tokenizer, mask_rate, mask_split, whole_word)
        self.frame = frame_of(self.tokenizer)
        self.max_length = max_length or (min(self.model_limit(), BLOCK_LENGTH) if pack else self.model_limit())
        if self.max_length <= sum(map(len, self.frame)):
            raise ConfigError(f"data_loader.args.max_length: {self.max_length} leaves no room for text.")

        datasets = {split: self._corpus(split) for split in self.splits}
        self.document_split = None  # or a spawned worker would be sent its hashes
        self.start(datasets, self.collate)

    def _split_documents(self) -> DocumentSplit:
        earlier = None
        if checkpoint := self.history.checkpoint:
            earlier = remembered(checkpoint, list(self.files.digests("train").values()))
        columns = [self._column("train"), *self.group_columns("train")]
        if not checkpoint:
            earlier = self._parent_split([fold(name) for name in columns])

        def hashes(seed: int) -> np.ndarray:
            key = [*self._files_key("train"), columns, seed]
            return cached_keys(key, lambda: self._hashes("train", columns, seed)).reshape(-1, 2)

        seen = None
        if len(self.history.seen) and not earlier and not self.score_trained_rows:
            texts = (_content(record, column) for record, column in self._documents("train"))
            seen = np.isin(np.fromiter(map(text_key, texts), np.int64), self.history.seen)
        names = [fold(name) for name in columns]
        return DocumentSplit(hashes, names, self.hold_out, self.split_seed, earlier, seen)

    def _parent_split(self, columns: list[str]) -> State | None:
        """That of the run which --init starts from, if it read any of these files."""
        parent = self.history.init_checkpoint
        before = parent.get("data_files", {}).get("train", {})
        now = self.files.digests("train")
        shares_a_file = before.keys() & now.keys() or set(before.values()) & set(now.values())
        record = parent.get("held_out") or {}
        if (
            shares_a_file
            and record.keys() & {"threshold", "groups"}
            and "split_seed" in record
            and record.get("columns") == columns
        ):
            log.info(KEEPS_PARENT_SPLIT)
            return record
        return None

    def _hashes(self, split: str, columns: list[str], seed: int) -> Iterator[int]:
        """Two for each document of the split's files: that of its text, and that which decides its side."""
        for record in self.files.read(split, columns):
            key = text_key(str(seed), _content(record, columns[0]))
            yield key
            if self.group_column:
                key = text_key(str(seed), group_of(record, self.group_column))
            yield key

    def _fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """A new tokenizer learns from the training split, or from the test split where there is no other."""
        if not isinstance(tokenizer, UntrainedTokenizer):  # then the training files need not exist
            return tokenizer
        split = "train" if "train" in self.files.patterns else "test"
        key = []
        if self.splits:  # predicting needs no data files
            key = self._cache_key(split)
        return cached_tokenizer(key, tokenizer, lambda: self._texts(split))

    def _source(self, split: str) -> str:
        """The split whose files hold the documents of `split`."""
        if self.hold_out and split != "unlabelled":
            return "train"
        return split

    def _files_key(self, source: str) -> list[Json]:
        """All that decides what is read. A file counts by format and content, so moving it costs nothing."""
        files = [[Path(name).suffixes, digest] for name, digest in self.files.digests(source).items()]
        return ["masked_lm", files, self.text_column, self.group_column, self.files.options, self.files.skip_empty]

    def _cache_key(self, split: str) -> list[Json]:
        """All that decides a split's documents."""
        key = [*self._files_key(self._source(split)), split]
        if self.document_split:
            key.append(self.document_split.cache_key())
        return key

    def _column(self, split: str) -> str:
        """The text column, or in pre-tokenized data that has none, input_ids."""
        for column in (self.text_column, "input_ids"):
            with contextlib.suppress(DataError):
                first_file = self.files.paths(split)[0]
                records = read_records(first_file, columns=[column], split=split, **self.files.options)
                next(records)
                return column
        return self.text_column  # reading it will say what is wrong

    def _documents(self, split: str) -> Iterator[tuple[Record, str]]:
        """Each record of the split, with the name of the column to read."""
        source = self._source(split)
        column = self._column(source)
        records = self.files.read(source, [column, *self.group_columns(source)])
        sides: Iterator[str] = itertools.repeat(split)
        if self.document_split:
            sides = self.document_split.sides()
        for record, side in zip(records, sides, strict=False):
            if side == split:
                yield record, column

    def _texts(self, split: str) -> Iterator[str]:
        for record, column in self._documents(split):
            if column == "input_ids":
                raise ConfigError("tokenizer: the data is already tokenized, so name the tokenizer that made it.")
            yield text_of(record, column)

    def _pretokenized_ids(self, split: str) -> Iterator[list[int]]:
        """Without the padding and the frame that they may have come with."""
        vocab_size = len(self.tokenizer)
        opening, closing = self.frame
        surrounding = {self.tokenizer.pad_token_id, *opening, *closing}
        for record, column in self._documents(split):
            ids = record[column]
            if not _is_id_list(ids, vocab_size):
                raise DataError(
                    f"{record.place}: {column} should list ids below {vocab_size}. Is the tokenizer its own?"
                )
            yield _strip(ids, surrounding)

    def _token_rows(self, split: str, empty: list[int]) -> Iterator[list[int]]:
        """Yield the ids of each document, and then a separator. Those with no ids have their numbers put in `empty`."""
        _, closing = self.frame
        separator = self.tokenizer.pad_token_id
        if closing:
            separator = closing[-1]

        if self._column(self._source(split)) == "input_ids":
            documents = self._pretokenized_ids(split)
        else:
            documents = tokenize_stream(self.tokenizer, self._texts(split))
        for number, ids in enumerate(documents):
            if ids:
                yield [*ids, separator]
            else:
                empty.append(number)

    def _corpus(self, split: str) -> MaskedCorpus:
        empty: list[int] = []
        rows = cached_rows(self._cache_key(split), self.tokenizer, lambda: self._token_rows(split, empty), split, empty)
        if len(rows) == 0:
            message = f"The {split} data has no tokens."
            if self.hold_out:
                message += " Change data_loader.args.validation_split; a document is a line or a row."
            if self.hold_out and split == "valid" and self.history.checkpoint:
                message = f"The training data no longer has any of the documents that this run held out. {WAY_OUT}"
            raise DataError(message)

        if split == "train" and self._column(split) != "input_ids":
            self.check_tokens(split, itertools.islice(self._texts(split), _SAMPLE), itertools.islice(rows, _SAMPLE))
        corpus = self._corpus_of(rows)
        note_truncated(split, corpus.cut, len(rows), "max_length", self.max_length)
        key = [rows.folder.name, self.pack or [self.max_length, corpus.keeps_end]]
        corpus.document_keys = cached_keys(key, lambda: self._document_keys(split, corpus)).reshape(-1, 2)
        return corpus

    def _corpus_of(self, rows: TokenRows) -> MaskedCorpus:
        corpus = MaskedCorpus(rows, self.frame, self.max_length, self.pack, self.masker)
        corpus.keeps_end = self.tokenizer.truncation_side == "left"
        return corpus

    # A row is a document. Its keys are those that a classifier gives the same text.

    def _document_keys(self, split: str, corpus: MaskedCorpus) -> Iterator[int]:
        empty = set(corpus.rows.info["notes"])
        documents = (document for number, document in enumerate(self._documents(split)) if number not in empty)
        for index, (record, column) in enumerate(documents):
            yield text_key(_content(record, column))
            yield token_key(corpus.document(index))

    def trained_keys(self) -> np.ndarray:
        if self.pack and isinstance(self.dataset, MaskedCorpus):
            return self.dataset.document_keys
        return super().trained_keys()

    def without_seen(self, seen: np.ndarray) -> Self:
        """The other documents are packed afresh."""
        if not self.pack or self.score_trained_rows or not isinstance(self.dataset, MaskedCorpus):
            return super().without_seen(seen)
        return self._without(self.dataset, is_seen(self.dataset.document_keys, seen))

    def _without(self, corpus: MaskedCorpus, dropped: np.ndarray) -> Self:
        """Return this loader over the documents of `corpus` that are not `dropped`."""
        if not dropped.any():
            return self
        loader = copy.copy(self)
        loader.dataset = rest = self._corpus_of(corpus.rows.without(dropped))
        rest.document_keys = corpus.document_keys[~dropped]
        loader.sampler = range(len(rest))
        loader.rows_left_out = int(dropped.sum())
        return loader

    def for_unlabelled(self) -> Self:
        """For a teacher: a second corpus, whose masked tokens are learnt from its predictions alone."""
        corpus = self._corpus("unlabelled")
        self.splits.append("unlabelled")
        loader = self.for_evaluation(corpus)
        record = self.held_out_record or {}
        if not self.group_column or "groups" not in record or self.score_trained_rows:
            return loader

        # The documents of a held-out group are not taught.
        columns = [self._column("unlabelled"), self.group_column]
        hashes = np.fromiter(self._hashes("unlabelled", columns, record["split_seed"]), np.int64)[1::2]
        dropped = is_in(np.delete(hashes, corpus.rows.info["notes"]), record["groups"].numpy())
        return loader._without(corpus, dropped)

    def collate(self, examples: list[Example]) -> tuple[dict[str, Tensor], Tensor]:
        inputs, labels = zip(*examples, strict=True)
        target = self.pad(labels, IGNORE, self.max_length)
        data = {
            "input_ids": self.pad(inputs, self.tokenizer.pad_token_id, self.max_length),
            "positions": target != IGNORE,
        }
        # Attention is faster with no mask, so a batch without padding gets none.
        shortest = min(map(len, inputs))
        if shortest < target.shape[1]:
            attention_rows = [np.ones_like(ids) for ids in inputs]
            data["attention_mask"] = self.pad(attention_rows, 0, self.max_length)
        return data, target

    def describe(self) -> JsonObject:
        return {"max_length": self.max_length}

    def input_columns(self) -> list[str]:
        return [self.text_column]

    def as_input(self, record: Record) -> str:
        return text_of(record, self.text_column)

    def for_inputs(self, inputs: Sequence[str]) -> Self:
        """[MASK] is understood whatever the tokenizer calls it."""
        dataset = MaskedInputs()
        dataset.texts = [clean(text) for text in inputs]
        for number, text in enumerate(dataset.texts, start=self.inputs_before + 1):
            dataset.append(self._encode_input(text, number))
        dataset.lengths = np.array([len(ids) for ids, _ in dataset])

        without_mask = sum((labels == IGNORE).all() for _, labels in dataset)
        if without_mask:
            if without_mask == len(dataset) and not self.inputs_before:
                raise DataError('There is no [MASK] to fill. Try: "Return the [MASK] of the file."')
            log.info("%d inputs have no [MASK], and come back unchanged.", without_mask)
        return self.for_evaluation(dataset)

    def _encode_input(self, text: str, number: int) -> Example:
        """The answers are unknown, so the labels only mark the positions to predict."""
        mask_token = self.tokenizer.mask_token
        text = text.replace("[MASK]", mask_token)
        short_text = cut_text(self.tokenizer, text, self.max_length)
        encoded = self.tokenizer(short_text, truncation=True, max_length=self.max_length)
        ids = np.array(encoded["input_ids"])
        is_mask = ids == self.masker.mask_id
        if is_mask.sum() < text.count(mask_token):
            raise DataError(f"Input {number} has a mask past data_loader.args.max_length ({self.max_length}).")
        return ids, np.where(is_mask, ids, IGNORE)

    def readable(self, output: Nested, batch: _Batch) -> list[JsonObject]:
        """`output` is logits [chosen positions of the whole batch, vocabulary], or a dict with them under "logits"."""
        # A model's vocabulary may be padded with ids that the tokenizer cannot decode.
        vocab_size = len(self.tokenizer)
        probabilities = logits_of(output).softmax(-1)[:, :vocab_size]
        top = probabilities.topk(min(self.top_k, vocab_size))

        # Give each example its own positions.
        counts = batch.data["positions"].sum(1).tolist()
        top_ids = top.indices.split(counts)
        top_probabilities = top.values.split(counts)

        rows = []
        for row, index in enumerate(batch.indices):
            candidates = self._candidates(top_ids[row], top_probabilities[row])
            if isinstance(self.dataset, MaskedInputs):
                text = self.dataset.texts[index]
                best_tokens = [options[0]["token"] for options in candidates]
                fields = {"text": text, "prediction": self._fill(text, best_tokens)}
            else:
                fields = self._decode_example(batch, row, best_ids=top_ids[row][:, 0])
            rows.append({**fields, "candidates": candidates})
        return rows

    def _candidates(self, top_ids: Tensor, top_probabilities: Tensor) -> list[list[_Candidate]]:
        """Both are [one example's chosen positions, top_k]."""
        candidates = []
        for ids, probabilities in zip(top_ids.tolist(), top_probabilities.tolist(), strict=True):
            options = []
            for token_id, probability in zip(ids, probabilities, strict=True):
                token = self.tokenizer.decode([token_id]).strip()
                rounded = float(f"{probability:.6g}")
                options.append(_Candidate(token=token, probability=rounded))
            candidates.append(options)
        return candidates

    def _decode_example(self, batch: _Batch, row: int, best_ids: Tensor) -> dict[str, str]:
        """An example of the corpus as the model saw it, as it was written, and as the model filled it in."""
        length = self.dataset.lengths[batch.indices[row]]
        input_ids = batch.data["input_ids"][row, :length]
        chosen = batch.data["positions"][row, :length]
        labels = batch.target[row, :length]
        return {
            "text": self.tokenizer.decode(input_ids),
            "label": self.tokenizer.decode(labels.where(chosen, input_ids)),
            "prediction": self.tokenizer.decode(input_ids.masked_scatter(chosen, best_ids)),
        }

    def _fill(self, text: str, tokens: list[str]) -> str:
        """The user's own text, with each mask replaced by the next of `tokens`."""

        def replace(match: re.Match[str]) -> str:
            token = tokens.pop(0)
            if token.startswith("##"):  # a word piece joins the word before it
                return token.removeprefix("##")
            return match["space"] + token

        mask_token = re.escape(self.tokenizer.mask_token)
        return re.sub(rf"(?P<space>\s*)(?:\[MASK\]|{mask_token})", replace, text)

    def usage(self, model: nn.Module) -> str:
        return f"""
from transformers import pipeline

fill = pipeline("fill-mask", model=NAME)


def predict(text):
    return fill(text.replace("[MASK]", fill.tokenizer.mask_token), top_k={self.top_k})
"""


def _content(record: Record, column: str) -> str:
    """Return what a document is known by: its text, or the ids of one that came tokenized."""
    return str(record[column]) if column == "input_ids" else text_of(record, column)


def _is_id_list(value: Json, vocab_size: int) -> bool:
    if not isinstance(value, list):
        return False
    return all(type(token) is int and 0 <= token < vocab_size for token in value)


def _strip(ids: list[int], unwanted: set[int]) -> list[int]:
    """Like str.strip: drop the `unwanted` ids from both ends."""
    kept = [position for position, token in enumerate(ids) if token not in unwanted]
    if not kept:
        return []
    return ids[kept[0] : kept[-1] + 1]


def sample_text(folder: Path) -> None:
    """Split as sample://topics is, so that pretraining never sees the classifier's validation or test texts."""
    distinct_texts = dict.fromkeys(text for _, text in docstrings())
    for split in ("train", "valid", "test"):
        lines = [f"{text}\n" for text in distinct_texts if split_of(text) == split]
        (folder / f"{split}.txt").write_text("".join(lines), encoding="utf-8")
