"""Sentences for the infilling models, and texts with blanks to fill. One loader serves all three models."""

import itertools
import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from base.batching import MicroBatch
from data_loader.readers import Record
from data_loader.sample_data import docstrings, write_splits
from data_loader.text_loader import TextLoader, pad, text_of, warn_about_overlap, warn_about_tokens
from data_loader.tokenizers import fit_tokenizer
from utils.config.arguments import Positive, Share
from utils.errors import ConfigError, DataError, shorten
from utils.log import log
from utils.pretrained import Tokenizer

BLANK = re.compile(r"(_{3,}|<blank(?:_\d+)?>)")

Example = tuple[dict[str, Any], dict[str, Any]]


class _Token(NamedTuple):
    id: int
    text: str  # the word as it was written, on its first token, so that even an unknown one can be given back
    ends_word: bool


# What stands in a user's text for ___, and n times over for <blank_n>.
_ANY_LENGTH, _ONE_TOKEN = _Token(0, "___", True), _Token(0, "<blank_1>", True)


class InfillingDataset:
    """Rows of tokens. With `blank_share` they are whole sentences, and without it they have blanks of their own."""

    def __init__(self, rows: list[list[_Token]], blank_share: float | None) -> None:
        self.rows, self.blank_share = rows, blank_share
        self.lengths = np.array([len(row) for row in rows], dtype=np.int32)

    def __len__(self) -> int:
        return len(self.rows)

    def _hidden(self, row: list[_Token]) -> list[bool]:
        if self.blank_share is None:
            return [token is _ANY_LENGTH or token is _ONE_TOKEN for token in row]
        word_of = list(itertools.accumulate((token.ends_word for token in row[:-1]), initial=0))
        words = sorted({word for word, token in zip(word_of, row, strict=True) if token.text})
        chosen = set(random.sample(words, int(self.blank_share * len(words) + 0.5)))
        return [word in chosen for word in word_of]

    def __getitem__(self, index: int) -> Example:
        """Every random choice is made or seeded here, so none depends on the rest of the batch."""
        row = self.rows[index]
        hidden = self._hidden(row)
        data = {
            "tokens": [token.id for token in row],
            "lengths": len(row),
            "order": random.sample(range(len(row)), len(row)),
            "progress": random.getrandbits(23) / 2**23,  # stays below 1 in float32, even when multiplied
            "seed": random.getrandbits(63),
            # The rest is for filling.
            "hidden": hidden,
            "word_ends": [token.ends_word for token in row],
            "lacks_length": any(token is _ANY_LENGTH for token in row),
            "demands_length": any(token is _ONE_TOKEN for token in row),
        }
        target = {
            "lengths": len(row),
            "words": sum(token.ends_word for token in row),
            "text": " ".join(token.text for token in row if token.text),
            "given": [token.text for token, hide in zip(row, hidden, strict=True) if not hide],
        }
        return data, target


class InfillingLoader(TextLoader):
    """One sentence a row. Words are what spaces separate, and the tokenizer is given one at a time."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        text_column: str = "text",
        max_length: Positive = 64,
        add_eos: bool = False,
        join_sentences: bool = False,
        blank_share: Share = 0.3,
        drop_overlap: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.text_column, self.max_length, self.blank_share = text_column, max_length, blank_share
        self.join_sentences, self.drop_overlap = join_sentences, drop_overlap
        texts = self.read_splits(self._read)
        if drop_overlap and "train" in self.splits:
            texts["train"] = self._without_overlap(texts["train"])
        if not drop_overlap:
            warn_about_overlap({split: [(text, repr(shorten(text))) for text in rows] for split, rows in texts.items()})
        texts = {split: texts[split] for split in self.splits}
        source = texts.get("train") or texts.get("test") or []
        self.tokenizer = tokenizer = fit_tokenizer(tokenizer, lambda: (f" {text}" for text in source))

        eos = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if add_eos and (eos is None or max_length == 1):
            raise ConfigError("data_loader.args.add_eos needs a tokenizer with an end token, and max_length above 1.")
        self.ending = [_Token(eos, "", True)] if add_eos else []
        blanks = [index for token, index in tokenizer.get_vocab().items() if BLANK.search(token)]
        self.non_words = {*tokenizer.all_special_ids, *blanks} - {tokenizer.unk_token_id, eos}
        # Some tokenizers, such as GPT-2's, know the start of a word only by the space before it.
        self.space = "" if " " in tokenizer.decode(2 * tokenizer.encode("a", add_special_tokens=False)).strip() else " "
        self.start({split: self._dataset(rows, split) for split, rows in texts.items()}, self.collate)

    def _read(self, split: str) -> list[str]:
        return [" ".join(text_of(row, self.text_column).split()) for row in self.files.read(split, [self.text_column])]

    def _without_overlap(self, texts: list[str]) -> list[str]:
        held = {text for split in ("valid", "test") if split in self.files.patterns for text in self._read(split)}
        kept = [text for text in texts if text not in held]
        if not kept:
            raise DataError("data_loader.args.drop_overlap leaves nothing: every training text is in valid or test.")
        log.info("Left out %d of %d training texts, which occur in valid or test.", len(texts) - len(kept), len(texts))
        return kept

    def _spell(self, texts: Iterable[str]) -> dict[str, list[_Token]]:
        """The tokens of each word in `texts`. What a model cannot write, such as a literal [PAD], is unknown."""
        words = sorted({word for text in texts for word in text.split()})
        encoded = self.tokenizer([self.space + word for word in words or [""]], add_special_tokens=False)["input_ids"]
        stand_in = self.tokenizer.unk_token_id
        if stand_in is None:
            stand_in = self.tokenizer.encode("?", add_special_tokens=False)[0]
        spellings = {}
        for word, ids in zip(words, encoded, strict=False):
            ids = [stand_in if index in self.non_words else index for index in ids] or [stand_in]
            last = -1 if word.endswith("@@") else len(ids) - 1
            spellings[word] = [_Token(index, "" if n else word, n == last) for n, index in enumerate(ids)]
        return spellings

    def _dataset(self, texts: list[str], split: str) -> InfillingDataset:
        spellings = self._spell(texts)
        rows = [[token for word in text.split() for token in spellings[word]] for text in texts]
        room = self.max_length - len(self.ending)
        cut = 0 if self.join_sentences else sum(len(row) > room for row in rows)
        unknown = [token.id for row in rows for token in row].count(self.tokenizer.unk_token_id)
        warn_about_tokens(split, len(rows), cut, sum(map(len, rows)), unknown, f"max_length ({self.max_length})")
        if self.join_sentences:
            stream = [token for row in rows for token in row + self.ending]
            rows = [stream[start : start + self.max_length] for start in range(0, len(stream), self.max_length)]
        else:
            rows = [row[:room] + self.ending for row in rows]
        return InfillingDataset(rows, self.blank_share)

    @staticmethod
    def collate(examples: list[Example]) -> Example:
        data, target = ({key: [row[key] for row in rows] for key in rows[0]} for rows in zip(*examples, strict=True))
        tensors = {key: pad(rows, 0) if isinstance(rows[0], list) else torch.tensor(rows) for key, rows in data.items()}
        masks = {key: tensors[key].bool() for key in ("hidden", "word_ends")}
        return tensors | masks, target | {key: torch.tensor(target[key]) for key in ("lengths", "words")}

    def describe(self) -> dict[str, Any]:
        return {"max_length": self.max_length, "non_words": sorted(self.non_words)}

    def fingerprints(self) -> dict[str, dict[str, str]]:
        shapes_training = self.drop_overlap and "test" in self.files.patterns
        return super().fingerprints() | ({"test": self.files.digests("test")} if shapes_training else {})

    def read_inputs(self, path: str) -> list[Record]:
        return self.input_records(path, [self.text_column])

    def for_inputs(self, inputs: Sequence[Any]) -> Self:
        """Nothing is cut here, as every word must come back."""
        texts = [text if isinstance(text, str) else text_of(text, self.text_column) for text in inputs]
        spellings = self._spell(BLANK.sub(" ", text) for text in texts)
        rows = [self._parse(text, spellings) + ([] if self.join_sentences else self.ending) for text in texts]
        if long := sum(len(row) > self.max_length for row in rows):
            log.warning("%d inputs have more tokens than any that the model was trained on.", long)
        if whole := sum(not BLANK.search(text) for text in texts):
            log.warning("%d inputs have no blank. Write one as ___, <blank> or, for LBLM, <blank_3>.", whole)
        return self.for_evaluation(InfillingDataset(rows, None))

    def _parse(self, text: str, spellings: dict[str, list[_Token]]) -> list[_Token]:
        row: list[_Token] = []
        run = 0.0  # blanks that touch are one blank
        for word in BLANK.sub(r" \1 ", text).split():
            if not BLANK.fullmatch(word):
                row, run = row + spellings[word], 0
            elif not word.startswith("<blank_"):
                row.append(_ANY_LENGTH)
            else:
                length = float(word.removeprefix("<blank_")[:-1])  # int() refuses very long numbers
                if not length or (run := run + length) > self.max_length:
                    raise DataError(f"{shorten(text)!r}: a blank's length must be from 1 to {self.max_length}.")
                row += [_ONE_TOKEN] * int(length)
        return row

    def usage(self, model: Any) -> str:
        settings = {"max_length": self.max_length, "add_eos": bool(self.ending), "join_sentences": self.join_sentences}
        return f"""
# Run this in the project that trained the model: it needs that code.
from data_loader.infilling import InfillingLoader
from model.infilling.models import {type(model).__name__}

model = {type(model).__name__}.from_pretrained(NAME)
settings = {settings}
loader = InfillingLoader(model.tokenizer, batch_size=1, training=False, **settings)


def predict(text):  # such as "the ___ was good ."
    inputs = loader.for_inputs([text])
    (batch,) = next(inputs.steps(0))
    return inputs.readable(model.predict(batch.data), batch)[0]["prediction"]
"""

    def readable(self, output: list[dict[str, Any]], batch: MicroBatch) -> list[dict[str, Any]]:
        rows = []
        for filled, given, text in zip(output, batch.target["given"], batch.target["text"], strict=True):
            row: dict[str, Any] = {} if self.dataset.blank_share is None else {"original": text}
            row |= {"text": _weave(filled["start"], given), "prediction": _weave(filled["end"], given)}
            if "steps" in filled:
                row["steps"] = [_weave(gaps, given) for gaps in filled["steps"]]
            rows.append(row)
        return rows


def _weave(gaps: list[str], given: list[str]) -> str:
    return " ".join(filter(None, itertools.chain(*itertools.zip_longest(gaps, given))))


def sample_infilling(folder: Path) -> None:
    """Short sentences, in lower case and with punctuation split off."""
    sentences = {part for _, text in docstrings() for part in re.split(r"(?<=\.) ", text.lower())}
    plain = sorted(text for text in sentences if re.fullmatch(r"[a-z]+(,? [a-z]+){3,15}\.", text))
    write_splits(folder, ["text"], [[re.sub(r"([,.])", r" \1", text)] for text in plain])
