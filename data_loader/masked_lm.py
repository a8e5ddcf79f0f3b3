"""A corpus of any size as masked blocks of tokens."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from base.batching import MicroBatch
from data_loader.masking import Masker
from data_loader.readers import Record, read_records
from data_loader.readers.records import clean
from data_loader.sample_data import docstrings, split_of
from data_loader.text_loader import TextLoader, text_of, warn_about_tokens
from data_loader.token_cache import TokenRows, cached_rows, cached_tokenizer, count_shared, tokenize_stream
from utils.config.arguments import Positive, Share
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.pretrained import Tokenizer, frame_of
from utils.tensors import IGNORE

Example = tuple[np.ndarray, np.ndarray]  # the ids to show, and the labels


class MaskedCorpus:
    """Each of `rows` is a document and then a separator. An example is a block of them, or one cut to size."""

    def __init__(
        self, rows: TokenRows, frame: tuple[list[int], list[int]], length: int, pack: bool, masker: Masker
    ) -> None:
        self.rows, self.frame, self.pack, self.masker = rows, frame, pack, masker
        marks = sum(map(len, frame))
        self.room, self.cut = length - marks, 0
        if pack:
            self.end = len(rows.tokens) - 1  # the frame closes the last document
            self.lengths = np.full(math.ceil(self.end / self.room), length, dtype=np.int32)
            self.lengths[-1:] -= -self.end % self.room
        else:
            self.lengths = rows.lengths()
            self.lengths += marks - 1
            self.cut = int((self.lengths > length).sum())
            self.lengths.clip(max=length, out=self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        if self.pack:
            ids = self.rows.tokens[index * self.room : min((index + 1) * self.room, self.end)]
        else:
            ids = self.rows[index][:-1][: self.room]
        return self.masker(np.concatenate([self.frame[0], ids, self.frame[1]]).astype(np.int64))


class MaskedInputs(list[Example]):
    """Texts that the user masked."""

    texts: list[str]
    lengths: np.ndarray


class MaskedLMLoader(TextLoader):
    """A batch is ({input_ids, positions, attention_mask if padded}, labels), each [batch, length]."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        text_column: str = "text",
        max_length: Positive = 128,
        pack: bool = True,
        mask_rate: Share = 0.15,
        mask_split: tuple[Share, Share, Share] = (0.8, 0.1, 0.1),
        whole_word: bool = False,
        top_k: Positive = 5,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.text_column, self.max_length, self.top_k = text_column, max_length, top_k
        # Held out by document and before the tokenizer is trained, which the base class could not do.
        self.hold_out = self.options.pop("validation_split", None) or 0
        self.splits += ["valid"] if self.hold_out else []
        source = "train" if "train" in self.files.patterns else "test"
        self.tokenizer = cached_tokenizer(self.splits and self._key(source), tokenizer, lambda: self._texts(source))
        self.masker = Masker(self.tokenizer, mask_rate, mask_split, whole_word)

        self.frame = frame_of(self.tokenizer)
        if max_length <= sum(map(len, self.frame)):
            raise ConfigError(f"data_loader.args.max_length: {max_length} leaves no room for text.")
        datasets = {split: self._corpus(split, pack) for split in self.splits}
        if "valid" in datasets and (shared := count_shared(datasets["valid"].rows, datasets["train"].rows)):
            log.warning("%d of %d valid texts also occur in train.", shared, len(datasets["valid"].rows))
        self.start(datasets, self.collate)

    def _source(self, split: str) -> str:
        return "train" if self.hold_out else split

    def _key(self, split: str) -> list[Any]:
        files = [[Path(name).suffixes, digest] for name, digest in self.files.digests(self._source(split)).items()]
        return ["masked_lm", split, files, self.text_column, self.hold_out, self.files.options, self.files.skip_empty]

    def _column(self, split: str) -> str:
        """The text column, or in pre-tokenized data that has none, input_ids."""
        for column in (self.text_column, "input_ids"):
            with contextlib.suppress(DataError):
                next(read_records(self.files.paths(split)[0], columns=[column], split=split, **self.files.options))
                return column
        return self.text_column  # reading it will say what is wrong

    def _documents(self, split: str) -> Iterator[tuple[Record, str]]:
        source = self._source(split)
        column, share = self._column(source), self.hold_out
        if share >= 1:
            share /= sum(1 for _ in self.files.read(source, [column]))
        for index, record in enumerate(self.files.read(source, [column])):
            held = round((index + 1) * share) > round(index * share)  # evenly spaced through the corpus
            if not share or held == (split == "valid"):
                yield record, column

    def _texts(self, split: str) -> Iterator[str]:
        for record, column in self._documents(split):
            if column == "input_ids":
                raise ConfigError("tokenizer: the data is already tokenized, so name the tokenizer that made it.")
            yield text_of(record, column)

    def _given_ids(self, split: str) -> Iterator[list[int]]:
        """Without the padding and the frame that they may have come with."""
        size, edges = len(self.tokenizer), {self.tokenizer.pad_token_id, *self.frame[0], *self.frame[1]}
        for record, column in self._documents(split):
            ids = record[column]
            if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < size for token in ids):
                raise DataError(f"{record.place}: {column} should list ids below {size}. Is the tokenizer its own?")
            inside = [position for position, token in enumerate(ids) if token not in edges]
            yield ids[inside[0] : inside[-1] + 1] if inside else []

    def _corpus(self, split: str, pack: bool) -> MaskedCorpus:
        def documents() -> Iterator[list[int]]:
            separator = (self.frame[1] or [self.tokenizer.pad_token_id])[-1]
            given = self._column(self._source(split)) == "input_ids"
            for ids in self._given_ids(split) if given else tokenize_stream(self.tokenizer, self._texts(split)):
                if ids:
                    yield [*ids, separator]

        rows = cached_rows(self._key(split), self.tokenizer, documents, split)
        if not len(rows):
            hint = " Change data_loader.args.validation_split; a document is a line or a row." if self.hold_out else ""
            raise DataError(f"The {split} data has no tokens.{hint}")
        corpus = MaskedCorpus(rows, self.frame, self.max_length, pack, self.masker)
        counts = len(rows), corpus.cut, len(rows.tokens) - len(rows), rows.info["unknown"]
        warn_about_tokens(split, *counts, f"max_length ({self.max_length})")
        return corpus

    def collate(self, examples: list[Example]) -> tuple[dict[str, Tensor], Tensor]:
        shown, labels = zip(*examples, strict=True)
        target = self.pad(labels, IGNORE, self.max_length)
        data = {
            "input_ids": self.pad(shown, self.tokenizer.pad_token_id, self.max_length),
            "positions": target != IGNORE,
        }
        if min(map(len, shown)) < target.shape[1]:  # attention is faster with no mask
            data["attention_mask"] = self.pad([np.ones_like(ids) for ids in shown], 0, self.max_length)
        return data, target

    def describe(self) -> dict[str, Any]:
        return {"max_length": self.max_length}

    def read_inputs(self, path: str) -> list[str]:
        return [text_of(record, self.text_column) for record in self.input_records(path, [self.text_column])]

    def for_inputs(self, inputs: Sequence[str]) -> Self:
        """[MASK] is understood whatever the tokenizer calls it."""
        dataset, mask = MaskedInputs(), self.tokenizer.mask_token
        dataset.texts = [clean(text) for text in inputs]
        for number, text in enumerate((text.replace("[MASK]", mask) for text in dataset.texts), 1):
            ids = np.array(self.tokenizer(text, truncation=True, max_length=self.max_length)["input_ids"])
            if (ids == self.masker.mask_id).sum() < text.count(mask):
                raise DataError(f"Input {number} has a mask past data_loader.args.max_length ({self.max_length}).")
            dataset.append((ids, np.where(ids == self.masker.mask_id, ids, IGNORE)))
        if unmasked := sum((labels == IGNORE).all() for _, labels in dataset):
            if unmasked == len(dataset):
                raise DataError('There is no [MASK] to fill. Try: "Return the [MASK] of the file."')
            log.warning("%d inputs have no [MASK], and come back unchanged.", unmasked)
        dataset.lengths = np.array([len(ids) for ids, _ in dataset])
        return self.for_evaluation(dataset)

    def readable(self, output: Tensor, batch: MicroBatch) -> list[dict[str, Any]]:
        """`output` is logits [positions of the whole batch, vocabulary]."""
        decode, positions, rows = self.tokenizer.decode, batch.data["positions"], []
        top = output.softmax(-1)[:, : len(self.tokenizer)].topk(min(self.top_k, len(self.tokenizer)))
        counts = positions.sum(1).tolist()
        for row, (chances, ids) in enumerate(zip(top.values.split(counts), top.indices.split(counts), strict=True)):
            index = batch.indices[row]
            candidates = [
                [{"token": decode([i]).strip(), "probability": float(f"{p:.6g}")} for i, p in zip(*pair, strict=True)]
                for pair in zip(ids.tolist(), chances.tolist(), strict=True)
            ]
            if isinstance(self.dataset, MaskedInputs):
                text = self.dataset.texts[index]
                fields = {"text": text, "prediction": self._fill(text, [options[0]["token"] for options in candidates])}
            else:
                shown, chosen = (
                    part[row, : self.dataset.lengths[index]] for part in (batch.data["input_ids"], positions)
                )
                fields = {
                    "text": decode(shown),
                    "label": decode(shown.where(~chosen, batch.target[row, : len(shown)])),
                    "prediction": decode(shown.masked_scatter(chosen, ids[:, 0])),
                }
            rows.append(fields | {"candidates": candidates})
        return rows

    def usage(self, model: Any) -> str:
        return f"""
from transformers import pipeline

fill = pipeline("fill-mask", model=NAME)


def predict(text):
    return fill(text.replace("[MASK]", fill.tokenizer.mask_token), top_k={self.top_k})
"""

    def _fill(self, text: str, tokens: list[str]) -> str:
        """The user's own text, with each mask replaced. A ##piece joins the word before it."""

        def replace(match: re.Match[str]) -> str:
            token = tokens.pop(0)
            return token[2:] if token.startswith("##") else match[1] + token

        return re.sub(rf"(\s*)(?:\[MASK\]|{re.escape(self.tokenizer.mask_token)})", replace, text)


def sample_text(folder: Path) -> None:
    """Split as sample://topics is, so that pretraining never sees the classifier's validation or test texts."""
    texts = list(dict.fromkeys(text for _, text in docstrings()))
    for split in ("train", "valid", "test"):
        lines = (f"{text}\n" for text in texts if split_of(text) == split)
        (folder / f"{split}.txt").write_text("".join(lines), encoding="utf-8")
