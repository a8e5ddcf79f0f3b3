"""Texts or text pairs with one label, several labels, or a number."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from base.batching import MicroBatch
from data_loader import label_report, labels
from data_loader.readers import Record
from data_loader.readers.records import clean
from data_loader.text_loader import TextLoader, text_of, warn_about_overlap, warn_about_tokens
from data_loader.tokenizers import fit_tokenizer
from utils.config.arguments import Count, Positive
from utils.errors import ConfigError, DataError, listing, suggest
from utils.log import log
from utils.pretrained import Tokenizer, frame_of, unknown_token_id
from utils.publish.sections import Section


class TextDataset:
    """Tokenized once, up front. An example is ({"input_ids": [length], ...}, target)."""

    def __init__(self, records: Sequence[Record], inputs: list[dict[str, np.ndarray]], targets: np.ndarray) -> None:
        self.records, self.inputs, self.targets = records, inputs, targets
        self.lengths = np.array([len(example["input_ids"]) for example in inputs], dtype=np.int32)
        self.strata = targets if targets.dtype.kind == "i" else None
        self.sampling_weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        return self.inputs[index], self.targets[index]


class TextClassificationLoader(TextLoader):
    """One label per row. The label names are those of the training file, sorted, unless the config lists them."""

    problem_type = "single_label_classification"

    def __init__(
        self,
        tokenizer: Tokenizer,
        text_column: str = "text",
        pair_column: str | None = None,
        label_column: str = "label",
        max_length: Positive = 128,
        balanced: bool = False,
        label_names: list[Any] | None = None,
        label_counts: list[Count] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.text_columns = [text_column, *filter(None, [pair_column])]
        self.label_column, self.max_length = label_column, max_length
        if label_column in self.text_columns:
            raise ConfigError("data_loader.args: label_column must differ from text_column and pair_column.")
        rows = self.read_splits(self._read)
        source = rows.get("train") or rows.get("test") or []

        self.label_names = [labels.label_name(name) for name in label_names or []] or self._find_labels(source)
        if len(set(self.label_names)) < len(self.label_names):
            raise ConfigError("data_loader.args.label_names has a name twice.")
        self.tokenizer = fit_tokenizer(tokenizer, lambda: (text for row in source for text in self._texts(row)))
        # Left padding would shift the positions, so only XLNet gets it: it reads its class token from the very end.
        self.pads_left = frame_of(self.tokenizer)[1][-1:] == [self.tokenizer.cls_token_id]
        if max_length <= self.tokenizer.num_special_tokens_to_add(pair=bool(pair_column)):
            raise ConfigError(f"data_loader.args.max_length: {max_length} leaves no room for text.")
        datasets = {split: self._dataset(rows[split], self._targets(rows[split]), split) for split in self.splits}
        if balanced and "train" in datasets:
            if datasets["train"].strata is None:
                raise ConfigError("data_loader.args.balanced needs one label per row.")
            datasets["train"].sampling_weights = np.ones(len(source))  # set below, once the split is known
        self.start(datasets, self.collate)

        self.label_counts = label_counts
        if "train" in datasets and self.dataset.strata is not None:
            counts = np.bincount(self.dataset.strata[self.sampler], minlength=len(self.label_names))
            self.dataset.sampling_weights = 1 / counts[self.dataset.strata] if balanced else None
            self.label_counts = counts.tolist()
        elif not label_counts and self.problem_type == TextClassificationLoader.problem_type:
            found = Counter(name for row in source for name in self._labels_of(row))
            self.label_counts = [found[name] for name in self.label_names]
        if self.held_out is not None:
            rows["train"], rows["valid"] = ([source[index] for index in part] for part in (self.sampler, self.held_out))
        warn_about_overlap({split: [(self._texts(row), row.place) for row in found] for split, found in rows.items()})

    def _read(self, split: str) -> list[Record]:
        return list(self.files.read(split, [*self.text_columns, self.label_column]))

    def _texts(self, record: Record) -> tuple[str, ...]:
        return tuple(text_of(record, column) for column in self.text_columns)

    def _labels_of(self, record: Record) -> list[str]:
        return [labels.label_name(record[self.label_column], record)]

    def _find_labels(self, records: Sequence[Record]) -> list[str]:
        counts = Counter(name for record in records for name in self._labels_of(record))
        labels.warn_about_case(counts)
        if len(counts) < 2:
            where = f"{records[0].path}: {self.label_column!r}" if records else "The data"
            raise DataError(f"{where} has fewer than two labels ({listing(counts)}), so there is nothing to learn.")
        if len(counts) > max(20, len(records) / 2):
            log.warning(
                f"{self.label_column!r} has {len(counts)} labels in {len(records)} rows. Is it the right column? "
                'For a number to predict, set data_loader.type to "TextRegressionLoader".'
            )
        return labels.sort_labels(counts)

    def _label_ids(self, records: Sequence[Record]) -> list[list[int]]:
        index = {name: number for number, name in enumerate(self.label_names)}
        ids = []
        for record in records:
            names = self._labels_of(record)
            if unseen := [name for name in names if name not in index]:
                problem = f"the label {unseen[0]!r} is not one of the training labels."
                raise DataError(f"{record.place}: {problem} {suggest(unseen[0], index)}")
            ids.append([index[name] for name in names])
        return ids

    def _targets(self, records: Sequence[Record]) -> np.ndarray:
        return np.array([ids[0] for ids in self._label_ids(records)], dtype=np.int64)

    def _tokenize(self, records: Sequence[Record], max_length: int) -> list[dict[str, np.ndarray]]:
        inputs = []
        for start in range(0, len(records), 1000):
            columns = map(list, zip(*map(self._texts, records[start : start + 1000]), strict=True))
            encoded = self.tokenizer(*columns, truncation=True, max_length=max_length, return_attention_mask=False)
            for values in zip(*encoded.values(), strict=True):
                # A tokenizer with no special tokens makes nothing of an empty text.
                inputs.append(
                    {key: np.array(ids or [0], dtype=np.int32) for key, ids in zip(encoded, values, strict=True)}
                )
        return inputs

    def _dataset(self, records: Sequence[Record], targets: np.ndarray, source: str) -> TextDataset:
        dataset = TextDataset(records, self._tokenize(records, self.max_length), targets)
        full = [records[index] for index in np.flatnonzero(dataset.lengths == self.max_length).tolist()]
        cut = sum(len(example["input_ids"]) > self.max_length for example in self._tokenize(full, self.max_length + 1))
        ids = np.concatenate([example["input_ids"] for example in dataset.inputs])
        marks = len(records) * self.tokenizer.num_special_tokens_to_add(pair=len(self.text_columns) > 1)
        unknown = int((ids == unknown_token_id(self.tokenizer)).sum())
        warn_about_tokens(
            source, len(records), cut, max(len(ids) - marks, 1), unknown, f"max_length ({self.max_length})"
        )
        return dataset

    def collate(self, examples: list[tuple[dict[str, np.ndarray], np.ndarray]]) -> tuple[dict[str, Tensor], Tensor]:
        inputs, targets = zip(*examples, strict=True)
        pad = functools.partial(self.pad, limit=self.max_length, left=self.pads_left)
        fills = {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": self.tokenizer.pad_token_type_id}
        data = {key: pad([example[key] for example in inputs], fills.get(key, 0)) for key in inputs[0]}
        data["attention_mask"] = pad([np.ones_like(example["input_ids"]) for example in inputs], 0)
        return data, torch.from_numpy(np.stack(targets))

    def describe(self) -> dict[str, Any]:
        return {
            "label_names": self.label_names,
            "label_counts": self.label_counts,
            "problem_type": self.problem_type,
            "max_length": self.max_length,
        }

    def read_inputs(self, path: str) -> list[Record]:
        return self.input_records(path, self.text_columns)

    def for_inputs(self, inputs: Sequence[Any]) -> Self:
        """Strings for a model of pairs are taken two at a time."""
        width = len(self.text_columns)
        if isinstance(inputs[0], str):
            if len(inputs) % width:
                raise DataError("This model reads pairs: give two texts for each input.")
            rows = (map(clean, inputs[start : start + width]) for start in range(0, len(inputs), width))
            inputs = [Record(zip(self.text_columns, row, strict=True), "input", n) for n, row in enumerate(rows, 1)]
        return self.for_evaluation(self._dataset(inputs, np.zeros(len(inputs)), "input"))

    def readable(self, output: Tensor, batch: MicroBatch) -> list[dict[str, Any]]:
        rows = []
        for index, logits in zip(batch.indices, output, strict=True):
            record = self.dataset.records[index]
            row: dict[str, Any] = dict(zip(("text", "pair"), self._texts(record), strict=False))
            if self.label_column in record:
                row["label"] = self._readable_target(self.dataset.targets[index])
            rows.append(row | self._readable_output(logits))
        return rows

    def report(self, predictions: list[dict[str, Any]]) -> list[Section]:
        return label_report.single_label(self.label_names, predictions)

    def usage(self, model: Any) -> str:
        given = '{"text": text, "text_pair": pair}' if len(self.text_columns) > 1 else "text"
        return f"""
from transformers import pipeline

classify = pipeline("text-classification", model=NAME)


def predict({", ".join(["text", "pair"][: len(self.text_columns)])}):
    return classify([{given}], top_k=None, truncation=True, max_length={self.max_length})[0]
"""

    def _readable_target(self, target: np.ndarray) -> Any:
        return self.label_names[int(target)]

    def _readable_output(self, logits: Tensor) -> dict[str, Any]:
        return {"prediction": self.label_names[int(logits.argmax())], "probabilities": self._by_name(logits.softmax(0))}

    def _by_name(self, probabilities: Tensor) -> dict[str, float]:
        pairs = zip(self.label_names, probabilities.tolist(), strict=True)
        return {name: float(f"{value:.6g}") for name, value in sorted(pairs, key=lambda pair: -pair[1])}


class MultiLabelLoader(TextClassificationLoader):
    """Any number of labels per row, none included: a list, or names joined by `label_separator`."""

    problem_type = "multi_label_classification"

    def __init__(self, label_separator: str = ",", **options: Any) -> None:
        self.label_separator = label_separator or ","
        super().__init__(**options)

    def _read(self, split: str) -> list[Record]:
        return list(self.files.read(split, [*self.text_columns, self.label_column], may_be_empty=[self.label_column]))

    def _labels_of(self, record: Record) -> list[str]:
        return labels.label_list(record, self.label_column, self.label_separator)

    def _targets(self, records: Sequence[Record]) -> np.ndarray:
        targets = np.zeros((len(records), len(self.label_names)), dtype=np.float32)
        for row, ids in zip(targets, self._label_ids(records), strict=True):
            row[ids] = 1
        return targets

    def report(self, predictions: list[dict[str, Any]]) -> list[Section]:
        return label_report.multi_label(self.label_names, predictions)

    def _readable_target(self, target: np.ndarray) -> list[str]:
        return [self.label_names[index] for index in np.flatnonzero(target)]

    def _readable_output(self, logits: Tensor) -> dict[str, Any]:
        return {
            "prediction": self._readable_target((logits > 0).numpy()),
            "probabilities": self._by_name(logits.sigmoid()),
        }


class TextRegressionLoader(TextClassificationLoader):
    """One number per row."""

    problem_type = "regression"

    def _find_labels(self, records: Sequence[Record]) -> list[str]:
        return [self.label_column]

    def _targets(self, records: Sequence[Record]) -> np.ndarray:
        return np.array(labels.numbers(records, self.label_column), dtype=np.float32)

    def report(self, predictions: list[dict[str, Any]]) -> list[Section]:
        return label_report.regression(predictions)

    def _readable_target(self, target: np.ndarray) -> float:
        return float(f"{target:.7g}")

    def _readable_output(self, logits: Tensor) -> dict[str, Any]:
        return {"prediction": logits.item()}
