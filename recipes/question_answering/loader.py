"""Questions, each with a context that may hold its answer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from base.holding_out import Rows
from base.seen_rows import text_key, token_key
from data_loader.readers import Record
from data_loader.text_loader import TextLoader, text_of
from recipes.question_answering import publishing
from recipes.question_answering.examples import QuestionDataset, QuestionExample
from recipes.question_answering.reading import QuestionFiles, answers_of
from recipes.question_answering.scores import chosen_answers, squad_exact_match, squad_f1
from recipes.question_answering.spans import NO_ANSWER, QuestionEncoder, SpanChooser
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.pretrained import Tokenizer, prepare_for_pairs
from utils.publish.sections import Section
from utils.tensors import logits_of
from utils.text.records import clean
from utils.text.tokenizers import fit_tokenizer
from utils.types import Json, JsonObject, Nested

USUAL_WINDOW = 384  # tokens, as models for SQuAD are trained with
USUAL_ANSWER = 30  # tokens


class QuestionAnsweringLoader(TextLoader[Record, Nested]):
    """Reads SQuAD's JSON, or rows of a question, a context and the answers. README.md lists the settings."""

    dataset: QuestionDataset
    files_class = QuestionFiles
    takes_group_column = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        question_column: str = "question",
        context_column: str = "context",
        answer_column: str = "answers",
        max_length: PositiveInt | None = None,
        overlap: NonNegativeInt | None = None,
        max_answer_length: PositiveInt | None = None,
        allow_no_answer: bool | None = None,
        no_answer_threshold: float = 0.0,
        **options: Json,
    ) -> None:
        super().__init__(**options)
        self.question_column, self.context_column, self.answer_column = question_column, context_column, answer_column
        self.shown_columns = [question_column, context_column, answer_column]
        self.verbatim_columns = self.shown_columns  # as answer_start counts the characters that the file has
        self.key_columns = [context_column]
        self.files.name_columns(
            question_column=question_column, context_column=context_column, answer_column=answer_column
        )

        records = self.read_splits(self._read)
        self._set_encoder(tokenizer, records.get("train", []), max_length, overlap)
        datasets = {split: self._dataset(records[split], split) for split in self.splits}
        # Whole contexts are held out, before each window becomes an example.
        if amount := self.take_validation_split():
            datasets["train"], datasets["valid"] = self._hold_out(datasets["train"], amount)

        # What the config leaves open follows the training answers. With no training, the test data says what to expect.
        training = datasets["train"].examples if "train" in datasets else []
        if allow_no_answer is None:
            known = datasets[self.splits[0]].examples if self.splits else []
            allow_no_answer = any(not example.answers for example in known)
        self.chooser = SpanChooser(max_answer_length or _answer_limit(training), allow_no_answer, no_answer_threshold)
        for split, dataset in datasets.items():
            self._note_answers(dataset.examples, split)
        if training:
            self._check_can_learn(training)
            datasets["train"] = datasets["train"].by_window()
        self.start(datasets, self.collate)

    # From files to examples

    def _read(self, split: str) -> list[Record]:
        columns = [*self.verbatim_columns, *self.group_columns(split)]
        return list(self.files.read(split, columns, [self.answer_column], self.verbatim_columns))

    def _texts(self, record: Record) -> tuple[str, str]:
        """Return the question and the context. The latter keeps its line ends, which answer_start counts."""
        context = record[self.context_column]
        if not isinstance(context, str):
            context = text_of(record, self.context_column)
        return clean(text_of(record, self.question_column)), context

    def _set_encoder(
        self, tokenizer: Tokenizer, records: list[Record], max_length: int | None, overlap: int | None
    ) -> None:
        """A tokenizer that is still untrained learns from each distinct text of `records`."""
        self.tokenizer = fit_tokenizer(
            tokenizer, lambda: dict.fromkeys(text for record in records for text in self._texts(record))
        )
        if not self.tokenizer.is_fast:
            raise ConfigError("tokenizer: answers need the offsets of tokens, which this one does not give.")
        if not self.history.checkpoint:
            prepare_for_pairs(self.tokenizer)
        self.max_length = max_length or min(self.model_limit(), USUAL_WINDOW)
        overlap = self.max_length // 3 if overlap is None else overlap
        self.encoder = QuestionEncoder(self.tokenizer, self.max_length, overlap)
        if self.encoder.max_question_length < 1:
            raise ConfigError(
                f"data_loader.args.max_length is {self.max_length} and overlap is {overlap}, which leaves no room for "
                "a question and new text in each window. Raise the first, or lower the second."
            )

    def _dataset(self, records: Sequence[Record], source: str) -> QuestionDataset:
        """`source` is the split, or what messages call the inputs to predict on."""
        tokenized = functools.cache(self.encoder.context)  # the questions on one context share its tokens
        examples = []
        for record in records:
            question, text = self._texts(record)
            answers = answers_of(record, self.answer_column, text) if self.answer_column in record else None
            ids = self.encoder.question_ids(question)
            windows = self.encoder.windows(ids, tokenized(text))
            examples.append(QuestionExample(record, question, ids, tokenized(text), windows, answers))

        contexts = [example.context for example in examples]
        self.check_tokens(source, (context.text for context in contexts), (context.ids for context in contexts))
        limit = self.encoder.max_question_length
        if count := sum(len(example.question_ids) > limit for example in examples):
            log.info(f"{source}: {count:,} questions are truncated to {limit} tokens (data_loader.args.max_length).")
        return QuestionDataset(examples)

    def _hold_out(self, dataset: QuestionDataset, amount: float) -> tuple[QuestionDataset, QuestionDataset]:
        """Return (kept, held out). Questions stay together if their contexts have the same text or the same tokens."""
        contexts = [example.context for example in dataset.examples]
        by_text = np.array([text_key(clean(context.text)) for context in contexts])
        by_tokens = np.array([token_key(context.ids) for context in contexts])
        keys = np.column_stack([dataset.row_keys, by_tokens])  # the last column joins rows, and any may be a seen one
        rows = Rows(len(dataset), keys=by_text, groups=self.group_keys(dataset.records), row_keys=keys)
        split = self.split_training_rows(rows, amount)
        return dataset.subset(split.kept), dataset.subset(split.held_out)

    def _note_answers(self, examples: list[QuestionExample], split: str) -> None:
        if count := sum(not example.answers for example in examples):
            effect = (
                "" if self.chooser.allow_no_answer else " They get one, as data_loader.args.allow_no_answer is off."
            )
            log.info(f"{split}: {count:,} of {len(examples):,} questions have no answer.{effect}")
        guessed = [example for example in examples if example.answers and example.answers[0].is_guessed]
        if guessed and split == "train":
            log.info(
                f"{len(guessed):,} answers have no answer_start and occur more than once, as at "
                f"{guessed[0].record.place}. The first occurrence is learnt."
            )

    def _check_can_learn(self, examples: list[QuestionExample]) -> None:
        answered = [example for example in examples if example.answers]
        if not answered:
            raise DataError(f"No training question has an answer in {self.answer_column!r}, so nothing can be learnt.")
        for example in answered:
            length = len(example.answer_tokens())
            if not length:
                raise DataError(f"{example.record.place}: the tokenizer drops every character of the answer.")
            if all(start == NO_ANSWER for start, _ in example.labels()):
                raise DataError(
                    f"{example.record.place}: no window holds the whole answer, of {length} tokens. "
                    f"Set data_loader.args.overlap to {length} or more, with a max_length well above that."
                )

    def collate(self, examples: list[QuestionExample]) -> tuple[dict[str, Tensor], JsonObject]:
        """A row for each window. scores.py describes the target."""
        windows = [window for example in examples for window in example.windows]
        pad = functools.partial(self.pad, limit=self.max_length)
        data = {
            "input_ids": pad([window.input_ids for window in windows], self.tokenizer.pad_token_id),
            "token_type_ids": pad([window.token_type_ids for window in windows], 0),
            "attention_mask": pad([np.ones_like(window.input_ids) for window in windows], 0),
        }
        labels = torch.tensor([label for example in examples for label in example.labels()])
        return data, {"labels": labels, "examples": examples}

    # Hooks for checkpoints and the scripts: see BaseDataLoader.

    def describe(self) -> JsonObject:
        return {"max_length": self.max_length, **dataclasses.asdict(self.chooser)}

    def by_example(self, output: Nested, batch: MicroBatch[Nested, JsonObject]) -> list[tuple[Tensor, JsonObject]]:
        """Return each question's (output, target), for the intervals of options/statistics."""
        examples = batch.target["examples"]
        sizes = [len(example.windows) for example in examples]
        parts = zip(logits_of(output).split(sizes), batch.target["labels"].split(sizes), examples, strict=True)
        return [(logits, {"labels": labels, "examples": [example]}) for logits, labels, example in parts]

    def input_columns(self) -> list[str]:
        return [self.question_column, self.context_column]

    def for_inputs(self, inputs: Sequence[Record | str]) -> Self:
        """Strings are taken two at a time: a question, and then its context."""
        records = [item for item in inputs if isinstance(item, Record)]
        texts = [item for item in inputs if isinstance(item, str)]
        if len(texts) % 2:
            raise DataError("This model reads pairs: give a question and then its context, for each input.")
        for number, pair in enumerate(zip(texts[::2], texts[1::2], strict=True), 1):
            records.append(Record(zip(self.input_columns(), pair, strict=True), "input", number))
        return self.for_evaluation(self._dataset(records, "input"))

    def for_unlabelled(self) -> Self:
        return self.for_evaluation(super().for_unlabelled().dataset.by_window())  # as in training

    def inputs_at(self, index: int) -> tuple[str, str]:
        return self.dataset[index].question, self.dataset[index].context.text

    def readable(self, output: Nested, batch: MicroBatch[Nested, JsonObject]) -> list[JsonObject]:
        examples = batch.target["examples"]
        rows = []
        for example, chosen in zip(examples, chosen_answers(self.chooser, output, examples), strict=True):
            row = {"question": example.question, "context": example.context.text, **chosen}
            if example.answers is not None:
                row["answers"] = [answer.text for answer in example.answers]
                row["exact_match"] = squad_exact_match(row["prediction"], row["answers"])
                row["f1"] = squad_f1(row["prediction"], row["answers"])
            rows.append(row)
        return rows

    def report(self, predictions: list[JsonObject]) -> list[Section]:
        return publishing.answer_tables(predictions)

    def usage(self, model: nn.Module) -> str:
        return publishing.answering_code(self.max_length, self.encoder.overlap, self.chooser)


def _answer_limit(examples: list[QuestionExample]) -> int:
    """Return the usual limit in tokens, or a higher one if it takes that to give 99% of these answers."""
    lengths = [len(example.answer_tokens()) for example in examples if example.answers]
    return max(USUAL_ANSWER, int(np.quantile(lengths or [0], 0.99, method="higher")))
