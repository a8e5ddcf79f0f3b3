"""Batches of prompts, each with the row that its rewards are given."""

import contextlib
from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from base.batching import MicroBatch, Plan
from base.seen_rows import text_key
from data_loader.readers import Record, is_empty
from data_loader.text_loader import pad, text_of
from recipes.generation.chat_loader import ChatLoader, _Example, _Examples
from recipes.generation.conversations import Conversation
from recipes.generation.loader import evenly_spaced
from recipes.grpo.rewards import answers_of
from recipes.grpo.scoring import Row
from utils.errors import ConfigError, DataError, format_names
from utils.options import load_option
from utils.text.records import NoSuchRows, look_up, select
from utils.types import Json, JsonObject, Nested
from utils.validation import validate

_NO_COLUMN = "(no reply)"  # as the reader's column of replies, since an answer is for the rewards and is no turn


class GRPOLoader(ChatLoader):
    """A batch is ({"input_ids", "attention_mask"}, {"rows": for the rewards, "references": for the metrics})."""

    takes_pseudo_targets = False
    repeats = 0  # how many steps in a row take each batch. GRPOTrainer sets it.

    def __init__(
        self, target_column: str | None = "answer", generate_limit: PositiveInt | None = None, **options: Json
    ) -> None:
        self.target_column = target_column
        self.generate_limit = generate_limit
        super().__init__(target_column=_NO_COLUMN, **options)

        # With --init, the special tokens that the model has learnt to write stay in its replies.
        earlier = self.history.init_checkpoint.get("data_loader", {}).get("output_format", {})
        self.learnt_tokens.update(validate(earlier.get("learnt_tokens", []), list[int], "output_format.learnt_tokens"))

    def _read(self, split: str) -> list[Conversation]:
        conversations: list[Conversation] = []
        for path in self.files.paths(split):
            with contextlib.suppress(NoSuchRows):  # in one shard of several
                conversations += self._filled(list(self.reader.read(self.files, path, is_input=True, split=split)))
        if not conversations:
            raise NoSuchRows(format_names(self.files.paths(split)), split, self.files.options["split_column"])
        return conversations

    def _filled(self, conversations: list[Conversation]) -> list[Conversation]:
        """Return those with a question and an answer. Any other is an error, or with skip_empty is counted."""
        columns = [self.target_column] if self.target_column else []
        try:
            answers = list(select(map(_record_of, conversations), columns))
        except DataError as error:
            advice = "Name the column of answers in data_loader.args.target_column, or set that to null for none."
            raise DataError(f"{error} {advice}") from None

        records = []
        for conversation, record in zip(conversations, answers, strict=True):
            last = conversation.messages[-1]
            if last["role"] == "assistant":
                raise DataError(f"{record.place}: the prompt ends with the assistant's turn, which is to be sampled.")
            values = {name: None if _has_gap(value) else value for name, value in record.items()}
            records.append(record.with_values({"prompt": last["content"]} | values))
        kept = set(map(id, self.files.filled(records, ["prompt", *columns])))
        return [conversation for conversation, record in zip(conversations, records, strict=True) if id(record) in kept]

    def _held_out_key(self, conversation: Conversation) -> int:
        """The whole prompt, as all prompts may open with the same worked examples."""
        return text_key(*(message["content"] for message in conversation.messages))

    def _examples(self, conversations: list[Conversation], split: str) -> _Examples:
        if split == "valid":
            chosen = evenly_spaced(len(conversations), self.generate_limit)
            conversations = [conversations[index] for index in sorted(chosen)]
        examples = _Examples(_Example(each, np.zeros(1, np.int32), np.zeros(1, bool)) for each in conversations)
        self._add_prompts(examples, [len(each.messages) for each in conversations], split)
        examples.lengths = np.array([len(example.prompt or []) for example in examples])
        examples.row_keys = self._row_keys(conversations)

        texts = (message["content"] for each in conversations[:1000] for message in each.messages)
        self.check_tokens(split, texts, (example.prompt or [] for example in examples[:1000]))
        return examples

    def row(self, example: _Example) -> Row:
        """Return the example's columns as its file has them, with the target column also under "answer"."""
        record = example.conversation.record
        if record is None:  # a text to predict on
            return Row({}, example.conversation.place)
        columns = dict(record.raw or record)
        if self.target_column and (answer := look_up(record, self.target_column)) is not None:
            columns["answer"] = text_of(record.with_values({"": answer}), "") if isinstance(answer, str) else answer
        return Row(columns, record.place)

    def plan(self, epoch: int) -> Plan:
        plan = super().plan(epoch)
        if self.evaluating or self.repeats < 2 or not len(plan):
            return plan
        batches = [batch for batch in plan for _ in range(self.repeats)]
        return Plan(np.concatenate(batches), np.cumsum([0, *map(len, batches)]))

    def micro_batches(self, batch: np.ndarray, epoch: int, rank: int, processes: int) -> list[MicroBatch]:
        if not self.repeats:
            raise ConfigError('trainer.type must be "GRPOTrainer", as GRPOLoader has only prompts to train on.')
        return super().micro_batches(batch, epoch, rank, processes)

    def collate(self, examples: list[_Example]) -> tuple[dict[str, Tensor], dict[str, Json]]:
        prompts = [example.prompt or [] for example in examples]
        data = {
            "input_ids": pad(prompts, self.tokenizer.pad_token_id),
            "attention_mask": pad([[1] * len(prompt) for prompt in prompts], 0),
        }
        rows = list(map(self.row, examples))
        target: dict[str, Json] = {"rows": rows}
        if self.target_column and all("answer" in row.columns for row in rows):
            target["references"] = [answers_of(row.columns) for row in rows]
        return data, target

    def show_example(self) -> str:
        example = self.dataset[self.sampler[0]]
        prompt = self.tokenizer.decode(example.prompt, clean_up_tokenization_spaces=False)
        columns: JsonObject = self.row(example).columns
        return f"{example.conversation.place}, whose rewards get {format_names(columns)}, is the prompt:\n{prompt}"

    def by_example(self, output: Nested, batch: MicroBatch) -> Sequence[tuple[Nested, Nested]]:
        """Return each prompt's (output, target), for the intervals of options/statistics."""
        split_by_rows = load_option("statistics").split_by_rows
        ones = [1] * len(batch.indices)
        return list(zip(split_by_rows(output, ones), split_by_rows(batch.target, ones), strict=True))


def _record_of(conversation: Conversation) -> Record:
    assert conversation.record is not None
    return conversation.record


def _has_gap(answer: Json) -> bool:
    """Return whether it is a list with no answers, or with an empty one."""
    return isinstance(answer, list) and (not answer or any(map(is_empty, answer)))
