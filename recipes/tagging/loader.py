"""Texts with a tag for each word."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from base.holding_out import Rows
from base.seen_rows import row_keys, text_key
from data_loader.readers import Format, Record
from data_loader.sources import find_files
from data_loader.text_loader import TextLoader
from recipes.tagging import predictions, report, standoff, usage
from recipes.tagging.layouts import check_column_settings
from recipes.tagging.offsets import Offsets, Overlaps
from recipes.tagging.reading import CONLL_FORMATS, SentenceReader
from recipes.tagging.schemes import OUTSIDE, Scheme
from recipes.tagging.sentences import Sentence, SplitOn
from recipes.tagging.tag_set import TagSet
from recipes.tagging.windows import Window, WindowCutter, WordPiece
from utils.errors import ConfigError, DataError, shorten
from utils.files import sha256_of
from utils.log import log
from utils.options import load_option
from utils.pretrained import PretrainedConfig, Tokenizer
from utils.publish.sections import Section
from utils.tensors import IGNORE, logits_of
from utils.text.records import clean
from utils.text.tokenizers import fit_tokenizer
from utils.types import Json, JsonObject, Nested
from utils.validation import Fraction

_Tensors = dict[str, Tensor]

LONGEST_WINDOW = 512  # unless the config asks for more. A longer one costs memory, and no text needs it.
MOST_INEXACT = 0.05  # the share of training spans that may be off word boundaries, unless the config sets split_on


class TaggingDataset:
    """An example is a list of windows.

    To evaluate, it is all those of one text, so that an entity across two windows is whole in any batch. To train, it
    is one window, so that a step's memory does not depend on the longest text.
    """

    def __init__(self, examples: list[list[Window]], sentences: Sequence[Sentence], row_keys: np.ndarray) -> None:
        self.examples = examples
        self.sentences = sentences  # the text that each example is, or is a window of

        # BaseDataLoader reads these.
        self.row_keys = row_keys
        self.lengths = np.array([sum(len(window.input_ids) for window in example) for example in examples])
        self.sampling_weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> list[Window]:
        return self.examples[index]

    def subset(self, indices: Sequence[int], examples: list[list[Window]] | None = None) -> "TaggingDataset":
        """Return the texts at `indices`, perhaps with other `examples` in place of their own."""
        examples = examples or [self.examples[index] for index in indices]
        return TaggingDataset(examples, [self.sentences[index] for index in indices], self.row_keys[list(indices)])

    def by_window(self) -> "TaggingDataset":
        """Return a data set with an example for each window."""
        indices = [index for index, example in enumerate(self.examples) for _ in example]
        return self.subset(indices, [[window] for example in self.examples for window in example])


class TaggingLoader(TextLoader[Sentence, Nested]):
    """Reads CoNLL, lists of tokens and tags, a token a row, or text with spans. README.md lists the settings."""

    dataset: TaggingDataset
    decides = ("scheme", "output_names")
    fixed_by_weights = ("scheme", "types", "word_piece")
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
        split_on: SplitOn | None = None,
        max_length: PositiveInt | None = None,
        overlap: NonNegativeInt | None = None,
        no_entity_weight: Fraction = 1.0,
        offsets: Offsets | None = None,
        overlapping_spans: Overlaps = "refuse",
        ignore_keys: list[str] | None = None,
        word_piece: WordPiece | None = None,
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
        is_current = not self.history.has_old_rules  # which scored every row, and guessed where a file was unclear
        if not is_current:
            self.options.setdefault("score_trained_rows", True)
        self.reader = SentenceReader(
            self.files,
            format,
            columns,
            label_names,
            split_on or ("script" if is_current else "punctuation"),
            scheme,
            offsets,
            overlapping_spans,
            ignore_keys or [],
            is_strict=is_current,
        )

        sentences = self.read_splits(lambda split: self.reader.read(split, self.group_columns(split)))
        for split, rows in sentences.items():
            _check_boundaries(rows, may_refuse=split == "train" and not split_on)
        source = sentences.get("train") or sentences.get("test") or []
        self.tag_set = TagSet.learn(source, scheme, types, label_names)
        self.scheme = self.tag_set.scheme
        self.tokenizer = fit_tokenizer(tokenizer, lambda: (" ".join(map(clean, row.words)) for row in source))
        self.max_length = max_length or min(self.model_limit(), LONGEST_WINDOW)
        word_piece = word_piece or ("last" if is_current and _is_decoder(self.model_config()) else "first")
        self.cutter = WindowCutter(self.tokenizer, self.max_length, overlap, word_piece)

        datasets = {}
        for split in self.splits:
            rows = sentences[split]
            if is_current:
                self.tag_set.respell(rows)
            datasets[split] = self._dataset(rows, self.tag_set.numbers(rows))
            ids = (window.input_ids for example in datasets[split].examples for window in example)
            self.check_tokens(split, (" ".join(row.words) for row in rows), ids)

        # Whole texts are held out, before each window becomes an example.
        if amount := self.take_validation_split():
            datasets["train"], datasets["valid"] = self._hold_out(datasets["train"], amount)
        if "train" in datasets:
            datasets["train"] = self._training_dataset(datasets["train"], no_entity_weight)
        self.start(datasets, self.collate)

    def _hold_out(self, texts: TaggingDataset, amount: float) -> tuple[TaggingDataset, TaggingDataset]:
        """Return (kept, held out)."""
        groups = self.group_keys([sentence.record for sentence in texts.sentences])
        rows = Rows(len(texts), keys=texts.row_keys[:, 0], groups=groups, row_keys=texts.row_keys)
        split = self.split_training_rows(rows, amount)
        return texts.subset(split.kept.tolist()), texts.subset(split.held_out.tolist())

    # From sentences to examples

    def _dataset(self, sentences: Sequence[Sentence], labels: list[list[int]]) -> TaggingDataset:
        examples = []
        for sentence, numbers in zip(sentences, labels, strict=True):
            first, *others = self.cutter.cut(sentence.words, numbers)
            examples.append([first._replace(wordless=sum(not words for _, words in sentence.inexact)), *others])
        ids = (np.concatenate([window.input_ids for window in example]) for example in examples)
        return TaggingDataset(examples, sentences, row_keys((text_key(row.key) for row in sentences), ids))

    def _training_dataset(self, texts: TaggingDataset, no_entity_weight: float) -> TaggingDataset:
        dataset = texts.by_window()
        dataset = dataset.subset([i for i, (window,) in enumerate(dataset.examples) if (window.labels != IGNORE).any()])
        if no_entity_weight == 1 or OUTSIDE not in self.tag_set.output_names:
            return dataset

        if self.options.get("max_tokens"):
            raise ConfigError("data_loader.args.max_tokens needs no_entity_weight to be 1.")
        outside = self.tag_set.output_names.index(OUTSIDE)
        is_empty = np.array([np.isin(window.labels, (IGNORE, outside)).all() for (window,) in dataset.examples])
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
        is_out_of_reach = gold >= len(self.tag_set.output_names)
        starts_text = [number == 0 for example in examples for number in range(len(example))]
        target = {
            "labels": gold.masked_fill(is_out_of_reach, IGNORE),
            "gold": gold,
            "wordless": torch.tensor([window.wordless for window in windows]),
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
            "split_on": self.reader.split_on,
            "word_piece": self.cutter.word_piece,
        }

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """brat's annotations are part of the data, though only their texts are named."""
        found = {}
        for split, digests in super().fingerprints().items():
            annotations = filter(None, map(standoff.annotation_file, self.files.paths(split)))
            found[split] = digests | {str(path): sha256_of(path) for path in annotations}
        return found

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
        return self.for_evaluation(self._dataset(sentences, labels))

    def for_unlabelled(self) -> Self:
        """A window to an example, as in training."""
        return self.for_evaluation(super().for_unlabelled().dataset.by_window())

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
        return usage.pipeline_code(self.scheme, self.reader.split_on, self.cutter.word_piece)


def _is_decoder(config: PretrainedConfig | None) -> bool:
    """Return whether a token sees only those before it, so that a word is whole only at its last piece."""
    from transformers.models.auto import modeling_auto

    if config is None:
        return False
    config = config.get_text_config()
    is_causal_lm = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_encoder = config.model_type in (*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "xlnet")
    return is_causal_lm and not is_encoder


def _check_boundaries(sentences: Sequence[Sentence], may_refuse: bool) -> None:
    """Say how many spans start or end inside a word, as a model that tags words can never give those."""
    inexact = [(sentence, span) for sentence in sentences for span, _ in sentence.inexact]
    if not inexact:
        return
    total = sum(len(sentence.spans) for sentence in sentences)
    sentence, span = inexact[0]
    found = f"{span.place}: {len(inexact)} of {total} spans start or end inside a word"
    found += f", such as {shorten(sentence.text[span.start : span.end])!r}."
    if may_refuse and len(inexact) > MOST_INEXACT * total:
        raise DataError(
            f"{found} Check that the text was not changed after it was annotated. "
            'To learn them, set data_loader.args.split_on to "characters". '
            'To leave them out of the loss and count them as missed, set data_loader.args.split_on to "script".'
        )
    log.info(f"{found} They are left out of the loss, and count as missed.")
