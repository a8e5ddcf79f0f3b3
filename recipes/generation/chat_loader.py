"""Batches of conversations, in which only the assistant's turns are learnt."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from base.holding_out import Rows, text_key
from data_loader.readers import Record
from data_loader.sources import find_files
from data_loader.text_loader import TextLoader, group_of, pad, text_keys
from options.tokens.special import special_tokens
from recipes.generation.chat_format import ChatFormat
from recipes.generation.conversations import Columns, Conversation, as_messages, conversation_of
from recipes.generation.loader import Generated, evenly_spaced, prediction_fields
from recipes.generation.terminal import converse
from utils.config.validation import validate
from utils.errors import ConfigError, DataError, format_names
from utils.log import log
from utils.options import load_option
from utils.pretrained import Tokenizer
from utils.tensors import IGNORE, has_rows, on_host
from utils.text.records import NoSuchRows, select
from utils.text.tokenizers import fit_tokenizer
from utils.types import Json, JsonObject, Nested, Unfinished

MAX_REPLY = 256  # tokens, unless model.args.generation says otherwise

Input = str | list[JsonObject] | Conversation


@dataclass
class _Example:
    conversation: Conversation
    ids: np.ndarray  # up to the last token that is learnt
    is_learnt: np.ndarray
    question: str = ""  # the turn before the one to generate
    reference: str | None = None
    prompt: list[int] | None = None  # what to generate from, if anything


class _Examples(list[_Example]):
    lengths: np.ndarray  # the tokens that the model reads of each


class ChatLoader(TextLoader[Input, list[Generated]]):
    """A batch is as GenerationLoader's. The text metrics score the last of the assistant's turns."""

    dataset: _Examples
    takes_group_column = True
    takes_pseudo_targets = True
    input_types = (str, list)  # of what predict takes: a question, or a list of messages
    shown_columns = ("text",)

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: PositiveInt = 1024,
        messages_column: str | None = None,
        input_column: str | None = None,
        target_column: str | None = None,
        generate_limit: PositiveInt | None = None,
        output_format: JsonObject | None = None,  # from a checkpoint
        **options: Json,
    ) -> None:
        super().__init__(**options)
        if max_length < 4:
            raise ConfigError(f"data_loader.args.max_length: {max_length} leaves no room for a question and a reply.")
        self.max_length = max_length
        self.max_reply = min(MAX_REPLY, max_length // 4)
        self.max_prompt = max_length - self.max_reply
        self.columns = Columns(messages_column, input_column, target_column)
        self.key_columns = ["messages"]

        conversations = self._read_splits()
        self.tokenizer = fit_tokenizer(tokenizer, lambda: _tokenizer_texts(conversations))
        self.format = ChatFormat(self.tokenizer)

        # Generating is slow, so validation may do it for only some conversations. None means all of them.
        generate_limits = {"train": 0, "valid": generate_limit, "test": None}
        datasets = {split: self._examples(conversations[split], split, generate_limits[split]) for split in self.splits}
        for kind, count in self.format.unwritten.items():
            log.warning(
                f"The chat template leaves out {count:,} {kind}. Give it another: tokenizer.args.chat_template."
            )

        earlier = (output_format or {}).get("learnt_tokens", [])
        self.learnt_tokens = set(validate(earlier, list[int], "output_format.learnt_tokens"))
        self._note_learnt_tokens(datasets.get("train", []))
        self.start(datasets, self.collate)

    # Reading

    def _read_splits(self) -> dict[str, list[Conversation]]:
        conversations = self.read_splits(self._read)
        if amount := self.take_validation_split():
            everything = conversations["train"]
            groups = None
            if self.group_column:
                groups = text_keys(self._group_of(conversation) for conversation in everything)
            rows = Rows(len(everything), keys=np.array(list(map(_opening_key, everything))), groups=groups)
            split = self.split_training_rows(rows, amount)
            conversations["train"] = [everything[index] for index in split.kept]
            conversations["valid"] = [everything[index] for index in split.held_out]
            self.splits.append("valid")

        return conversations

    def _read(self, split: str) -> list[Conversation]:
        conversations = []
        for path in self.files.paths(split):
            with contextlib.suppress(NoSuchRows):  # in one shard of several
                conversations += [
                    conversation_of(row, self.columns) for row in self.files.records(path, [], split=split)
                ]
        if not conversations:
            raise NoSuchRows(format_names(self.files.paths(split)), split, self.files.options["split_column"])
        return conversations

    def _group_of(self, conversation: Conversation) -> str:
        assert self.group_column and conversation.record is not None
        (record,) = select([conversation.record], [self.group_column])
        return group_of(record, self.group_column)

    # Tokenizing

    def _examples(self, conversations: list[Conversation], split: str, generate_limit: int | None) -> _Examples:
        examples = []
        cut = []
        left_out = []
        for conversation in conversations:
            rendering = self.format.render(conversation)
            if len(rendering.ids) > self.max_length:
                cut.append(conversation.place)
            learnt = np.flatnonzero(rendering.is_learnt[: self.max_length])
            if not len(learnt):
                left_out.append(conversation.place)
                continue
            end = learnt[-1] + 1  # what follows cannot change the loss
            ids = np.array(rendering.ids[:end], dtype=np.int32)
            examples.append(
                _Example(conversation, ids, np.array(rendering.is_learnt[:end]), reference=rendering.last_reply)
            )

        total = len(conversations)
        if cut:
            problem = f"{len(cut)} of {total} conversations lose their end to data_loader.args.max_length"
            log.warning("%s: %s, the first at %s.", split, problem, cut[0])
        reason = f"no assistant's turn in the first {self.max_length} tokens"
        if not examples:
            raise DataError(f"{left_out[0]}: this conversation, like all in {split}, has {reason}.")
        if left_out:
            problem = f"{len(left_out)} of {total} conversations are left out, as they have {reason}"
            log.warning("%s: %s. The first is at %s.", split, problem, left_out[0])

        chosen = [examples[index] for index in sorted(evenly_spaced(len(examples), generate_limit))]
        self._add_prompts(chosen, [example.conversation.last_reply() or 0 for example in chosen], split)
        return _as_dataset(examples)

    def _add_prompts(self, examples: list[_Example], turns: list[int], source: str) -> None:
        """Each is to reply to so many of its first `turns`."""
        cut = 0
        for example, count in zip(examples, turns, strict=True):
            if count:  # or the assistant's only turn opens the conversation
                example.prompt, was_cut = self.format.prompt(example.conversation, count, self.max_prompt)
                example.question = example.conversation.messages[count - 1]["content"]
                cut += was_cut
        if cut:
            log.warning(
                "%s: %d of %d prompts lose their start to data_loader.args.max_length.", source, cut, len(turns)
            )

    def _note_learnt_tokens(self, examples: Sequence[_Example]) -> None:
        """Special tokens inside the assistant's turns, such as one that opens a tool call, stay in its replies."""
        special = special_tokens(self.tokenizer).keys() - self.format.stops
        for example in examples:
            self.learnt_tokens |= special.intersection(example.ids[example.is_learnt].tolist())

    def evaluation_order(self, indices: np.ndarray) -> np.ndarray:
        """Those to generate from come together, to make full batches of them."""
        order = super().evaluation_order(indices)
        has_no_prompt = [self.dataset[index].prompt is None for index in order]
        return order[np.argsort(has_no_prompt, kind="stable")]

    def collate(self, examples: list[_Example]) -> tuple[dict[str, Tensor], dict[str, Nested]]:
        """Each position predicts the next token."""
        inputs = [example.ids[:-1] for example in examples]
        label_rows = [np.where(example.is_learnt, example.ids, IGNORE)[1:] for example in examples]
        labels = self.pad(label_rows, IGNORE, self.max_length)
        data = {
            "input_ids": self.pad(inputs, self.tokenizer.pad_token_id, self.max_length),
            "attention_mask": self.pad([np.ones_like(ids) for ids in inputs], 0, self.max_length),
            "targets": labels,
        }
        # A row with a prompt length of 0 is not generated from.
        prompts = [example.prompt or [] for example in examples]
        if any(prompts):
            data["prompt_ids"] = pad(prompts, 0)
            data["prompt_lengths"] = torch.tensor([len(prompt) for prompt in prompts])
        return data, {"labels": labels, "references": [[example.reference] for example in examples]}

    def describe(self) -> JsonObject:
        return {
            "lengths": [self.max_prompt, self.max_reply],
            "end_token": self.format.end,
            "output_format": {"lead": self.format.lead, "learnt_tokens": sorted(self.learnt_tokens)},
        }

    def show_example(self) -> str:
        """Return the first conversation with its learnt tokens marked, for --debug."""
        example = self.dataset[self.sampler[0]]
        rendering = self.format.render(example.conversation)
        text = ""
        tokens = list(zip(rendering.is_learnt, rendering.ids, strict=True))[: self.max_length]
        for is_learnt, run in itertools.groupby(tokens, key=lambda token: token[0]):
            piece = self.tokenizer.decode([token_id for _, token_id in run], clean_up_tokenization_spaces=False)
            text += f"[[{piece}]]" if is_learnt else piece
        return f"{example.conversation.place}, with what is learnt in [[double brackets]]:\n{text}"

    # Testing and predicting

    def by_example(self, output: Nested, batch: MicroBatch) -> Sequence[tuple[Nested, Nested]]:
        """Return each conversation's (output, target), for the intervals of options/statistics."""
        split_by_rows = load_option("statistics").split_by_rows
        ones = [1] * len(batch.indices)
        sizes = (on_host(batch.target["labels"]) != IGNORE).sum(1).tolist()  # `forward` gives a row for each token
        if not isinstance(output, Mapping) and not has_rows(output, sum(sizes)):
            sizes = ones
            if not has_rows(output, len(ones)):
                return []
        return list(zip(split_by_rows(output, sizes), split_by_rows(batch.target, ones), strict=True))

    def input_columns(self) -> list[str]:
        return ["text"]

    def read_inputs(self, path: str) -> list[Input]:
        return [conversation for conversation, _ in self.stream_inputs(path)]

    def stream_inputs(self, path: str) -> Iterator[tuple[Input, JsonObject]]:
        for file in find_files(None, path):
            for record in self.files.records(file, [], split="test", split_column=None):
                yield conversation_of(record, self.columns, is_input=True), self.other_columns_of(record)

    def other_columns(self, index: int) -> JsonObject:
        record = self.dataset[index].conversation.record
        return self.other_columns_of(record) if isinstance(record, Record) else {}

    def for_inputs(self, inputs: Sequence[Input]) -> Self:
        """A conversation that ends with the assistant gets that turn anew."""
        examples = []
        turns = []
        for number, item in enumerate(inputs, self.inputs_before + 1):
            conversation = _as_conversation(item, f"input {number}")
            example = _Example(conversation, np.zeros(2, dtype=np.int32), np.zeros(2, dtype=bool))
            count = len(conversation.messages)
            if conversation.last_reply() == count - 1:
                example.reference = conversation.messages[-1]["content"]
                count -= 1
            if count < 1:
                raise DataError(f"{conversation.place}: there is nothing to reply to.")
            examples.append(example)
            turns.append(count)
        self._add_prompts(examples, turns, "input")
        dataset = _Examples(examples)
        dataset.lengths = np.array([len(example.prompt or []) for example in examples])
        return self.for_evaluation(dataset)

    def inputs_at(self, index: int) -> list[Conversation]:
        """For a teacher: the example's turns before the reply to learn or to write."""
        example = self.dataset[index]
        conversation = example.conversation
        turns = len(conversation.messages)
        if conversation.last_reply() == 0 and turns == 1:
            raise DataError(f"{conversation.place}: the teacher or the student would have nothing to reply to.")
        if example.reference is not None:
            turns = conversation.last_reply() or turns
        return [Conversation(conversation.messages[:turns], "input", conversation.tools)]

    def opening_at(self, index: int) -> Sequence[object]:
        return _opening(self.dataset[index].conversation)

    def with_targets(self, inputs: Sequence[Input], targets: Sequence[str], source: str) -> Self:
        """Each example is a prompt and then its reply, which alone is learnt."""
        examples = []
        for item, reply in zip(inputs, targets, strict=True):
            conversation = _as_conversation(item, source)
            prompt, _ = self.format.prompt(conversation, len(conversation.messages), self.max_prompt)
            reply_ids = self.format.encode(self.format.lead + reply)
            if not (reply_ids and isinstance(reply, Unfinished)):
                reply_ids.append(self.format.end)
            ids = np.array(prompt + reply_ids, dtype=np.int32)[: self.max_length]
            examples.append(_Example(conversation, ids, np.arange(len(ids)) >= len(prompt), reference=reply))
        return self.for_evaluation(_as_dataset(examples))

    def converse(self, model: nn.Module, device: torch.device) -> None:
        """Hold a conversation at the terminal, for predict.py."""

        def prompt_for(messages: list[JsonObject]) -> Tensor:
            ids, _ = self.format.prompt(Conversation(messages, "input"), len(messages), self.max_prompt)
            return torch.tensor([ids], device=device)

        converse(lambda messages, write: model.stream(prompt_for(messages), write))  # type: ignore[operator]

    def readable(self, output: list[Generated], batch: MicroBatch) -> list[JsonObject | None]:
        rows: list[JsonObject | None] = []
        for index, prediction in zip(batch.indices, output, strict=True):
            example = self.dataset[index]
            row: JsonObject = {"text": example.question}
            if example.reference is not None:
                row["references"] = [example.reference]
            rows.append(None if prediction is None else row | prediction_fields(prediction))
        return rows

    def usage(self, model: nn.Module) -> str:
        return f"""
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)


def predict(text):  # trained on conversations of up to {self.max_length} tokens
    messages = [{{"role": "user", "content": text}}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"])
    reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return reply.strip().removeprefix({self.format.lead.strip()!r}).strip()
"""


def _as_dataset(examples: list[_Example]) -> _Examples:
    dataset = _Examples(examples)
    dataset.lengths = np.array([len(example.ids) - 1 for example in examples])
    return dataset


def _as_conversation(item: Input, place: str) -> Conversation:
    if isinstance(item, Conversation):
        return item
    if isinstance(item, str):
        item = [{"role": "user", "content": item}]
    return Conversation(as_messages(item, place), place)


def _opening(conversation: Conversation) -> list[str]:
    """Its turns up to the first question. Every reply is scored, so those that share these count as the same."""
    texts = []
    for message in conversation.messages:
        texts.append(message["content"])
        if message["role"] == "user":
            break
    return texts


def _opening_key(conversation: Conversation) -> int:
    return text_key(*_opening(conversation))


def _tokenizer_texts(conversations: dict[str, list[Conversation]]) -> Iterator[str]:
    """What a new tokenizer learns from, with the words of the default template."""
    for conversation in conversations.get("train") or conversations.get("test") or []:
        for message in conversation.messages:
            yield f"{message['role'].capitalize()}:\n{message['content']}"
