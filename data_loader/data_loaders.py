"""Texts or text pairs with one label, several labels, or a number."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Self, cast

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.utils.data import default_collate

from base.batching import MicroBatch
from base.holding_out import text_key
from base.seen_rows import row_keys
from data_loader import labels
from data_loader.data_files import Column, names_of
from data_loader.labels import LabelLayout
from data_loader.readers import Record
from data_loader.text_loader import TextLoader, note_truncated, pad, text_of
from utils.errors import ConfigError, DataError, format_names, shorten, suggest
from utils.options import has_option, load_option
from utils.pretrained import Tokenizer, frame_of, prepare_for_pairs
from utils.publish.sections import Section
from utils.templates import template
from utils.tensors import logits_of
from utils.text.long_texts import batches, cut_texts
from utils.text.records import clean, fold
from utils.text.tokenizers import fit_tokenizer
from utils.types import Json, JsonObject, Nested

_Arrays = dict[str, np.ndarray]
_Example = tuple[_Arrays, np.ndarray | _Arrays]  # (inputs, target)
_Data = dict[str, Tensor]
_Target = Tensor | dict[str, Tensor]

_BATCH_KEYS = ("labels", "input_ids", "attention_mask", "token_type_ids")


class TextDataset:
    """Tokenized once, up front. An example is ({"input_ids": [length], ...}, target).

    With `extra_targets`, which has an array [rows] for each name, the target is {"labels": ..., name: ...}.
    """

    def __init__(self, records: Sequence[Record], inputs: list[_Arrays], targets: np.ndarray) -> None:
        self.records = records
        self.inputs = inputs
        self.targets = targets
        self.extra_targets: _Arrays = {}
        self.is_truncated = np.zeros(len(inputs), dtype=bool)

        # BaseDataLoader reads these.
        self.lengths = np.array([len(example["input_ids"]) for example in inputs], dtype=np.int32)
        self.strata = targets if targets.dtype.kind == "i" else None
        self.sampling_weights: np.ndarray | None = None
        self.text_keys: np.ndarray | None = None
        self.group_keys: np.ndarray | None = None
        self.row_keys: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> _Example:
        if not self.extra_targets:
            return self.inputs[index], self.targets[index]
        target = {"labels": self.targets[index]}
        for name, values in self.extra_targets.items():
            target[name] = values[index]
        return self.inputs[index], target


class TextClassificationLoader(TextLoader[Record, Nested]):
    """One label per row. The label names are those of the training file, sorted, unless the config lists them.

    `extra_inputs` and `extra_targets` name numeric columns, which go to the model and to the loss.
    """

    dataset: TextDataset
    problem_type = "single_label_classification"
    # Arguments that cannot be changed when testing or predicting with a checkpoint.
    fixed_by_weights = ("label_names",)
    takes_group_column = True
    label_separator: str | None = None  # where a row may have several labels

    def __init__(
        self,
        tokenizer: Tokenizer,
        text_column: Column = "text",
        pair_column: Column | None = None,
        label_column: Column = "label",
        max_length: PositiveInt | None = None,
        balanced: bool = False,
        label_names: list[Json] | None = None,
        label_counts: list[NonNegativeInt] | None = None,
        extra_inputs: list[str] | None = None,
        extra_targets: list[str] | None = None,
        ignore_labels: list[str | float | bool] | None = None,
        label_names_file: str | None = None,
        top_k: PositiveInt | None = None,
        class_weights: list[NonNegativeFloat] | None = None,
        weighs_classes: bool = False,
        windows: bool = False,
        **options: Json,
    ) -> None:
        self.other_files = [label_names_file] if label_names_file else []
        super().__init__(**options)
        self.text_columns = [text_column]
        if pair_column:
            self.text_columns.append(pair_column)
        self.key_columns = names_of(self.text_columns)
        self.layout = LabelLayout(label_column, self.label_separator, label_names or [], ignore_labels)
        if label_names_file or not isinstance(label_column, str) or (self.label_separator and has_option("layouts")):
            layouts = load_option("layouts", "label_names_file, or a list as label_column,")
            self.layout = layouts.CodedLabels(self.layout, self.files, label_names_file)
        self.label_column = self.layout.column
        self.shown_columns = [*self.text_columns, label_column]
        self.files.name_columns(text_column=text_column, pair_column=pair_column, label_column=label_column)
        self.top_k = top_k
        self.extra_inputs = extra_inputs or []
        self.extra_targets = extra_targets or []
        self._check_columns()

        # The labels and a new tokenizer are learnt from the training rows, or failing that from the test rows.
        rows = self.read_splits(self._read)
        source = rows.get("train") or rows.get("test") or []
        self.label_names = self.layout.names or self._find_labels(source)
        self._set_tokenizer(tokenizer, source, max_length)
        self.windows = windows
        self.text_limit = self.max_length
        if windows:  # of max_length each, which the model makes
            self.text_limit = load_option("windows", "data_loader.args.windows").text_limit(self)

        datasets = {split: self._labelled_dataset(rows[split], split) for split in self.splits}
        train = datasets.get("train")
        if train is not None and self.options.get("validation_split"):
            train.text_keys = np.array([text_key(*self._texts(record)) for record in rows["train"]], dtype=np.int64)
            train.group_keys = self.group_keys(rows["train"])
        if balanced and train is not None:
            if train.strata is None:
                raise ConfigError("data_loader.args.balanced needs one label per row.")
            train.sampling_weights = np.ones(len(train))  # for `start` to see; the real ones need its split
        self.start(datasets, self.collate)

        # Classes are counted over the rows that are trained on, leaving out those held out.
        self.label_counts = label_counts
        if train is not None and train.strata is not None:
            counts = np.bincount(train.strata[self.sampler], minlength=len(self.label_names))
            self.label_counts = counts.tolist()
            if balanced:
                train.sampling_weights = 1 / counts[train.strata].clip(min=1)  # a class may be all held out
        elif not label_counts and self.problem_type == TextClassificationLoader.problem_type:
            found = Counter(self._labels_of(record)[0] for record in source)
            self.label_counts = [found[name] for name in self.label_names]
        self.class_weights = class_weights
        if weighs_classes and train is not None and not (balanced or class_weights):
            self.class_weights = self._class_weights(train.targets[self.sampler])

    # Columns.

    def _check_columns(self) -> None:
        # Columns are found whatever their case, so an input called "Label" would hand the model its answer.
        texts, label = names_of(self.text_columns), names_of([self.layout.source])
        if not all([texts, label, *texts, *label]) or set(texts) & set(label):
            raise ConfigError("data_loader.args: text_column and label_column must each name a column, and differ.")
        for setting, names in {"extra_inputs": self.extra_inputs, "extra_targets": self.extra_targets}.items():
            for name in names:
                if fold(name) in map(fold, [*texts, *label]) or name in _BATCH_KEYS:
                    raise ConfigError(
                        f"data_loader.args.{setting}: {name!r} is a text or label column, or a batch's own name."
                    )

    def _read(self, split: str) -> list[Record]:
        columns = [
            *self.text_columns,
            self.layout.source,
            *self.extra_inputs,
            *self.extra_targets,
            *self.group_columns(split),
        ]
        may_be_empty = [self.layout.source] if self.label_separator else []
        if self.files.is_line_aligned(split, columns):
            records = self.files.read_aligned(split, names_of(columns), names_of(may_be_empty))
        else:
            records = self.files.read(split, columns, may_be_empty)
        return self.layout.apply(list(records))

    def _texts(self, record: Record) -> tuple[str, ...]:
        return tuple(text_of(record, column) for column in self.text_columns)

    # Labels.

    def _labels_of(self, record: Record) -> list[str]:
        return LabelLayout.values(self.layout, record)  # by name, under label_column, whatever the layout was

    def _find_labels(self, records: Sequence[Record]) -> list[str]:
        counts = Counter(name for record in records for name in self._labels_of(record))
        if len(counts) < 2:
            where = f"{records[0].path}: " if records else ""
            raise DataError(
                f"{where}{self.label_column!r} has fewer than two labels ({format_names(counts)}), "
                "so there is nothing to learn."
            )
        if has_option("statistics"):
            load_option("statistics").check_classes(self.layout, counts)
        return labels.sort_labels(counts)

    def _label_ids(self, records: Sequence[Record]) -> list[list[int]]:
        """For each row, the class numbers of its labels."""
        id_of = {name: number for number, name in enumerate(self.label_names)}
        for record in records:
            for name in set(self._labels_of(record)) - id_of.keys():
                advice = self.layout.advice_on(name) or suggest(shorten(name), map(shorten, id_of))
                raise DataError(
                    f"{record.place}: the label {shorten(name)!r} is not one of the training labels. {advice}"
                )
        return [[id_of[name] for name in self._labels_of(record)] for record in records]

    def _targets(self, records: Sequence[Record]) -> np.ndarray:
        """Class numbers [rows]."""
        return np.array([ids[0] for ids in self._label_ids(records)], dtype=np.int64)

    def _class_weights(self, targets: np.ndarray) -> list[float] | None:
        """Return the weight of each class's rows, with a mean of 1. The square root gains macro-F1 at no accuracy."""
        weights = np.bincount(targets, minlength=len(self.label_names)).clip(min=1) ** -0.5
        return (weights / weights[targets].mean()).tolist()

    # From rows to examples.

    def _set_tokenizer(self, tokenizer: Tokenizer, records: Sequence[Record], max_length: int | None) -> None:
        """One that is still untrained is trained on `records`."""
        self.tokenizer = fit_tokenizer(tokenizer, lambda: (text for row in records for text in self._texts(row)))
        self.max_length = max_length or self.model_limit()
        if self.text_columns[1:] and not self.history.checkpoint:
            prepare_for_pairs(self.tokenizer)
        # Left padding would shift the positions, so only XLNet gets it: it reads its class token from the very end.
        _, closing_ids = frame_of(self.tokenizer)
        self.pads_left = closing_ids[-1:] == [self.tokenizer.cls_token_id]
        self._special_tokens = self.tokenizer.num_special_tokens_to_add(pair=len(self.text_columns) > 1)  # in a row
        if self.max_length <= self._special_tokens:
            raise ConfigError(f"data_loader.args.max_length: {self.max_length} leaves no room for text.")

    def _tokenize(self, records: Sequence[Record], max_length: int) -> list[_Arrays]:
        inputs = []
        texts = (cut_texts(self.tokenizer, self._texts(record), max_length) for record in records)
        for chunk in batches(texts):
            columns = [list(column) for column in zip(*chunk, strict=True)]  # the texts, and perhaps their pairs
            encoded = self.tokenizer(*columns, truncation=True, max_length=max_length, return_attention_mask=False)
            for number, row in enumerate(chunk):
                # A tokenizer with no special tokens makes nothing of an empty text.
                example = {key: np.array(ids[number] or [0], dtype=np.int32) for key, ids in encoded.items()}
                if self.tokenizer.eos_token and self.tokenizer.eos_token in " ".join(row) and self._reads_at_end:
                    example |= self._tokenize_as_text(row, max_length)
                inputs.append(example)
        return inputs

    @functools.cached_property
    def _reads_at_end(self) -> bool:
        """BART and T5 read a text at its end token, and refuse a batch in which one text has another inside it."""
        return getattr(self.model_config(), "is_encoder_decoder", False)

    def _tokenize_as_text(self, texts: Sequence[str], max_length: int) -> _Arrays:
        options = {"split_special_tokens": True, "return_special_tokens_mask": True, "return_attention_mask": False}
        encoded = self.tokenizer(*texts, truncation=True, max_length=max_length, **options)
        arrays = {key: np.array(ids, dtype=np.int32) for key, ids in encoded.items()}
        # SentencePiece has the end token among its pieces too.
        is_text = arrays.pop("special_tokens_mask") == 0
        is_stray = is_text & (arrays["input_ids"] == self.tokenizer.eos_token_id)
        arrays["input_ids"][is_stray] = self.tokenizer.unk_token_id
        return arrays

    def _dataset(self, records: Sequence[Record], targets: np.ndarray, source: str) -> TextDataset:
        """`source` is what warnings call these rows."""
        inputs = self._tokenize(records, self.text_limit)
        for name in self.extra_inputs:
            for example, value in zip(inputs, _numeric_column(records, name), strict=True):
                example[name] = value
        dataset = TextDataset(records, inputs, targets)

        # A text that fills max_length was truncated only if it grows when it is given room for one more token.
        is_full = dataset.lengths == self.text_limit
        with_room = self._tokenize(list(itertools.compress(records, is_full)), self.text_limit + 1)
        dataset.is_truncated[is_full] = [len(row["input_ids"]) > self.text_limit for row in with_room]
        note_truncated(source, dataset.is_truncated.sum(), len(records), "max_length", self.text_limit)
        return dataset

    def _labelled_dataset(self, records: Sequence[Record], split: str) -> TextDataset:
        dataset = self._dataset(records, self._targets(records), split)
        dataset.extra_targets = {name: _numeric_column(records, name) for name in self.extra_targets}

        texts = list(map(self._texts, records))
        self.check_tokens(split, itertools.chain(*texts), (example["input_ids"] for example in dataset.inputs))
        # With other inputs beside it, the same text is another row.
        others = [[str(record[name]) for name in self.extra_inputs] for record in records]
        dataset.row_keys = row_keys(
            (text_key(*text, *other) for text, other in zip(texts, others, strict=True)),
            (
                [*example["input_ids"], *"".join(other).encode()]
                for example, other in zip(dataset.inputs, others, strict=True)
            ),
        )
        return dataset

    # From examples to a batch.

    def collate(self, examples: list[_Example]) -> tuple[_Data, _Target]:
        """A row of values per example is padded to [batch, length]. A single value is stacked to [batch]."""
        inputs, targets = zip(*examples, strict=True)
        pad_values = {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": self.tokenizer.pad_token_type_id}
        data = {}
        for key in inputs[0]:
            values = [example[key] for example in inputs]
            if np.ndim(values[0]) == 0:
                data[key] = pad([values], 0)[0]
            else:
                data[key] = self.pad(values, pad_values.get(key, 0), self.text_limit, self.pads_left)
        masks = [np.ones_like(example["input_ids"]) for example in inputs]
        data["attention_mask"] = self.pad(masks, 0, self.text_limit, self.pads_left)

        return data, default_collate(list(targets))

    # Hooks for checkpoints and the scripts: see BaseDataLoader.

    def describe(self) -> JsonObject:
        return {
            "label_names": self.label_names,
            "label_counts": self.label_counts,
            "problem_type": self.problem_type,
            "max_length": self.max_length,
            "class_weights": self.class_weights,
            "windows": self.windows,
        }

    def input_columns(self) -> list[Column]:
        return [*self.text_columns, *self.extra_inputs]

    def for_inputs(self, inputs: Sequence[Record | str]) -> Self:
        """Strings for a model of pairs are taken two at a time."""
        if isinstance(inputs[0], str):
            records = self._records_from_texts(cast(Sequence[str], inputs))
        else:
            records = cast(Sequence[Record], inputs)
        no_targets = np.zeros(len(records), dtype=np.float32)  # Apple's GPUs have no float64
        return self.for_evaluation(self._dataset(records, no_targets, "input"))

    def inputs_at(self, index: int) -> Sequence[Record | str]:
        """What `for_inputs` makes that example from, in a loader with another tokenizer and other column names."""
        record = self.dataset.records[index]
        if self.extra_inputs:
            return [record.with_values({name: record[name] for name in names_of(self.input_columns())})]
        return self._texts(record)

    def _records_from_texts(self, texts: Sequence[str]) -> Sequence[Record]:
        if self.extra_inputs:
            raise DataError(
                f"This model reads {format_names(map(repr, self.extra_inputs))} as well as the text, "
                "so a text alone is not "
                f"enough. Give a file (--data FILE) with the columns {format_names(names_of(self.input_columns()))}."
            )
        width = len(self.text_columns)
        if len(texts) % width:
            raise DataError("This model reads pairs: give two texts for each input.")
        records = []
        for number, start in enumerate(range(0, len(texts), width), 1):
            row = dict.fromkeys(names_of(self.text_columns), "")
            for column, text in zip(self.text_columns, texts[start : start + width], strict=True):
                row[names_of([column])[0]] = clean(text)
            records.append(Record(row, "input", number))
        return records

    def readable(self, output: Nested, batch: MicroBatch[_Data, _Target]) -> list[JsonObject]:
        batch_logits = logits_of(output)
        rows = []
        for index, logits in zip(batch.indices, batch_logits, strict=True):
            record = self.dataset.records[index]
            row: JsonObject = dict(zip(["text", "pair"], self._texts(record), strict=False))
            if self.label_column in record:  # inputs to predict on have none
                row["label"] = self._readable_target(self.dataset.targets[index])
            row.update(self._readable_output(logits))
            if self.top_k and "probabilities" in row and "label" not in row:  # a report needs them all
                row["probabilities"] = dict(list(row["probabilities"].items())[: self.top_k])
            rows.append(row)
        return rows

    def report(self, predictions: list[JsonObject]) -> list[Section]:
        if not has_option("statistics"):
            return []
        return load_option("statistics").classifier_report(self.problem_type, self.label_names, predictions)

    def usage(self, model: nn.Module) -> str:
        if self.extra_inputs:  # a pipeline would predict without them
            return ""
        if self.windows:
            return load_option("windows").usage(self)
        return template("classifier_usage.py.jinja").render(is_pair=self.text_columns[1:], max_length=self.max_length)

    def _readable_target(self, target: np.ndarray) -> str | list[str] | float:
        return self.label_names[int(target)]

    def _readable_output(self, logits: Tensor) -> JsonObject:
        return {
            "prediction": self.label_names[int(logits.argmax())],
            "probabilities": self._by_name(logits.softmax(0)),
        }

    def _by_name(self, probabilities: Tensor) -> dict[str, float]:
        """Highest first, to six significant digits."""
        pairs = zip(self.label_names, probabilities.tolist(), strict=True)
        highest_first = sorted(pairs, key=lambda pair: -pair[1])
        return {name: float(f"{value:.6g}") for name, value in highest_first}


class MultiLabelLoader(TextClassificationLoader):
    """Any number of labels per row, none included: a list, or names joined by `label_separator`."""

    problem_type = "multi_label_classification"

    def __init__(self, label_separator: str = ",", **options: Json) -> None:
        self.label_separator = label_separator or ","  # first, because the constructor below reads the labels
        super().__init__(**options)

    def _targets(self, records: Sequence[Record]) -> np.ndarray:
        """0 or 1 [rows, labels]."""
        targets = np.zeros((len(records), len(self.label_names)), dtype=np.float32)
        for row, ids in zip(targets, self._label_ids(records), strict=True):
            row[ids] = 1
        return targets

    def _class_weights(self, targets: np.ndarray) -> list[float]:
        """Return the weight of each label's positive rows. Its full odds would have it predicted far too often."""
        positives = targets.sum(0).clip(min=1)
        return np.sqrt((len(targets) - positives).clip(min=1) / positives).tolist()

    def _readable_target(self, target: np.ndarray) -> list[str]:
        return [self.label_names[index] for index in np.flatnonzero(target)]

    def _readable_output(self, logits: Tensor) -> JsonObject:
        chosen = logits > 0  # a probability above 0.5
        return {
            "prediction": self._readable_target(chosen.numpy()),
            "probabilities": self._by_name(logits.sigmoid()),
        }


class TextRegressionLoader(TextClassificationLoader):
    """One number per row."""

    problem_type = "regression"

    def __init__(self, target_scale: tuple[float, float] | None = None, **options: Json) -> None:
        """`target_scale` is the targets' mean and standard deviation, or 0 and 1 if they are near those."""
        super().__init__(**options)
        self.target_scale = target_scale
        if "train" in self.splits and not self.history.checkpoint and not target_scale:
            targets = self.dataset.targets[self.sampler].astype(np.float64)
            is_near = abs(targets.mean()) < 5 and 0.1 < targets.std() < 5
            self.target_scale = (0.0, 1.0) if is_near else (targets.mean(), targets.std() or 1.0)

    def describe(self) -> JsonObject:
        return super().describe() | {"target_scale": self.target_scale}

    def _check_columns(self) -> None:
        super()._check_columns()
        if not isinstance(self.layout.source, str) or self.other_files:
            raise ConfigError("data_loader.args: regression takes one label_column, and no label_names_file.")

    def _find_labels(self, records: Sequence[Record]) -> list[str]:
        """The model gets one output, named after the column."""
        return [self.label_column]

    def _targets(self, records: Sequence[Record]) -> np.ndarray:
        return _numeric_column(records, self.label_column)

    def _class_weights(self, targets: np.ndarray) -> None:
        return None

    def _readable_target(self, target: np.ndarray) -> float:
        return float(f"{target:.7g}")  # the digits that float32 keeps, so that 0.1 is shown as 0.1

    def _readable_output(self, logits: Tensor) -> JsonObject:
        return {"prediction": logits.item()}


def _numeric_column(records: Sequence[Record], column: str) -> np.ndarray:
    return np.array(labels.numbers(records, column), dtype=np.float32)
