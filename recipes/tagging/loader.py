"""Texts with a tag for each word."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from base.holding_out import Rows
from data_loader.readers import Format, Record
from data_loader.sources import find_files
from data_loader.text_loader import TextLoader, text_keys
from recipes.tagging import predictions, report, usage
from recipes.tagging.layouts import check_column_settings
from recipes.tagging.reading import CONLL_FORMATS, SentenceReader
from recipes.tagging.schemes import OUTSIDE, Scheme
from recipes.tagging.sentences import Sentence, SplitOn
from recipes.tagging.tag_set import TagSet
from recipes.tagging.windows import Window, WindowCutter
from utils.config.validation import Fraction
from utils.errors import ConfigError
from utils.options import load_option
from utils.pretrained import Tokenizer
from utils.publish.sections import Section
from utils.tensors import IGNORE, logits_of
from utils.text.records import clean
from utils.text.tokenizers import fit_tokenizer
from utils.types import Json, JsonObject, Nested

_Tensors = dict[str, Tensor]


class TaggingDataset:
    """An example is a list of windows.

    To evaluate, it is all those of one text, so that an entity across two windows is whole in any batch. To train, it
    is one window, so that a step's memory does not depend on the longest text.
    """

    def __init__(self, examples: list[list[Window]], sentences: Sequence[Sentence] = ()) -> None:
        self.examples = examples
        self.sentences = sentences  # of each example, where those are whole texts

        # BaseDataLoader reads these.
        self.lengths = np.array([sum(len(window.input_ids) for window in example) for example in examples])
        self.sampling_weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> list[Window]:
        return self.examples[index]


class TaggingLoader(TextLoader[Sentence, Nested]):
    """Reads CoNLL, lists of tokens and tags, a token a row, or text with spans. README.md lists the settings."""

    dataset: TaggingDataset
    decides = ("scheme", "output_names")
    fixed_by_weights = ("scheme", "types")
    takes_group_column = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        token_column: str | int | None = None,
        tag_column: str | int | None = None,
        sentence_column: str | None = None,
        text_column: str | None = None,
        span_column: str | None = None,
        format: Format | Literal["conll", "conllu"] | None = None,
        scheme: Scheme | None = None,
        types: list[str] | None = None,
        label_names: list[str] | None = None,
        split_on: SplitOn = "punctuation",
        max_length: PositiveInt = 128,
        overlap: NonNegativeInt | None = None,
        no_entity_weight: Fraction = 1.0,
        **options: Json,
    ) -> None:
        table_format: Json = None if format in CONLL_FORMATS else format
        super().__init__(format=table_format, **options)
        columns = {
            "token_column": token_column,
            "tag_column": tag_column,
            "sentence_column": sentence_column,
            "text_column": text_column,
            "span_column": span_column,
        }
        check_column_settings(columns)
        self.key_columns = [str(column) for column in (token_column, text_column) if column] or ["text"]
        label_names = [clean(name) for name in label_names or []]
        self.reader = SentenceReader(self.files, format, columns, label_names, split_on)
        self.max_length = max_length

        sentences = self.read_splits(lambda split: self.reader.read(split, self.group_columns(split)))
        source = self._rows_to_learn_from(sentences)
        self.tag_set = TagSet.learn(source, scheme, types, label_names)
        self.scheme = self.tag_set.scheme
        self.tokenizer = fit_tokenizer(tokenizer, lambda: (" ".join(map(clean, row.words)) for row in source))
        self.cutter = WindowCutter(self.tokenizer, max_length, overlap)

        # Whole texts are held out, before they are cut into windows.
        splits = list(self.splits)
        if amount := self.take_validation_split():
            sentences["train"], sentences["valid"] = self._hold_out(sentences["train"], amount)
            splits.append("valid")

        datasets = {}
        for split in splits:
            datasets[split] = self._dataset(sentences[split], self.tag_set.numbers(sentences[split]), split)
        if "train" in datasets:
            datasets["train"] = self._training_dataset(datasets["train"], no_entity_weight)
        self.start(datasets, self.collate)

    def _rows_to_learn_from(self, sentences: dict[str, list[Sentence]]) -> list[Sentence]:
        """For the tags and a new tokenizer: the training rows, unless a test file has nothing to do with them."""
        train = sentences.get("train", [])
        if "train" in self.splits:
            return train
        test = sentences.get("test", [])
        train_tags, test_tags = ({tag for row in rows for tag in row.tags or []} for rows in (train, test))
        if (train_tags & test_tags) - {OUTSIDE}:
            return train
        return test

    def _hold_out(self, sentences: list[Sentence], amount: float) -> tuple[list[Sentence], list[Sentence]]:
        """(kept, held out)."""
        keys = text_keys(sentence.key for sentence in sentences)
        groups = self.group_keys([sentence.record for sentence in sentences])
        split = self.split_training_rows(Rows(len(sentences), keys=keys, groups=groups), amount)
        return [sentences[index] for index in split.kept], [sentences[index] for index in split.held_out]

    # From sentences to examples

    def _dataset(self, sentences: Sequence[Sentence], labels: list[list[int]], source: str) -> TaggingDataset:
        """`source` is what warnings call these rows."""
        examples = [self.cutter.cut(row.words, numbers) for row, numbers in zip(sentences, labels, strict=True)]
        return TaggingDataset(examples, sentences)

    def _training_dataset(self, texts: TaggingDataset, no_entity_weight: float) -> TaggingDataset:
        windows = [window for example in texts.examples for window in example if (window.labels != IGNORE).any()]
        dataset = TaggingDataset([[window] for window in windows])
        if no_entity_weight == 1 or OUTSIDE not in self.tag_set.output_names:
            return dataset

        if self.options.get("max_tokens"):
            raise ConfigError("data_loader.args.max_tokens needs no_entity_weight to be 1.")
        outside = self.tag_set.output_names.index(OUTSIDE)
        is_empty = np.array([np.isin(window.labels, (IGNORE, outside)).all() for window in windows])
        if is_empty.any() and not is_empty.all():
            dataset.sampling_weights = np.where(is_empty, no_entity_weight, 1.0)
        return dataset

    def collate(self, examples: list[list[Window]]) -> tuple[_Tensors, _Tensors]:
        """A row for each window. scores.py describes the target."""
        windows = [window for example in examples for window in example]
        ids = [window.input_ids for window in windows]
        data = {
            "input_ids": self.pad(ids, self.tokenizer.pad_token_id, self.max_length),
            "attention_mask": self.pad([np.ones_like(row) for row in ids], 0, self.max_length),
        }
        gold = self.pad([window.labels for window in windows], IGNORE, self.max_length)
        is_unknown_type = gold >= len(self.tag_set.output_names)
        starts_text = [number == 0 for example in examples for number in range(len(example))]
        target = {
            "labels": gold.masked_fill(is_unknown_type, IGNORE),
            "gold": gold,
            "starts_text": torch.tensor(starts_text),
        }
        return data, target

    # Hooks for checkpoints and the scripts: see BaseDataLoader.

    def describe(self) -> JsonObject:
        return {
            "scheme": self.scheme,
            "types": self.tag_set.types,
            "output_names": self.tag_set.output_names,
            "max_length": self.max_length,
        }

    def read_inputs(self, path: str) -> list[Sentence]:
        return [sentence for sentence, _ in self.stream_inputs(path)]

    def stream_inputs(self, path: str) -> Iterator[tuple[Sentence, JsonObject]]:
        for file in find_files(None, path):
            for sentence in self.reader.inputs(file, self.input_records, self.tag_set.is_tag):
                yield sentence, sentence.other_columns

    def other_columns(self, index: int) -> JsonObject:
        return self.dataset.sentences[index].other_columns

    def by_example(self, output: Nested, batch: MicroBatch[_Tensors, _Tensors]) -> list[tuple[Nested, Nested]]:
        """Return each text's (output, target), for the intervals of options/statistics."""
        split_by_rows = load_option("statistics").split_by_rows
        windows = [len(self.dataset[index]) for index in batch.indices]
        return list(zip(split_by_rows(output, windows), split_by_rows(batch.target, windows), strict=True))

    def for_inputs(self, inputs: Sequence[Sentence | str]) -> Self:
        sentences = []
        for number, given in enumerate(inputs, 1):
            if isinstance(given, str):
                given = Sentence.from_text(given, Record({"text": given}, "input", number), self.reader.split_on)
            sentences.append(given)
        labels = [[0] * len(sentence) for sentence in sentences]  # any will do to mark where the words are
        return self.for_evaluation(self._dataset(sentences, labels, "input"))

    def for_unlabelled(self) -> Self:
        """A window to an example, as in training."""
        texts = super().for_unlabelled()
        windows: list[list[Window]] = []
        sentences = []
        for sentence, example in zip(texts.dataset.sentences, texts.dataset.examples, strict=True):
            windows += [[window] for window in example]
            sentences += [sentence] * len(example)
        return self.for_evaluation(TaggingDataset(windows, sentences))

    def inputs_at(self, index: int) -> list[str]:
        """The words of an example to evaluate on, or of an unlabelled one."""
        return [" ".join(self.dataset.sentences[index].words)]

    def readable(self, output: Nested, batch: MicroBatch[_Tensors, _Tensors]) -> list[JsonObject]:
        sentences = [self.dataset.sentences[index] for index in batch.indices]
        is_word = batch.target["gold"] != IGNORE
        word_logits = logits_of(output)[is_word]  # [words, outputs], text after text
        by_sentence = word_logits.split([len(sentence) for sentence in sentences])
        rows = []
        for sentence, logits in zip(sentences, by_sentence, strict=True):
            rows.append(predictions.prediction_row(sentence, logits, self.tag_set))
        return rows

    def report(self, predictions: list[JsonObject]) -> list[Section]:
        return report.sections(predictions)

    def usage(self, model: nn.Module) -> str:
        return usage.pipeline_code(self.scheme, self.reader.split_on)
