"""Batches for training a model to generate text, with the prompts to generate from in evaluation."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Protocol, Self, TypeAlias, TypedDict

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from base.base_model import model_hook
from base.batching import MicroBatch
from base.evaluation import Evaluator, method_of
from base.holding_out import Rows
from base.seen_rows import row_keys, text_key
from data_loader.data_files import Column, names_of
from data_loader.text_loader import TextLoader, note_truncated, pad, text_keys
from options.tokens.special import special_tokens
from recipes.generation.characters import missing_characters, with_characters
from recipes.generation.languages import check_languages, set_languages
from recipes.generation.limits import Limits, choose_limits
from recipes.generation.pairs import Pair, input_of, read_pairs, tidy
from recipes.generation.prompts import PromptFormat
from utils.errors import ConfigError, DataError, format_names
from utils.log import log
from utils.pretrained import Tokenizer
from utils.tensors import IGNORE
from utils.text.long_texts import LONG, cut_text
from utils.text.records import Record, fold
from utils.text.tokenizers import fit_tokenizer
from utils.types import Json, JsonObject, Unfinished
from utils.validation import validate

# An example's text, or several with num_return_sequences. None where it had no prompt.
Generated: TypeAlias = str | list[str] | None


@dataclass
class _Example:
    """One input with one of its references. Only an input's first example is generated from."""

    pair: Pair
    context: list[int]  # what the target follows
    target: list[int]
    prompt: list[int] | None  # what to generate from, if anything


class _Examples(list[_Example]):
    lengths: np.ndarray  # each example's tokens, for grouping by length
    row_keys: np.ndarray  # see base/seen_rows.py


class _Target(TypedDict):
    labels: Tensor  # [batch, length], for the loss
    references: list[list[str]]  # for the metrics on generated text


class _BaselineScorer(Protocol):
    """What options/statistics gives to `baselines`."""

    evaluator: Evaluator

    def of_outputs(self, outputs: Callable[[MicroBatch], list[Generated]]) -> dict[str, float]: ...


class GenerationLoader(TextLoader[str, list[Generated]]):
    """A batch is (what TextGenerator takes, {"labels": [batch, length], "references": lists of strings}).

    With no `input_column`, it trains a plain language model on the texts in `target_column`.
    """

    dataset: _Examples
    takes_group_column = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        encoder_decoder: bool = False,
        input_column: Column | None = "text",
        target_column: Column = "target",
        task_prompt: str | None = None,
        chat_template: bool = False,
        max_input_length: PositiveInt | None = None,
        max_target_length: PositiveInt | None = None,
        merge_references: bool = False,
        generate_limit: PositiveInt | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        add_characters: bool = True,
        output_format: JsonObject | None = None,  # from a checkpoint
        lengths: list[int] | None = None,  # likewise
        **options: Json,
    ) -> None:
        super().__init__(**options)
        self.input_column = input_column
        self.target_column = target_column
        self.takes_pseudo_targets = bool(input_column)
        if not target_column:
            raise ConfigError("data_loader.args.target_column must name a column.")
        self.key_columns = names_of([input_column or target_column])
        self.verbatim_columns = self.key_columns
        self.shown_columns = [input_column, target_column]
        self.files.name_columns(input_column=input_column, target_column=target_column)
        self.encoder_decoder = encoder_decoder
        if not input_column and (encoder_decoder or chat_template or task_prompt):
            raise ConfigError("data_loader.args: with no input_column, use a decoder-only model and no prompt.")
        targets_are_inputs = set(map(fold, self.key_columns)) & set(map(fold, names_of([target_column])))
        is_new_run = "train" in self.splits and not self.history.checkpoint
        if input_column and targets_are_inputs and is_new_run:
            raise ConfigError(
                "data_loader.args: input_column is also the target_column, so the model would learn to copy. "
                "For a plain language model, set input_column to null."
            )

        # The tokenizer and the lengths come from the training rows, or failing that from the test rows.
        pairs = self.read_splits(lambda split: self._read(split, merge_references))
        source = pairs.get("train") or pairs.get("test") or []
        texts = _tokenizer_texts(source, task_prompt or "")
        self.tokenizer = fit_tokenizer(tokenizer, lambda: texts)

        if task_prompt is None:
            task_prompt = ""
            if input_column and not encoder_decoder and not chat_template:
                task_prompt = "\n"  # a decoder-only model needs some sign of where the input ends
        if not self.history.checkpoint:
            prompts = (task_prompt + pair.text for pair in source)
            check_languages(self.tokenizer, source_language, target_language, prompts)
        task_prompt = set_languages(self.tokenizer, source_language, target_language) + task_prompt
        if is_new_run:
            self._fit_characters(source, add_characters)

        layout = functools.partial(PromptFormat, self.tokenizer, encoder_decoder, task_prompt, chat_template)
        if lengths:  # the last is the target's, in a checkpoint that has only two
            stored = validate(lengths, Annotated[list[PositiveInt], Field(min_length=2)], "data_loader.args.lengths")
            self.limits = Limits(
                max_input_length or stored[0], max_target_length or stored[1], max_target_length or stored[-1]
            )
        else:
            positions = self.model_limit()
            widest = layout((max_input_length or positions, max_target_length or positions))
            self.limits = choose_limits(widest, source, positions, max_input_length, max_target_length)
        self.format = layout((self.limits.input, self.limits.target))
        self.special_tokens = special_tokens(self.tokenizer)
        self.learnt_tokens: set[int] = set()  # those of them that the training targets spell out

        # The base class would hold out examples, which could leave an input with references on both sides.
        if amount := self.take_validation_split():
            pairs["train"], pairs["valid"] = self._hold_out_pairs(pairs["train"], amount)
            self.splits.append("valid")

        # Generating is slow, so validation may do it for only some inputs. None means all of them.
        generate_limits = {"train": 0, "valid": generate_limit, "test": None}
        datasets = {}
        for split in self.splits:
            datasets[split] = self._examples(pairs[split], split, generate_limits[split])
        self.output_format = self._describe_outputs(output_format or {}, pairs["train"] if "train" in datasets else [])
        self.start(datasets, self.collate)

    def _describe_outputs(self, earlier: JsonObject, trained_on: Sequence[Pair]) -> JsonObject:
        """How the model is to turn its ids into text: see decoding.py."""
        lead, lead_ids = self.format.lead()
        learnt = self.learnt_tokens | self._spelt_out(lead, lead_ids)
        learnt |= set(validate(earlier.get("learnt_tokens", []), list[int], "output_format.learnt_tokens"))
        has_whitespace = any(text != text.strip() for pair in trained_on for text in pair.references)
        return {
            "opening": self.format.target_opening,
            "closing": self.format.target_closing if self.encoder_decoder else [],
            "lead": lead if self.input_column else " ",
            "learnt_tokens": sorted(learnt - self.format.stops),
            "keeps_whitespace": has_whitespace or bool(earlier.get("keeps_whitespace")),
        }

    def _spelt_out(self, text: str, ids: list[int]) -> set[int]:
        """Return the special tokens among `ids` that are written in `text`."""
        return {token_id for token_id in self.special_tokens.keys() & ids if self.special_tokens[token_id] in text}

    def _read(self, split: str, merge_references: bool) -> list[Pair]:
        groups = self.group_columns(split)
        return read_pairs(self.files, split, self.input_column, self.target_column, merge_references, *groups)

    def _fit_characters(self, pairs: Sequence[Pair], add_characters: bool) -> None:
        """Add the characters that the tokenizer cannot write, or refuse if it does not know the language."""
        missing = missing_characters(self.tokenizer, (text for pair in pairs for text in pair.references))

        no_symbols = {ord(character): None for character in missing if not character.isalpha()}
        sample = [pairs[index] for index in evenly_spaced(len(pairs), 1000)]
        sides = {"text": [pair.text for pair in sample], "text_target": [pair.references[0] for pair in sample]}
        for side, whole_texts in sides.items():
            texts = [text[:LONG].translate(no_symbols) for text in whole_texts]
            self.check_tokens("train", texts, (self.tokenizer(**{side: t}, verbose=False)["input_ids"] for t in texts))

        if not missing:
            return
        problem = f"The tokenizer cannot write {format_names(map(repr, missing), 20)}, which the targets have"
        if not add_characters:
            log.info(f"{problem}, so the model never will.")
        elif self.history.init_checkpoint.get("config"):
            raise DataError(
                f"{problem}, and --init keeps its vocabulary. Export that run and give it as model.args.name, "
                "or set data_loader.args.add_characters to false to do without them."
            )
        else:
            self.tokenizer = with_characters(self.tokenizer, missing)

    def _hold_out_pairs(self, pairs: list[Pair], amount: float) -> tuple[list[Pair], list[Pair]]:
        """(kept, held out). A pair is known by its input, or for a plain language model by its text."""
        keys = np.array([text_key(pair.text) if pair.text else text_key(*pair.references) for pair in pairs])
        owners = np.arange(len(pairs))  # the pair that each row of the split stands for
        groups = None
        if self.group_column:  # a merged pair has a row in each of its groups, and so links them
            owners = np.repeat(owners, [len(pair.groups) for pair in pairs])
            groups = text_keys(group for pair in pairs for group in pair.groups)

        token_ids = (
            self.format.prompt(p.text) if p.text else self.format.target(p.references[0], False) for p in pairs
        )
        both_keys = row_keys(keys, (ids for ids, _ in token_ids))
        rows = Rows(len(owners), keys=keys[owners], groups=groups, row_keys=both_keys[owners])
        split = self.split_training_rows(rows, amount)
        kept = np.setdiff1d(owners, np.delete(owners, split.kept))
        held_out = np.unique(owners[split.held_out])
        return [pairs[index] for index in kept], [pairs[index] for index in held_out]

    def _examples(self, pairs: Sequence[Pair], source: str, generate_limit: int | None) -> _Examples:
        """An example for each reference. At most `generate_limit` inputs get a prompt to generate from."""
        to_generate = evenly_spaced(len(pairs), generate_limit)
        has_input = bool(self.input_column)
        examples = _Examples()
        cut_inputs = 0
        cut_targets = 0
        with_stops = []
        keys = []
        for index, pair in enumerate(pairs):
            if has_input:
                evaluated = pair
                question, prompt = self.format.fit(pair.text)
                input_was_cut = question != pair.text
                context = prompt
            else:
                # The loss is on the whole document. Only generation has an input, the document's first half.
                evaluated = _halved(pair)
                context = self.format.start("")
                prompt, input_was_cut = self._plain_prompt(evaluated.text, context)
            if input_was_cut and (has_input or index in to_generate):
                cut_inputs += 1

            for number, reference in enumerate(pair.references or [""]):
                stops_before = self.format.rows_with_stops
                if self.format.chat:
                    context, target, target_was_cut = self.format.answer(question, prompt, reference)
                else:
                    target, target_was_cut = self.format.target(reference, continues=has_input)
                if target_was_cut:
                    cut_targets += 1
                elif isinstance(reference, Unfinished):
                    target = target[: -len(self.format.target_closing)] or target  # none may be empty
                if self.format.rows_with_stops > stops_before:
                    with_stops.append(pair.place)
                if source == "train":
                    self.learnt_tokens |= self._spelt_out(reference, target)
                keys.append((text_key(pair.text), prompt) if has_input else (text_key(reference), target))
                example = _Example(evaluated, context, target, prompt=None)
                if number == 0 and index in to_generate:
                    example.prompt = prompt
                examples.append(example)

        examples.lengths = np.array([len(example.context) + len(example.target) for example in examples])
        examples.row_keys = row_keys((key for key, _ in keys), (ids for _, ids in keys))
        note_truncated(source, cut_inputs, len(pairs), "max_input_length", self.format.max_input)
        note_truncated(source, cut_targets, len(examples), "max_target_length", self.format.max_target)
        if with_stops:
            log.info(
                f"{source}: {len(with_stops)} targets spell out an end or pad token, the first at {with_stops[0]}. "
                "It is learnt as text, and does not end them."
            )
        return examples

    def _plain_prompt(self, text: str, document_start: list[int]) -> tuple[list[int], bool]:
        """The ids, and whether `text` was cut. Its end is kept, since that is what the model continues."""
        text = cut_text(self.tokenizer, text, self.format.max_input, side="left")
        ids = self.format.start(text)
        if len(ids) <= self.format.max_input:
            return ids, False
        room = self.format.max_input - len(document_start)
        return document_start + ids[-room:], True

    def evaluation_order(self, indices: np.ndarray) -> np.ndarray:
        """Those to generate from come together, longest prompt first, to make full batches of them."""
        order = super().evaluation_order(indices)
        prompts = [self.dataset[index].prompt or [] for index in order]
        prompt_lengths = np.array([len(prompt) for prompt in prompts])
        return order[np.argsort(-prompt_lengths, kind="stable")]

    def collate(self, examples: list[_Example]) -> tuple[dict[str, Tensor], _Target]:
        """Padding is told apart by length, never by id, as the pad token may be the end token."""
        if self.encoder_decoder:
            inputs = [example.context for example in examples]
            label_rows = [example.target for example in examples]
            input_limit = self.format.max_input
            label_limit = self.format.max_target
        else:
            # Each position predicts the next token, so the labels begin at the context's last position.
            inputs = []
            label_rows = []
            for example in examples:
                unscored = [IGNORE] * (len(example.context) - 1)
                inputs.append(example.context + example.target[:-1])
                label_rows.append(unscored + example.target)
            input_limit = max(self.limits.input + self.limits.output, self.limits.target)
            label_limit = input_limit

        labels = self.pad(label_rows, IGNORE, label_limit)
        attention_rows = [[1] * len(ids) for ids in inputs]
        data = {
            "input_ids": self.pad(inputs, self.tokenizer.pad_token_id, input_limit),
            "attention_mask": self.pad(attention_rows, 0, input_limit),
            "targets": labels,
        }

        # A row with a prompt length of 0 is not generated from.
        prompts = [example.prompt or [] for example in examples]
        if any(prompts):
            data["prompt_ids"] = pad(prompts, 0)
            data["prompt_lengths"] = torch.tensor([len(prompt) for prompt in prompts])

        references = [example.pair.references for example in examples]
        return data, {"labels": labels, "references": references}

    def describe(self) -> JsonObject:
        return {
            "lengths": list(self.limits),
            "end_token": self.format.end,
            "output_format": self.output_format,
        }

    def baselines(self, scorer: _BaselineScorer) -> dict[str, dict[str, float]]:
        """Return the text metrics of a model that writes out its input, which is hard to beat in editing tasks."""
        text_metrics = [metric for metric in scorer.evaluator.metrics if method_of(metric) == "predict"]
        if not self.input_column or not text_metrics:
            return {}

        def inputs(batch: MicroBatch) -> list[Generated]:
            examples = (self.dataset[index] for index in batch.indices)
            return [None if example.prompt is None else example.pair.text for example in examples]

        scorer = copy.copy(scorer)
        scorer.evaluator = replace(scorer.evaluator, metrics=text_metrics)
        return {"copying the input": scorer.of_outputs(inputs)}

    def input_columns(self) -> list[Column]:
        return [self.input_column or self.target_column]

    def as_input(self, record: Record) -> str:
        return input_of(record, self.input_columns()[0])

    def other_columns(self, index: int) -> JsonObject:
        record = self.dataset[index].pair.record
        return self.other_columns_of(record) if record else {}

    def for_inputs(self, inputs: Sequence[str]) -> Self:
        pairs = [Pair(tidy(text), references=[], place="input") for text in inputs]
        examples = self._examples(pairs, "input", generate_limit=None)
        return self.for_evaluation(examples)

    def inputs_at(self, index: int) -> list[str]:
        """For a plain language model, its whole text."""
        pair = self.dataset[index].pair
        if self.input_column:
            return [pair.text]
        return [" ".join([pair.text, *pair.references]).strip()]

    def for_unlabelled(self) -> Self:
        inputs = super().for_unlabelled()
        if self.input_column:
            return inputs
        texts = [example.pair.text for example in inputs.dataset]
        return self.with_targets([""] * len(texts), texts, "unlabelled")

    def with_targets(self, inputs: Sequence[str], targets: Sequence[str], source: str) -> Self:
        pairs = [Pair(text, [target], source) for text, target in zip(inputs, targets, strict=True)]
        return self.for_evaluation(self._examples(pairs, source, generate_limit=0))

    def usage(self, model: nn.Module) -> str:
        # `generate` returns the decoder's start token, or else the prompt, ahead of the new tokens.
        if self.encoder_decoder:
            auto_class = "AutoModelForSeq2SeqLM"
            first_new = "1"
            if getattr(self.tokenizer, "tgt_lang", None):  # and then the language's
                first_new = str(1 + len(self.format.target_opening))
        else:
            auto_class = "AutoModelForCausalLM"
            first_new = "ids.shape[1]"
        options = ", output_router_logits=False" if model_hook(model, "mixes_rows") else ""
        return f"""
import torch
from transformers import {auto_class}, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(NAME), {auto_class}.from_pretrained(NAME)


def predict(text):  # trained on prompts of up to {self.format.max_input} tokens
    {self.format.as_code(plain=not self.input_column)}
    output = model.generate(ids, attention_mask=torch.ones_like(ids){options})[0, {first_new}:]
    {self._decoding_code()}
"""

    def _decoding_code(self) -> str:
        """The last lines of `usage`."""
        lines = []
        learnt = self.output_format["learnt_tokens"]
        if learnt:
            lines.append(f"hidden = set(tokenizer.all_special_ids) - {set(learnt)}")
            lines.append("output = [token for token in output.tolist() if token not in hidden]")
        text = f"tokenizer.decode(output, skip_special_tokens={not learnt}, clean_up_tokenization_spaces=False)"
        lead = self.output_format["lead"]
        if self.output_format["keeps_whitespace"]:
            text += f".removeprefix({lead!r})" if lead else ""
        elif lead.strip():
            text += f".strip().removeprefix({lead.strip()!r}).strip()"
        else:
            text += ".strip()"
        return "\n    ".join([*lines, f"return {text}"])

    def readable(
        self, output: list[Generated], batch: MicroBatch[dict[str, Tensor], _Target]
    ) -> list[JsonObject | None]:
        rows: list[JsonObject | None] = []
        for index, prediction in zip(batch.indices, output, strict=True):
            if prediction is None:
                rows.append(None)
                continue
            pair = self.dataset[index].pair
            row: JsonObject = {"text": pair.text}
            if pair.references:
                row["references"] = pair.references
            rows.append(row | prediction_fields(prediction))
        return rows


def prediction_fields(generated: str | list[str]) -> JsonObject:
    if isinstance(generated, str):
        return {"prediction": generated}
    return {"prediction": generated[0], "predictions": generated}


def _tokenizer_texts(pairs: Sequence[Pair], task_prompt: str) -> list[str]:
    """Return what a new tokenizer learns from."""
    texts = []
    for pair in pairs:
        texts.append(pair.text + task_prompt)
        texts.extend(pair.references)
    return texts


def evenly_spaced(total: int, limit: int | None) -> set[int]:
    """At most `limit` indices, spread over range(total)."""
    count = total
    if limit is not None:
        count = min(limit, total)
    return {number * total // count for number in range(count)}


def _halved(pair: Pair) -> Pair:
    """A plain language model continues the user's text, or in evaluation the first half of a document."""
    if not pair.references:
        return pair
    text = pair.references[0]
    middle = len(text) // 2
    # Split between words, if the first half has any spaces.
    last_space = text.rfind(" ", 0, middle + 1)
    if last_space > 0:
        middle = last_space
    return Pair(text[:middle], [tidy(text[middle:].removeprefix(" "))], pair.place, record=pair.record)
