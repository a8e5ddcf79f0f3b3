"""What the loaders that pretrain share: a corpus of any size, held out by document and tokenized once."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, Self, TypeVar, cast

import numpy as np

from base.base_data_loader import Output
from base.holding_out import KEEPS_PARENT_SPLIT, WAY_OUT, remembered
from base.seen_rows import is_seen, text_key, token_key
from data_loader.readers import Record, read_records
from data_loader.text_loader import TextLoader, group_of, text_of
from options.tokens.cache import TokenRows, cached_keys, cached_rows, cached_tokenizer, tokenize_stream
from options.tokens.document_split import DocumentSplit, is_in
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.pretrained import Tokenizer, UntrainedTokenizer, frame_of
from utils.text.records import fold
from utils.types import Json, State

_SAMPLE = 1000  # documents on which a pretrained tokenizer is tried


class Corpus:
    """A data set over `rows`, each a document's ids and then a separator. A subclass makes examples of them."""

    rows: TokenRows
    lengths: np.ndarray  # of the examples
    document_keys: np.ndarray  # [documents, 2]: see base/seen_rows.py
    truncation: Json = None  # the settings by which `document` truncates, if it does

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> object:
        raise NotImplementedError

    def document(self, index: int) -> np.ndarray:
        """Return as much of it as the model reads, with the ids that a classifier would get."""
        raise NotImplementedError


Documents = TypeVar("Documents", bound=Corpus)


class CorpusLoader(TextLoader[str, Output], Generic[Documents, Output]):
    """A subclass calls this constructor and `prepare_tokenizer`, sets `separator`, and gives `corpora` to `start`."""

    takes_group_column = True
    cache_name: Json  # what tells a subclass's rows from another's in the cache
    separator: int  # the id that follows each document

    def __init__(self, text_column: str = "text", **options: Json) -> None:
        super().__init__(**options)
        self.text_column = text_column
        self.shown_columns = [text_column]
        self.files.name_columns(text_column=text_column)
        if self.fold:
            raise ConfigError("data_loader.args.folds needs rows that are held in memory, and a corpus is streamed.")
        self.hold_out = self.take_validation_split()
        self.document_split: DocumentSplit | None = None

    def prepare_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Hold documents out, and only then train a new tokenizer on the others, which TextLoader could not do."""
        if self.hold_out:
            self.document_split = self._split_documents()
            self.held_out_record = self.document_split.record
            self.splits.append("valid")
        self.tokenizer = self._fit_tokenizer(tokenizer)
        self.frame = frame_of(self.tokenizer)

    def corpora(self) -> dict[str, Documents]:
        """Return the data set of each split."""
        datasets = {split: self._corpus(split) for split in self.splits}
        self.document_split = None  # or a spawned worker would be sent its hashes
        return datasets

    def _corpus_of(self, rows: TokenRows) -> Documents:
        """Return the subclass's data set over these documents."""
        raise NotImplementedError

    def read_documents(self, split: str, columns: list[str]) -> Iterator[Record]:
        """Yield a record for each document in the split's files. The first of `columns` has its text or its ids."""
        return self.files.read(split, columns)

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
        for record in self.read_documents(split, columns):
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
        return [self.cache_name, files, self.text_column, self.group_column, self.files.options, self.files.skip_empty]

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
        records = self.read_documents(source, [column, *self.group_columns(source)])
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
        surrounding = {self.tokenizer.pad_token_id, self.separator, *opening, *closing}
        for record, column in self._documents(split):
            ids = record[column]
            if not _is_id_list(ids, vocab_size):
                raise DataError(
                    f"{record.place}: {column} should list ids below {vocab_size}. Is the tokenizer its own?"
                )
            yield strip_ids(ids, surrounding)

    def _token_ids(self, split: str) -> Iterator[list[int]]:
        if self._column(self._source(split)) == "input_ids":
            return self._pretokenized_ids(split)
        return tokenize_stream(self.tokenizer, self._texts(split))

    def _token_rows(self, split: str, empty: list[int]) -> Iterator[list[int]]:
        """Yield the ids of each document, and then a separator. Those with no ids have their numbers put in `empty`."""
        for number, ids in enumerate(self._token_ids(split)):
            if ids:
                yield [*ids, self.separator]
            else:
                empty.append(number)

    def _documents_in(self, rows: TokenRows, split: str) -> Iterator[tuple[Record, str]]:
        """Yield what `_documents` does, for just those that have one of the split's `rows`."""
        empty = set(rows.info["notes"])
        return (document for number, document in enumerate(self._documents(split)) if number not in empty)

    def _corpus(self, split: str) -> Documents:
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
        key = [rows.folder.name, corpus.truncation or True]
        corpus.document_keys = cached_keys(key, lambda: self._document_keys(split, corpus)).reshape(-1, 2)
        return corpus

    # A row is a document. Its keys are those that a classifier gives the same text.

    def _document_keys(self, split: str, corpus: Corpus) -> Iterator[int]:
        for index, (record, column) in enumerate(self._documents_in(corpus.rows, split)):
            yield text_key(_content(record, column))
            yield token_key(corpus.document(index))

    def _packed_corpus(self) -> Documents | None:
        """Return the data set, if it is a corpus whose examples are not its documents."""
        if isinstance(self.dataset, Corpus) and self.row_keys() is None:
            return cast(Documents, self.dataset)
        return None

    def trained_keys(self) -> np.ndarray:
        corpus = self._packed_corpus()
        return super().trained_keys() if corpus is None else corpus.document_keys

    def without_seen(self, seen: np.ndarray) -> Self:
        """The other documents are packed afresh."""
        corpus = self._packed_corpus()
        if corpus is None or self.score_trained_rows:
            return super().without_seen(seen)
        return self._without(corpus, is_seen(corpus.document_keys, seen))

    def _without(self, corpus: Documents, dropped: np.ndarray) -> Self:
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
        """For a teacher: a second corpus, whose tokens are learnt from its predictions alone."""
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

    def input_columns(self) -> list[str]:
        return [self.text_column]

    def as_input(self, record: Record) -> str:
        return text_of(record, self.text_column)


def _content(record: Record, column: str) -> str:
    """Return what a document is known by: its text, or the ids of one that came tokenized."""
    return str(record[column]) if column == "input_ids" else text_of(record, column)


def _is_id_list(value: Json, vocab_size: int) -> bool:
    if not isinstance(value, list):
        return False
    return all(type(token) is int and 0 <= token < vocab_size for token in value)


def strip_ids(ids: list[int], unwanted: set[int]) -> list[int]:
    """Like str.strip: drop the `unwanted` ids from both ends."""
    kept = [position for position, token in enumerate(ids) if token not in unwanted]
    if not kept:
        return []
    return ids[kept[0] : kept[-1] + 1]
