"""Sentences for the infilling models, and texts with blanks to fill. One loader serves all three models."""

import functools
import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, Self, TypedDict, cast

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from base.holding_out import WAY_OUT, Rows
from base.seen_rows import is_seen, row_keys, text_key
from data_loader.readers import Record
from data_loader.sample_data import docstrings, write_splits
from data_loader.text_loader import TextLoader, note_truncated, pad, text_keys, text_of
from options.tokens.cache import encode_in_pieces
from utils.errors import ConfigError, DataError, shorten
from utils.log import log
from utils.pretrained import Tokenizer, unknown_token_id
from utils.text.long_texts import LONG, batches, cut_text
from utils.text.tokenizers import fit_tokenizer
from utils.types import Checkpoint, Json, JsonObject, State
from utils.validation import Fraction

BLANK = re.compile(r"(_{3,}|<blank(?:_\d+)?>)")
MAX_INPUT = 10_000  # tokens in a text to fill, which cannot be truncated; attention over more takes gigabytes
_JOINED = "joined sentences"  # in place of a column's name, in the record of which rows are held out


class _Token(NamedTuple):
    id: int
    text: str  # the word as it was written, on its first token, so that even an unknown one can be given back
    ends_word: bool


class _Target(TypedDict):
    """A batch's target, with one entry per sentence in each field."""

    lengths: Tensor  # in tokens
    words: Tensor  # how many
    text: list[str]
    given: list[list[str]]  # the `text` of each token that is not hidden


class _Filling(TypedDict):
    """What a model's `predict` gives for a sentence: the text in each gap between its given tokens."""

    start: list[str]
    end: list[str]
    steps: NotRequired[list[list[str]]]


Sentence = list[_Token]
Example = tuple[dict[str, object], dict[str, object]]
Batch = tuple[dict[str, Tensor], _Target]

# Placeholders for the blanks in a user's text: ___ becomes one _ANY_LENGTH, and <blank_n> n of _ONE_TOKEN.
_ANY_LENGTH = _Token(0, "___", ends_word=True)
_ONE_TOKEN = _Token(0, "<blank_1>", ends_word=True)


class _Sentences(NamedTuple):
    tokens: list[Sentence]  # without the end token
    row_keys: np.ndarray

    def at(self, indices: np.ndarray) -> "_Sentences":
        return _Sentences([self.tokens[index] for index in indices], self.row_keys[indices])


class InfillingDataset:
    """Rows of tokens. With `blank_share` they are whole sentences, and without it they have blanks of their own."""

    def __init__(self, rows: list[Sentence], blank_share: float | None) -> None:
        self.rows = rows
        self.blank_share = blank_share
        self.lengths = np.array([len(row) for row in rows], dtype=np.int32)
        self.records: list[Record] = []  # where each row came from, for its other columns
        self.text_keys: np.ndarray | None = None
        self.group_keys: np.ndarray | None = None
        self.row_keys: np.ndarray | None = None  # see base/seen_rows.py
        self.joined: _Sentences | None = None  # those that the rows are made of, with join_sentences

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        """Every random choice is made or seeded here, so none depends on the rest of the batch."""
        row = self.rows[index]
        length = len(row)
        word_ends = [token.ends_word for token in row]
        if self.blank_share is None:
            hidden = [token is _ANY_LENGTH or token is _ONE_TOKEN for token in row]
        else:
            hidden = _hide_words(row, self.blank_share)

        data: dict[str, object] = {
            "tokens": [token.id for token in row],
            "lengths": length,
            "order": random.sample(range(length), length),  # the step at which each token is written
            "progress": random.getrandbits(23) / 2**23,  # stays below 1 in float32, even when multiplied
            "seed": random.getrandbits(63),
            # The rest is for filling.
            "hidden": hidden,
            "word_ends": word_ends,
            "lacks_length": any(token is _ANY_LENGTH for token in row),
            "demands_length": any(token is _ONE_TOKEN for token in row),
        }
        target: dict[str, object] = {
            "lengths": length,
            "words": sum(word_ends),
            "text": " ".join(token.text for token in row if token.text),
            "given": [token.text for token, hide in zip(row, hidden, strict=True) if not hide],
        }
        return data, target


def _hide_words(row: Sentence, share: float) -> list[bool]:
    """For each token, whether it is hidden. Whole words are drawn at random, and the end token never is."""
    word_of_token = []
    candidates = set()
    word = 0
    for token in row:
        word_of_token.append(word)
        if token.text:
            candidates.add(word)
        if token.ends_word:
            word += 1

    count = int(share * len(candidates) + 0.5)  # halves round up, unlike with round()
    chosen = set(random.sample(sorted(candidates), count))
    return [word in chosen for word in word_of_token]


class InfillingLoader(TextLoader[Record, list[_Filling]]):
    """One sentence a row. Words are what spaces separate, and the tokenizer is given one at a time."""

    dataset: InfillingDataset
    takes_group_column = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        text_column: str = "text",
        max_length: PositiveInt | None = None,
        add_eos: bool = False,
        join_sentences: bool = False,
        blank_share: Fraction = 0.3,
        drop_overlap: bool = False,
        **options: Json,
    ) -> None:
        super().__init__(**options)
        self.text_column = text_column
        self.key_columns = [text_column]
        self.shown_columns = [text_column]
        self.files.name_columns(text_column=text_column)
        self.blank_share = blank_share
        self.join_sentences = join_sentences
        self.drop_overlap = drop_overlap

        records = self.read_splits(self._read)
        texts, groups = self._texts_of(records)
        corpus = texts.get("train") or texts.get("test") or []
        self.tokenizer = fit_tokenizer(tokenizer, lambda: (f" {text}" for text in corpus))

        self.non_words = _non_word_ids(self.tokenizer)
        self.space = _word_prefix(self.tokenizer)
        self.max_length = max_length or self._length_for([] if join_sentences else corpus)
        self.ending: Sentence = []  # what follows each sentence
        if add_eos:
            self.ending.append(self._end_token())

        datasets = self._datasets(texts, groups)
        if self.files.keeps_columns and not join_sentences:
            for split, dataset in datasets.items():
                dataset.records = records[split]
        self.start(datasets, self.collate)

    # From the files to batches.

    def _texts_of(self, records: dict[str, list[Record]]) -> tuple[dict[str, list[str]], np.ndarray | None]:
        """Return the texts of each split in use, and the training texts' groups."""
        if self.drop_overlap and "train" in self.splits:
            records["train"] = self._without_overlap(records["train"])
        texts = {split: [self._sentence(record) for record in records[split]] for split in records}
        groups = self.group_keys(records.get("train", []))
        return {split: texts[split] for split in self.splits}, groups

    def _read(self, split: str) -> list[Record]:
        return list(self.files.read(split, [self.text_column, *self.group_columns(split)]))

    def _sentence(self, record: Record) -> str:
        """With single spaces between words, so that texts which differ only in spacing are equal."""
        return " ".join(text_of(record, self.text_column).split())

    def _without_overlap(self, records: list[Record]) -> list[Record]:
        held_out: set[str] = set()
        for split in ("valid", "test"):
            if split in self.files.patterns:
                held_out.update(map(self._sentence, self._read(split)))

        kept = [record for record in records if self._sentence(record) not in held_out]
        if not kept:
            raise DataError("data_loader.args.drop_overlap leaves nothing: every training text is in valid or test.")
        dropped = len(records) - len(kept)
        log.info("Left out %d of %d training texts, which occur in valid or test.", dropped, len(records))
        return kept

    def _length_for(self, texts: list[str]) -> int:
        """Return a max_length with room to spare. Long rows are slow, so the longest 1% cannot raise it past 512.

        It is a power of two, so that an LBLM's weights fit other data of much the same length.
        """
        lengths = [len(row) for row in self._tokenize(texts, MAX_INPUT)] or [0]
        needed = max(64, min(1.25 * max(lengths), 512), np.quantile(lengths, 0.99, method="higher") + 1)
        return min(2 ** math.ceil(math.log2(needed)), MAX_INPUT)

    def _datasets(self, texts: dict[str, list[str]], groups: np.ndarray | None) -> dict[str, InfillingDataset]:
        """With what is needed to hold rows out, or where sentences are joined, with those already held out."""
        if not self.options.get("validation_split"):
            return {split: self._dataset(self._sentences(texts[split], split)) for split in self.splits}

        checkpoint = self.history.checkpoint
        record = checkpoint.get("held_out") or {}
        if "format_1" in record and self.drop_overlap:
            self._check_same_test_files(checkpoint)
        if self.join_sentences and ("format_1" in record or record.get("columns") == [_JOINED]):
            return {"train": self._joined_before_splitting(texts["train"], record)}

        sentences = self._sentences(texts["train"], "train")
        keys = sentences.row_keys[:, 0]
        if not self.join_sentences:
            train = self._dataset(sentences)
            train.text_keys = keys
            train.group_keys = groups
            return {"train": train}

        # Split first: a joined row holds parts of several sentences, and every row changes when one is inserted.
        rows = Rows(len(keys), keys=keys, groups=groups, row_keys=sentences.row_keys)
        split = self.split_training_rows(rows, self.take_validation_split())
        return {"train": self._dataset(sentences.at(split.kept)), "valid": self._dataset(sentences.at(split.held_out))}

    def _check_same_test_files(self, checkpoint: Checkpoint) -> None:
        """With drop_overlap they decide the training rows, from which a format 1 split is drawn again."""
        before = checkpoint.get("data_files", {}).get("test", {})
        if list(before.values()) != list(self.fingerprints().get("test", {}).values()):
            raise DataError(
                f"The test data has changed, and this checkpoint is too old to say which rows it held out. {WAY_OUT}"
            )

    def _joined_before_splitting(self, texts: list[str], record: State) -> InfillingDataset:
        """A run that began in format 1 holds out joined rows. They can be found again only if none has changed."""
        train = self._dataset(self._sentences(texts, "train"))
        self.key_columns = [_JOINED]
        train.text_keys = np.array([text_key(*(str(token.id) for token in row)) for row in train.rows])
        train.row_keys = train.text_keys[:, None]
        train.joined = None
        if "format_1" not in record and record.get("digest") != Rows(len(train), keys=train.text_keys).digest():
            raise DataError(f"This run holds out rows of joined sentences, and those rows have changed. {WAY_OUT}")
        return train

    def _end_token(self) -> _Token:
        eos_id = _eos_id(self.tokenizer)
        if eos_id is None or self.max_length == 1:
            raise ConfigError("data_loader.args.add_eos needs a tokenizer with an end token, and max_length above 1.")
        return _Token(eos_id, "", ends_word=True)

    def _tokenize_words(self, texts: Iterable[str], limit: int | None = None) -> dict[str, list[_Token]]:
        """The tokens of each word in `texts`. What a model cannot write, such as a literal [PAD], is unknown.

        Of a very long word only the first `limit` tokens are needed, or with None all of them.
        """
        words = {word for text in texts for word in _words(text)}

        unknown_id = self.tokenizer.unk_token_id
        if unknown_id is None:
            unknown_id = self.tokenizer.encode("?", add_special_tokens=False)[0]

        word_tokens = {}
        for word, ids in self._encode_words(words, limit):
            writable = [unknown_id if token_id in self.non_words else token_id for token_id in ids]
            word_tokens[word] = _tokens_of_word(word, writable or [unknown_id])
        return word_tokens

    def _encode_words(self, words: set[str], limit: int | None) -> Iterator[tuple[str, list[int]]]:
        for batch in batches([word] for word in words if len(word) <= LONG):
            prefixed = [self.space + word for (word,) in batch]
            encoded = self.tokenizer(prefixed, add_special_tokens=False)["input_ids"]
            for (word,), ids in zip(batch, encoded, strict=True):
                yield word, ids

        for word in words:
            if len(word) > LONG:
                # Cut it even if all is needed: a word that is one unknown token would be one in each piece.
                text = cut_text(self.tokenizer, self.space + word, limit or LONG, side="right")
                ids = encode_in_pieces(self.tokenizer, text)
                if limit is None and len(ids) > LONG:
                    ids = encode_in_pieces(self.tokenizer, self.space + word)
                yield word, ids

    def _tokenize(self, texts: list[str], limit: int | None) -> list[Sentence]:
        """Return each text's tokens. One that has more than `limit` may lose some, but keeps more than that."""
        if limit:
            texts = [_first_words(text, limit + 1) for text in texts]  # as each has a token
        word_tokens = self._tokenize_words(texts, limit)
        return [[token for word in _words(text) for token in word_tokens[word]] for text in texts]

    def _sentences(self, texts: list[str], split: str) -> _Sentences:
        """Return them as the model reads them: truncated, unless they are to be joined."""
        rows = self._tokenize(texts, None if self.join_sentences else self.max_length)
        if not self.join_sentences:
            room = self.max_length - len(self.ending)
            note_truncated(split, sum(len(row) > room for row in rows), len(rows), "max_length", self.max_length)
            rows = [row[:room] for row in rows]
        self._check_unknown(rows, split)
        return _Sentences(rows, row_keys(text_keys(texts), ([token.id for token in row] for row in rows)))

    def _check_unknown(self, rows: list[Sentence], split: str) -> None:
        """Count the unknown tokens, which are easy to predict. Refuse to begin training on little else."""
        unknown_id = unknown_token_id(self.tokenizer)
        unknown = sum(token.id == unknown_id for row in rows for token in row)
        tokens = sum(map(len, rows))
        counted = f"{split}: {unknown:,} of {tokens:,} tokens are unknown to the tokenizer"
        if split == "train" and not self.history.checkpoint and unknown > max(tokens / 2, 100):
            raise DataError(f"{counted}. Set tokenizer.type to bpe, which reads any text.")
        if unknown:
            log.info(f"{counted}, and count as one word.")

    def _dataset(self, sentences: _Sentences) -> InfillingDataset:
        if self.join_sentences:
            dataset = InfillingDataset(self._pack(sentences.tokens), self.blank_share)
            dataset.joined = sentences
        else:
            dataset = InfillingDataset([row + self.ending for row in sentences.tokens], self.blank_share)
            dataset.row_keys = sentences.row_keys
        return dataset

    def _pack(self, rows: list[Sentence]) -> list[Sentence]:
        """Join the sentences end to end, and cut the result into rows of `max_length`."""
        stream: Sentence = []
        for row in rows:
            stream += row + self.ending
        starts = range(0, len(stream), self.max_length)
        return [stream[start : start + self.max_length] for start in starts]

    @staticmethod
    def collate(examples: list[Example]) -> Batch:
        """All of the data becomes tensors, padded with zeros. The target's texts stay in lists."""
        data_rows, target_rows = zip(*examples, strict=True)

        data = {}
        for key in data_rows[0]:
            column = [row[key] for row in data_rows]
            if isinstance(column[0], list):
                data[key] = pad(column, 0)
            else:
                data[key] = torch.tensor(column)
        for key in ("hidden", "word_ends"):  # `pad` gives integers
            data[key] = data[key].bool()

        target: dict[str, object] = {}
        for key in target_rows[0]:
            target[key] = [row[key] for row in target_rows]
        for key in ("lengths", "words"):
            target[key] = torch.tensor(target[key])
        return data, cast(_Target, target)

    # A row of joined sentences is known by those sentences.

    def trained_keys(self) -> np.ndarray:
        if self.join_sentences and self.dataset.joined:
            return self.dataset.joined.row_keys
        return super().trained_keys()

    def without_seen(self, seen: np.ndarray) -> Self:
        sentences = self.dataset.joined if self.join_sentences else None
        if sentences is None or self.score_trained_rows:
            return super().without_seen(seen)
        unseen = np.flatnonzero(~is_seen(sentences.row_keys, seen))
        if len(unseen) == len(sentences.tokens):
            return self
        loader = self.for_evaluation(self._dataset(sentences.at(unseen)))
        loader.rows_left_out = len(sentences.tokens) - len(unseen)
        return loader

    # For checkpoints.

    def describe(self) -> JsonObject:
        return {"max_length": self.max_length, "non_words": sorted(self.non_words)}

    def fingerprints(self) -> dict[str, dict[str, str]]:
        fingerprints = super().fingerprints()
        if self.drop_overlap and "test" in self.files.patterns:  # then the test files decide what is trained on
            fingerprints["test"] = self.files.digests("test")
        return fingerprints

    # Filling a user's texts.

    def input_columns(self) -> list[str]:
        return [self.text_column]

    def for_inputs(self, inputs: Sequence[Record | str]) -> Self:
        """Nothing is truncated here, as every word must come back."""
        texts = [self._input_text(item) for item in inputs]
        limit = max(MAX_INPUT, self.max_length)
        texts = [_first_words(text, limit + 1) for text in texts]  # one that loses any is refused below
        word_tokens = self._tokenize_words((BLANK.sub(" ", text) for text in texts), limit)
        rows = [self._parse(text, word_tokens) for text in texts]
        for number, row in enumerate(rows, self.inputs_before + 1):
            if len(row) > limit:
                raise DataError(f"Input {number} has over {limit:,} tokens. Split it into sentences.")
        if not self.join_sentences:
            rows = [row + self.ending for row in rows]

        too_long = sum(len(row) > self.max_length for row in rows)
        if too_long:
            log.info("%d inputs have more tokens than any that the model was trained on.", too_long)
        without_blank = sum(not BLANK.search(text) for text in texts)
        if without_blank:
            log.info("%d inputs have no blank. Write one as ___, <blank> or, for LBLM, <blank_3>.", without_blank)
        return self.for_evaluation(InfillingDataset(rows, blank_share=None))

    def _input_text(self, item: Record | str) -> str:
        if isinstance(item, str):
            return item
        return text_of(item, self.text_column)

    def _parse(self, text: str, word_tokens: dict[str, list[_Token]]) -> Sentence:
        """The tokens of a user's text, with placeholders for its blanks."""
        row: Sentence = []
        joined_length = 0.0  # blanks that touch are one blank
        spaced = BLANK.sub(r" \1 ", text)  # a blank may be written right against a word
        for word in spaced.split():
            if not BLANK.fullmatch(word):
                row += word_tokens[word]
                joined_length = 0.0
            elif word.startswith("<blank_"):
                digits = word.removeprefix("<blank_").removesuffix(">")
                length = float(digits)  # int() refuses very long numbers
                joined_length += length
                if length == 0 or joined_length > self.max_length:
                    raise DataError(f"{shorten(text)!r}: a blank's length must be from 1 to {self.max_length}.")
                row += [_ONE_TOKEN] * int(length)
            else:
                row.append(_ANY_LENGTH)
        return row

    def readable(self, output: list[_Filling], batch: MicroBatch[dict[str, Tensor], _Target]) -> list[JsonObject]:
        """Each sentence with its blanks ("text") and with them filled ("prediction")."""
        target = batch.target
        rows = []
        for filling, given, text in zip(output, target["given"], target["text"], strict=True):
            row: JsonObject = {}
            if self.dataset.blank_share is not None:  # we made the blanks, so we know what they hide
                row["original"] = text
            row["text"] = _interleave(filling["start"], given)
            row["prediction"] = _interleave(filling["end"], given)
            if "steps" in filling:
                row["steps"] = [_interleave(gaps, given) for gaps in filling["steps"]]
            rows.append(row)
        return rows

    def usage(self, model: nn.Module) -> str:
        class_name = type(model).__name__
        settings = {
            "max_length": self.max_length,
            "add_eos": bool(self.ending),
            "join_sentences": self.join_sentences,
        }
        return f"""
# Run this in the project that trained the model: it needs that code.
from recipes.infilling.loader import InfillingLoader
from recipes.infilling.models import {class_name}

model = {class_name}.from_pretrained(NAME)
settings = {settings}
loader = InfillingLoader(model.tokenizer, batch_size=1, training=False, **settings)


def predict(text):  # such as "the ___ was good ."
    inputs = loader.for_inputs([text])
    (batch,) = next(inputs.steps(0))
    return inputs.readable(model.predict(batch.data), batch)[0]["prediction"]
"""


def _words(text: str) -> Iterator[str]:
    """`text.split()`, without holding all the words of a very long text at once."""
    if len(text) <= LONG:
        return iter(text.split())
    return (match[0] for match in re.finditer(r"\S+", text))


def _first_words(text: str, count: int) -> str:
    if len(text) <= LONG:
        return text
    return " ".join(itertools.islice(_words(text), count))


def _eos_id(tokenizer: Tokenizer) -> int | None:
    """BERT's tokenizers have no end token, and end a sentence with their separator."""
    if tokenizer.eos_token_id is None:
        return tokenizer.sep_token_id
    return tokenizer.eos_token_id


def _non_word_ids(tokenizer: Tokenizer) -> set[int]:
    """What a model must never write: anything that looks like a blank, and special tokens but unknown and end."""
    ids = set(tokenizer.all_special_ids)
    for token, token_id in tokenizer.get_vocab().items():
        if BLANK.search(token):
            ids.add(token_id)
    return ids - {tokenizer.unk_token_id, _eos_id(tokenizer)}


def _word_prefix(tokenizer: Tokenizer) -> str:
    """A space for tokenizers, such as GPT-2's, that know the start of a word only by the space before it."""
    word = tokenizer.encode("a", add_special_tokens=False)
    twice = tokenizer.decode(word + word).strip()
    if " " in twice:  # it keeps words apart by itself
        return ""
    return " "


def _tokens_of_word(word: str, ids: list[int]) -> list[_Token]:
    is_whole = not word.endswith("@@")  # in text that is already split by BPE, @@ says that the word goes on
    last = len(ids) - 1
    tokens = [_Token(ids[0], word, ends_word=is_whole and last == 0)]
    for index in range(1, len(ids)):
        tokens.append(_later_token(ids[index], is_whole and index == last))
    return tokens


@functools.cache
def _later_token(token_id: int, ends_word: bool) -> _Token:
    """A token after the first of its word. They are shared, as there may be millions."""
    return _Token(token_id, "", ends_word)


def _interleave(gaps: list[str], given: list[str]) -> str:
    """The sentence: gap, given token, gap and so on, without the empty ones."""
    pairs = itertools.zip_longest(gaps, given)
    pieces = itertools.chain.from_iterable(pairs)
    return " ".join(piece for piece in pieces if piece)


def sample_infilling(folder: Path) -> None:
    """Short sentences, in lower case and with punctuation split off."""
    sentences: set[str] = set()
    for _, text in docstrings():
        sentences.update(re.split(r"(?<=\.) ", text.lower()))

    rows = []
    for sentence in sorted(sentences):
        if re.fullmatch(r"[a-z]+(,? [a-z]+){3,15}\.", sentence):  # 4 to 16 plain words
            spaced = re.sub(r"([,.])", r" \1", sentence)
            rows.append([spaced])
    write_splits(folder, ["text"], rows)
