"""A corpus of any size as masked blocks of tokens."""

import re
from collections.abc import Sequence
from typing import Self, TypedDict

import numpy as np
from pydantic import PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from data_loader.text_loader import note_truncated
from options.tokens.cache import TokenRows
from options.tokens.corpus import CorpusLoader
from options.tokens.masking import Masker
from recipes.masked_lm.corpus import Example, MaskedCorpus, MaskedInputs
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.pretrained import Tokenizer
from utils.tensors import IGNORE, logits_of
from utils.text.long_texts import cut_text
from utils.text.records import clean
from utils.types import Json, JsonObject, Nested
from utils.validation import Fraction

BLOCK_LENGTH = 128  # of packed examples, unless the config or the model says otherwise

_Batch = MicroBatch[dict[str, Tensor], Tensor]


class _Candidate(TypedDict):
    """One of the likeliest tokens for a masked position."""

    token: str
    probability: float


class MaskedLMLoader(CorpusLoader[MaskedCorpus, Nested]):
    """A batch is ({input_ids, positions, attention_mask if padded}, labels), each [batch, length]."""

    dataset: MaskedCorpus | MaskedInputs
    cache_name = "masked_lm"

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
        super().__init__(text_column, **options)
        self.pack = pack
        self.top_k = top_k
        if not mask_rate and "train" in self.splits and not self.history.checkpoint:
            raise ConfigError("data_loader.args.mask_rate is 0, so there would be nothing to learn.")

        self.prepare_tokenizer(tokenizer)
        self.masker = Masker(self.tokenizer, mask_rate, mask_split, whole_word)
        _, closing = self.frame
        self.separator = closing[-1] if closing else self.tokenizer.pad_token_id
        self.max_length = max_length or (min(self.model_limit(), BLOCK_LENGTH) if pack else self.model_limit())
        if self.max_length <= sum(map(len, self.frame)):
            raise ConfigError(f"data_loader.args.max_length: {self.max_length} leaves no room for text.")
        self.start(self.corpora(), self.collate)

    def _corpus(self, split: str) -> MaskedCorpus:
        corpus = super()._corpus(split)
        note_truncated(split, corpus.cut, len(corpus.rows), "max_length", self.max_length)
        return corpus

    def _corpus_of(self, rows: TokenRows) -> MaskedCorpus:
        corpus = MaskedCorpus(rows, self.frame, self.max_length, self.pack, self.masker)
        corpus.keeps_end = self.tokenizer.truncation_side == "left"
        corpus.truncation = None if self.pack else [self.max_length, corpus.keeps_end]
        return corpus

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
