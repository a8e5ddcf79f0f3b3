"""Batches of conversations, in which only the assistant's turns are learnt."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from base.holding_out import Rows
from base.seen_rows import row_keys, text_key
from data_loader.readers import Record
from data_loader.sources import find_files
from data_loader.text_loader import TextLoader, group_of, note_truncated, pad, text_keys
from options.tokens.special import special_tokens
from recipes.generation.chat_format import ChatFormat, Droppable
from recipes.generation.chat_template import ChatTemplate
from recipes.generation.conversations import LATER_KEYS, Conversation, ConversationReader
from recipes.generation.loader import Generated, evenly_spaced, prediction_fields
from recipes.generation.terminal import converse
from recipes.generation.turns import function_of, is_learnt
from utils.errors import ConfigError, DataError, format_names
from utils.log import log
from utils.options import load_option
from utils.pretrained import Tokenizer, UntrainedTokenizer
from utils.tensors import IGNORE, has_rows, on_host
from utils.text.records import NoSuchRows, fold, select
from utils.text.tokenizers import fit_tokenizer
from utils.types import Json, JsonObject, Nested, Unfinished
from utils.validation import validate

MAX_REPLY = 256  # tokens, unless model.args.generation or the training replies say otherwise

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
    row_keys: np.ndarray


class ChatLoader(TextLoader[Input, list[Generated]]):
    """A batch is as GenerationLoader's. The text metrics score the last turn that is learnt."""

    dataset: _Examples
    takes_group_column = True
    takes_pseudo_targets = True
    input_types = (str, list)  # of what predict takes: a question, or a list of messages
    shown_columns = ("text",)
    key_columns = ("messages",)

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: PositiveInt | None = None,
        messages_column: str | None = None,
        input_column: str | None = None,
        target_column: str | None = None,
        generate_limit: PositiveInt | None = None,
        ignore_keys: list[str] | None = None,
        template_may_drop: list[Droppable] | None = None,
        chat_template_kwargs: JsonObject | None = None,
        # From a checkpoint:
        output_format: JsonObject | None = None,
        lengths: list[int] | None = None,
        template_date: str | None = None,
        **options: Json,
    ) -> None:
        super().__init__(**options)
        self.is_strict = not self.history.has_old_rules
        ignored = [*map(fold, ignore_keys or ()), *(() if self.is_strict else LATER_KEYS)]
        self.reader = ConversationReader(ignored, self.is_strict, messages_column, input_column, target_column)
        conversations = self.read_splits(self._read)
        if "train" in self.splits and self.is_strict:
            for name in set(self.reader.named_columns()) - self.reader.found_columns:
                raise DataError(f"data_loader.args names the column {name!r}, which no row has.")
        if self.reader.unread_columns:
            log.info(f"The model does not read these columns: {format_names(sorted(self.reader.unread_columns))}.")

        # A new tokenizer learns nothing from held-out rows. With any other, rows that it cannot tell apart go together.
        if isinstance(tokenizer, UntrainedTokenizer):
            self._hold_out(conversations, by_tokens=False)
        self.tokenizer = fit_tokenizer(tokenizer, lambda: _tokenizer_texts(conversations))
        # A run keeps its first date. Predicting takes the day's, as a server would.
        self.template = ChatTemplate(self.tokenizer, chat_template_kwargs, template_date if self.splits else None)
        self.format = ChatFormat(self.template, template_may_drop or (), self.is_strict)
        self._set_lengths(max_length, lengths)
        self._hold_out(conversations, by_tokens=True)

        datasets = {split: self._examples(conversations[split], split) for split in self.splits}
        if self.format.earlier_reasoning:
            count = self.format.earlier_reasoning
            log.info(f"The chat template drops the reasoning of {count:,} earlier turns, as it does in a prompt.")
        if "train" in datasets and not (max_length or lengths):
            self._make_room_for_replies(datasets["train"])

        # Generating is slow, so validation may do it for only some conversations. None means all of them.
        for split, examples in datasets.items():
            limit = {"train": 0, "valid": generate_limit, "test": None}[split]
            chosen = [examples[index] for index in sorted(evenly_spaced(len(examples), limit))]
            self._add_prompts(chosen, [example.conversation.last_reply() or 0 for example in chosen], split)

        earlier = (output_format or {}).get("learnt_tokens", [])
        self.learnt_tokens = set(validate(earlier, list[int], "output_format.learnt_tokens"))
        self._note_learnt_tokens(datasets.get("train", []))
        self.start(datasets, self.collate)

    # Lengths

    def _set_lengths(self, max_length: int | None, stored: list[int] | None) -> None:
        """Follow the config's max_length, or else the checkpoint's lengths, or else the model's limit."""
        if stored and not max_length:
            max_prompt, self.max_reply = validate(tuple(stored), tuple[PositiveInt, PositiveInt], "lengths")
            self.max_length = max_prompt + self.max_reply
            return
        self.max_length = max_length or self.model_limit()
        self.max_reply = min(MAX_REPLY, self.max_length // 4)
        if not self.max_reply:
            raise ConfigError(f"data_loader.args.max_length: {max_length} leaves no room for a question and a reply.")

    def _make_room_for_replies(self, examples: _Examples) -> None:
        """Let a reply be as long as any in training: a quarter of max_length, or half if the prompts leave that."""
        prompts = [np.flatnonzero(~example.is_learnt)[-1] + 1 for example in examples]
        longest = max(len(example.ids) - prompt for example, prompt in zip(examples, prompts, strict=True))
        room = np.clip(self.max_length - max(prompts), self.max_length // 4, self.max_length // 2)
        self.max_reply = int(np.clip(longest, self.max_reply, room))

    @property
    def max_prompt(self) -> int:
        return self.max_length - self.max_reply

    # Reading

    def _read(self, split: str) -> list[Conversation]:
        conversations: list[Conversation] = []
        for path in self.files.paths(split):
            with contextlib.suppress(NoSuchRows):  # in one shard of several
                conversations += self.reader.read(self.files, path, split=split)
        if not conversations:
            raise NoSuchRows(format_names(self.files.paths(split)), split, self.files.options["split_column"])
        return conversations

    def _hold_out(self, conversations: dict[str, list[Conversation]], by_tokens: bool) -> None:
        """Move the validation_split from train to valid, unless that has been done."""
        if not (amount := self.take_validation_split()):
            return
        everything = conversations["train"]
        rows = Rows(len(everything), keys=np.array(list(map(self._held_out_key, everything))))
        if self.group_column:
            rows.groups = text_keys(map(self._group_of, everything))
        rows.row_keys = self._row_keys(everything) if by_tokens else np.array([[_text_key(row)] for row in everything])
        split = self.split_training_rows(rows, amount)
        conversations["train"] = [everything[index] for index in split.kept]
        conversations["valid"] = [everything[index] for index in split.held_out]
        self.splits.append("valid")

    def _held_out_key(self, conversation: Conversation) -> int:
        """Conversations that share it are held out together."""
        return text_key(*_opening(conversation))

    def _group_of(self, conversation: Conversation) -> str:
        assert self.group_column and conversation.record is not None
        (record,) = select([conversation.record], [self.group_column])
        return group_of(record, self.group_column)

    def _row_keys(self, conversations: Sequence[Conversation]) -> np.ndarray:
        """A conversation is known by all that comes before its last reply."""
        prompts = (self.format.prompt(each, _turns_in_key(each), self.max_length)[0] for each in conversations)
        return row_keys(map(_text_key, conversations), prompts)

    def trained_keys(self) -> np.ndarray:
        """Those of the rows, and of each shorter conversation that ends at one of their earlier replies."""
        earlier = (key for index in self.sampler for key in _reply_keys(self.dataset[index].conversation)[:-1])
        return np.union1d(super().trained_keys(), np.fromiter(map(_as_beginning, earlier), np.int64))

    def without_seen(self, seen: np.ndarray) -> Self:
        """Also leave out a conversation that is the beginning of a trained one, or that goes on from one."""
        rows = [_reply_keys(example.conversation) for example in self.dataset]
        related = [(keys[-1], key) for keys in rows for key in (*keys[:-1], _as_beginning(keys[-1]))]
        pairs = np.array(related, np.int64).reshape(-1, 2)
        return super().without_seen(np.union1d(seen, pairs[np.isin(pairs[:, 1], seen), 0]))

    # Tokenizing

    def _examples(self, conversations: list[Conversation], split: str) -> _Examples:
        examples = []
        left_out = []
        truncated = 0
        for conversation in conversations:
            example, is_truncated = self._example(conversation) if self._has_reply(conversation) else (None, False)
            truncated += is_truncated
            if example:
                examples.append(example)
            else:
                left_out.append(conversation.place)

        if not examples:
            raise DataError(f"{left_out[0]}: this conversation, like all in {split}, has no reply to learn.")
        if left_out:
            count = f"{len(left_out)} of {len(conversations)} conversations"
            log.info(f"{split}: {count} are left out, as they have nothing to learn. The first is at {left_out[0]}.")
        note_truncated(split, truncated, len(conversations), "max_length", self.max_length)
        sample = [example for example in examples[:1000] if len(example.ids) < self.max_length]
        if sample:
            texts = (message["content"] for example in sample for message in example.conversation.messages)
            self.check_tokens(split, texts, (example.ids for example in sample))

        dataset = _as_dataset(examples)
        dataset.row_keys = self._row_keys([example.conversation for example in examples])
        return dataset

    def _has_reply(self, conversation: Conversation) -> bool:
        """Return whether it has one to learn. Raises if its replies or its questions are empty, unless skip_empty."""
        messages = conversation.messages
        replies = list(filter(is_learnt, messages))
        is_marked = not replies and messages[-1]["role"] == "assistant"
        if is_marked or not self.is_strict:
            return bool(replies)

        others = [message["content"].strip() for message in messages if message["role"] != "assistant"]
        is_answered = any(reply["content"].strip() or "tool_calls" in reply for reply in replies)
        if is_answered and (any(others) or not others):
            return True
        if not self.files.skip_empty:
            raise DataError(
                f"{conversation.place}: it has no {'question' if is_answered else 'reply to learn'}. "
                "Fill it in, or set data_loader.args.skip_empty to true to leave such rows out."
            )
        return False

    def _example(self, conversation: Conversation) -> tuple[_Example | None, bool]:
        """Return its example, and whether it is truncated."""
        rendering = self.format.render(conversation, self.max_length)
        ids, learnt = rendering.ids[: self.max_length], rendering.is_learnt[: self.max_length]
        if len(rendering.ids) <= self.max_length:
            return _Example(conversation, np.array(ids, np.int32), np.array(learnt), "", rendering.last_reply), False

        replies = [turn for turn, message in enumerate(conversation.messages) if is_learnt(message)]
        if not any(learnt):  # so the first reply gets the shorter prompt that predicting would give it
            if not self.is_strict:
                return None, True
            prompt, _ = self.format.prompt(conversation, replies[0], self.max_prompt)
            reply = self.format.render_reply(conversation, replies[0], self.max_length)
            ids = (prompt + reply.ids[reply.prompt_length :])[: self.max_length]
            learnt = [place >= len(prompt) for place in range(len(ids))]
        end = np.flatnonzero(learnt)[-1] + 1  # what follows cannot change the loss
        reference = self.format.render_reply(conversation, replies[-1], self.max_length).last_reply
        return _Example(conversation, np.array(ids[:end], np.int32), np.array(learnt[:end]), "", reference), True

    def _add_prompts(self, examples: list[_Example], turns: list[int], source: str) -> None:
        """Each is to reply to so many of its first `turns`."""
        truncated = 0
        for example, count in zip(examples, turns, strict=True):
            if count:  # or the assistant's only turn opens the conversation
                example.prompt, is_truncated = self.format.prompt(example.conversation, count, self.max_prompt)
                example.question = example.conversation.messages[count - 1]["content"]
                truncated += is_truncated
        note_truncated(f"{source} prompts", truncated, len(turns), "max_length", self.max_prompt)

    def _note_learnt_tokens(self, examples: Sequence[_Example]) -> None:
        """Special tokens inside the assistant's turns, such as one that opens a tool call, stay in its replies."""
        special = special_tokens(self.tokenizer).keys() - self.template.stops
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
            "end_token": self.template.end,
            "stop_tokens": sorted(self.template.stops) if self.is_strict else [],
            "template_tokens": sorted(self.template.own_tokens),
            "template_date": self.template.date,
            "output_format": {
                "lead": self.template.lead,
                "tail": self.template.tail,
                "learnt_tokens": sorted(self.learnt_tokens),
            },
        }

    def show_example(self) -> str:
        """Return the first conversation with its learnt tokens marked, for --debug."""
        example = self.dataset[self.sampler[0]]
        text = ""
        for learnt, run in itertools.groupby(zip(example.is_learnt, example.ids, strict=True), lambda pair: pair[0]):
            piece = self.tokenizer.decode([token_id for _, token_id in run], clean_up_tokenization_spaces=False)
            text += f"[[{piece}]]" if learnt else piece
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
            for conversation in self.reader.read(self.files, file, is_input=True, split="test", split_column=None):
                assert conversation.record is not None
                yield conversation, self.other_columns_of(conversation.record)

    def other_columns(self, index: int) -> JsonObject:
        record = self.dataset[index].conversation.record
        return self.other_columns_of(record) if isinstance(record, Record) else {}

    def for_inputs(self, inputs: Sequence[Input]) -> Self:
        """A conversation that ends with the assistant gets that turn anew."""
        examples = []
        turns = []
        for number, item in enumerate(inputs, self.inputs_before + 1):
            conversation = self._as_conversation(item, f"input {number}")
            example = _Example(conversation, np.zeros(2, dtype=np.int32), np.zeros(2, dtype=bool))
            count = len(conversation.messages)
            if count and conversation.messages[-1]["role"] == "assistant":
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

    def _as_conversation(self, item: Input, place: str) -> Conversation:
        if isinstance(item, Conversation):
            return item
        if isinstance(item, str):
            item = [{"role": "user", "content": item}]
        return Conversation(self.reader.messages(item, place), place)

    def inputs_at(self, index: int) -> list[Conversation]:
        """For a teacher: the example's turns before the reply to learn or to write."""
        example = self.dataset[index]
        conversation = example.conversation
        turns = len(conversation.messages)
        if conversation.last_reply() == 0 and turns == 1:
            raise DataError(f"{conversation.place}: the teacher or the student would have nothing to reply to.")
        if example.reference is not None:
            turns = conversation.last_reply() or turns
        return [replace(conversation, messages=conversation.messages[:turns], place="input", record=None)]

    def opening_at(self, index: int) -> Sequence[object]:
        return _opening(self.dataset[index].conversation)

    def with_targets(self, inputs: Sequence[Input], targets: Sequence[str], source: str) -> Self:
        """Each example is a prompt and then its reply, which alone is learnt."""
        examples = []
        for item, reply in zip(inputs, targets, strict=True):
            conversation = self._as_conversation(item, source)
            prompt, _ = self.format.prompt(conversation, len(conversation.messages), self.max_prompt)
            reply_ids = self.template.encode(self.template.lead + reply)
            if not (reply_ids and isinstance(reply, Unfinished)):
                reply_ids += [*self.template.encode(self.template.tail), self.template.end]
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
        options = {"add_generation_prompt": True, "tokenize": False} | self.template.options
        return f"""
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
special = {{number for number, token in tokenizer.added_tokens_decoder.items() if token.special}}
hidden = special.difference({sorted(self.learnt_tokens)}).union(model.generation_config.eos_token_id)


def predict(text):  # trained on conversations of up to {self.max_length} tokens
    prompt = tokenizer.apply_chat_template([{{"role": "user", "content": text}}], **{options!r})
    inputs = tokenizer(prompt.rstrip(" "), add_special_tokens=False, return_tensors="pt")
    output = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"])
    ids = [number for number in output[0, inputs["input_ids"].shape[1] :].tolist() if number not in hidden]
    reply = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return reply.strip().removeprefix({self.template.lead.strip()!r}).removesuffix({self.template.tail!r}).strip()
"""


def _as_dataset(examples: list[_Example]) -> _Examples:
    dataset = _Examples(examples)
    dataset.lengths = np.array([len(example.ids) - 1 for example in examples])
    return dataset


def _opening(conversation: Conversation) -> list[str]:
    """Its turns up to the first question. Every reply is scored, so those that share these count as the same."""
    texts = []
    for message in conversation.messages:
        texts.append(message["content"])
        if message["role"] == "user":
            break
    return texts


def _turns_in_key(conversation: Conversation) -> int:
    """Return how many come before the last reply. If none does, they all count."""
    return conversation.last_reply() or len(conversation.messages)


def _text_key(conversation: Conversation) -> int:
    return _reply_keys(conversation)[-1]


def _reply_keys(conversation: Conversation) -> list[int]:
    """Return for each reply that is learnt a key of all that comes before it."""
    keys = []
    key = text_key(str(conversation.tools))
    for number, message in enumerate(conversation.messages[: _turns_in_key(conversation)]):
        if number and is_learnt(message):
            keys.append(key)
        calls = (str(function_of(call)) for call in message.get("tool_calls", []))
        key = text_key(str(key), message["content"], *calls)
    return [*keys, key]


def _as_beginning(key: int) -> int:
    """Marked so, as two conversations that only begin alike are different rows."""
    return text_key(str(key), "goes on")


def _tokenizer_texts(conversations: dict[str, list[Conversation]]) -> Iterator[str]:
    """What a new tokenizer learns from, with the words of the default template."""
    for conversation in conversations.get("train") or conversations.get("test") or []:
        for message in conversation.messages:
            yield f"{message['role'].capitalize()}:\n{message['content']}"
