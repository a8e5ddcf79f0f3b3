from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from base.batching import MicroBatch, hold_out
from data_loader.generation.pairs import Pair, read_pairs
from data_loader.generation.prompts import PromptFormat
from data_loader.readers.records import clean
from data_loader.text_loader import TextLoader, pad, text_of, warn_about_overlap, warn_about_tokens
from data_loader.tokenizers import fit_tokenizer
from utils.config.arguments import Positive
from utils.errors import ConfigError
from utils.pretrained import Tokenizer, unknown_token_id
from utils.seeding import generator
from utils.tensors import IGNORE


@dataclass
class _Example:
    """One input with one of its references. Only an input's first example is generated from."""

    pair: Pair
    context: list[int]  # what the target follows
    target: list[int]
    prompt: list[int] | None  # what to generate from, if anything


class _Examples(list[_Example]):
    lengths: np.ndarray


def _halved(pair: Pair) -> Pair:
    """A plain language model continues the user's text, or in evaluation the first half of a document."""
    if not pair.references:
        return pair
    text = pair.references[0]
    middle = space if (space := text.rfind(" ", 0, len(text) // 2 + 1)) > 0 else len(text) // 2
    return Pair(text[:middle], [text[middle:].strip()], pair.place)


class GenerationLoader(TextLoader):
    """A batch is (what TextGenerator takes, {"labels": [batch, length], "references": lists of strings})."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        encoder_decoder: bool = False,
        input_column: str | None = "text",
        target_column: str = "target",
        task_prompt: str | None = None,
        chat_template: bool = False,
        max_input_length: Positive = 128,
        max_target_length: Positive = 128,
        merge_references: bool = False,
        generate_limit: Positive | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.input_column, self.target_column, self.encoder_decoder = input_column, target_column, encoder_decoder
        if not input_column and (encoder_decoder or chat_template or task_prompt):
            raise ConfigError("data_loader.args: with no input_column, use a decoder-only model and no prompt.")

        pairs = self.read_splits(
            lambda split: read_pairs(self.files, split, input_column, target_column, merge_references)
        )
        # Held out by input, so that no input has references on both sides.
        if amount := self.options.pop("validation_split", None):
            parts = hold_out(len(pairs["train"]), amount, generator(self.options.get("seed", 0), "split"))
            pairs["train"], pairs["valid"] = ([pairs["train"][index] for index in part] for part in parts)
            self.splits.append("valid")
        warn_about_overlap({s: [(p.text or p.references[0], p.place) for p in found] for s, found in pairs.items()})

        source = pairs.get("train") or pairs.get("test") or []
        texts = [text for pair in source for text in (pair.text + (task_prompt or ""), *pair.references)]
        self.tokenizer = fit_tokenizer(tokenizer, lambda: texts)
        if task_prompt is None:  # a decoder-only model needs some sign of where the input ends
            task_prompt = "" if encoder_decoder or chat_template or not input_column else "\n"
        limits = max_input_length, max_target_length
        self.format = PromptFormat(self.tokenizer, encoder_decoder, task_prompt, chat_template, limits)
        limit = {"train": 0, "valid": generate_limit, "test": None}
        self.start({split: self._examples(pairs[split], split, limit[split]) for split in self.splits}, self.collate)

    def _examples(self, pairs: Sequence[Pair], source: str, limit: int | None) -> _Examples:
        """`limit` inputs, spread evenly, are generated from."""
        count = len(pairs) if limit is None else min(limit, len(pairs))
        chosen = {index * len(pairs) // count for index in range(count)}
        examples, cut_inputs, cut_targets = _Examples(), 0, 0
        for index, pair in enumerate(pairs):
            if self.input_column:
                context, cut = self.format.prompt(pair.text)
                shown, prompt = pair, context
            else:
                context, shown = self.format.start(""), _halved(pair)
                prompt = self.format.start(shown.text)
                if cut := len(prompt) > self.format.max_input:  # it is the end that is continued
                    prompt = context + prompt[len(context) - self.format.max_input :]
            cut_inputs += cut and (bool(self.input_column) or index in chosen)
            for number, reference in enumerate(pair.references or [""]):
                target, cut = self.format.target(reference, continues=bool(self.input_column))
                examples.append(_Example(shown, context, target, prompt if number == 0 and index in chosen else None))
                cut_targets += cut
        examples.lengths = np.array([len(example.context) + len(example.target) for example in examples])
        for side, rows, count, cut_rows in [
            ("input", [example.context for example in examples], len(pairs), cut_inputs),
            ("target", [example.target for example in examples], len(examples), cut_targets),
        ]:
            unknown = [token for row in rows for token in row].count(unknown_token_id(self.tokenizer))
            warn_about_tokens(source, count, cut_rows, sum(map(len, rows)), unknown, f"max_{side}_length")
        return examples

    def evaluation_order(self, indices: np.ndarray) -> np.ndarray:
        """Those to generate from come together, by the length of their prompts, to make full batches of them."""
        order = super().evaluation_order(indices)
        return order[np.argsort([-len(self.dataset[index].prompt or ()) for index in order], kind="stable")]

    def collate(self, examples: list[_Example]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Padding is told apart by length, never by id, as the pad token may be the end token."""
        limit = self.format.max_input + (0 if self.encoder_decoder else self.format.max_target)
        if self.encoder_decoder:
            inputs = [e.context for e in examples]
            labels = self.pad([e.target for e in examples], IGNORE, self.format.max_target)
        else:  # each position predicts the next token
            inputs = [e.context + e.target[:-1] for e in examples]
            labels = self.pad([[IGNORE] * (len(e.context) - 1) + e.target for e in examples], IGNORE, limit)
        data = {
            "input_ids": self.pad(inputs, self.tokenizer.pad_token_id, limit),
            "attention_mask": self.pad([[1] * len(ids) for ids in inputs], 0, limit),
            "targets": labels,
        }
        if any(example.prompt for example in examples):
            prompts = [example.prompt or [] for example in examples]
            data |= {"prompt_ids": pad(prompts, 0), "prompt_lengths": torch.tensor(list(map(len, prompts)))}
        return data, {"labels": labels, "references": [example.pair.references for example in examples]}

    def describe(self) -> dict[str, Any]:
        return {"lengths": [self.format.max_input, self.format.max_target], "end_token": self.format.end}

    def read_inputs(self, path: str) -> list[str]:
        column = self.input_column or self.target_column
        return [text_of(record, column) for record in self.input_records(path, [column])]

    def for_inputs(self, inputs: Sequence[str]) -> Self:
        return self.for_evaluation(self._examples([Pair(clean(text), [], "input") for text in inputs], "input", None))

    def usage(self, model: Any) -> str:
        auto, start = (
            ("AutoModelForSeq2SeqLM", "1") if self.encoder_decoder else ("AutoModelForCausalLM", "ids.shape[1]")
        )
        return f"""
import torch
from transformers import {auto}, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(NAME), {auto}.from_pretrained(NAME)


def predict(text):  # trained on prompts of up to {self.format.max_input} tokens
    {self.format.as_code(plain=not self.input_column)}
    output = model.generate(ids, attention_mask=torch.ones_like(ids))[0, {start}:]
    return tokenizer.decode(output, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
"""

    def readable(self, output: list[str | None], batch: MicroBatch) -> list[dict[str, Any] | None]:
        rows: list[dict[str, Any] | None] = []
        for index, text in zip(batch.indices, output, strict=True):
            pair = self.dataset[index].pair
            references = {"references": pair.references} if pair.references else {}
            rows.append(None if text is None else {"text": pair.text, **references, "prediction": text})
        return rows
