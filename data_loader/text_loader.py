"""What the loaders of text share: the settings for reading files, holding rows out, and padding."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, Self, TypeVar, cast

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from base.base_data_loader import BaseDataLoader, Input, Output
from base.contracts import Dataset
from base.holding_out import SPLIT_SEED, Rows, Split, fold_of, text_key
from data_loader.data_files import (
    Column,
    DataFiles,
    empty_columns,
)
from data_loader.readers import Format, Record, is_empty
from data_loader.sources import find_files
from utils.errors import ConfigError, DataError, shorten
from utils.files import to_json
from utils.log import log
from utils.options import has_option, load_option
from utils.pretrained import PretrainedConfig
from utils.text.records import fold
from utils.types import Json, JsonObject
from utils.validation import validate

_NO_LIMIT = 10**9  # a tokenizer with no limit gives a larger one
# The models that number their positions from after the pad id.
_LIKE_ROBERTA = "roberta|camembert|mpnet|longformer|luke|data2vec|ibert|xmod|esm"

_Item = TypeVar("_Item")
_Numbers = Sequence[float] | np.ndarray | Tensor  # one row to pad


class TextLoader(BaseDataLoader[Input, Output]):
    """A subclass calls this constructor, builds its data sets from `self.files`, and then calls `start`.

    `self.splits` names the data sets to build: train and perhaps valid for training, test for testing, and none
    for predicting.
    """

    files_class = DataFiles  # a subclass of it can read a layout of its own, by overriding `records`
    takes_group_column = False  # true for a subclass that gives its training set `group_keys`
    key_columns: Sequence[str] = ()  # those that a training set's `text_keys` are made from
    shown_columns: Sequence[Column | None] = ()  # those that `readable` shows. Predictions get a copy of the others.
    other_files: Sequence[str] = ()  # those that it reads beside data_files, which may have checksums too
    verbatim_columns: Sequence[str] = ()  # those of the inputs that are neither trimmed nor normalised

    def __init__(
        self,
        data_files: JsonObject | None = None,
        data_dir: str | None = None,
        sha256: dict[str, str] | None = None,
        skip_empty: bool = False,
        format: Format | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        quoting: Literal["auto", "csv", "none"] = "auto",
        skip_rows: NonNegativeInt | None = 0,
        sheet: str | None = None,
        pad_multiple: PositiveInt = 1,
        training: bool = True,
        group_column: str | None = None,
        columns: list[str] | None = None,
        quote: str | None = None,
        split_column: str | None = None,
        split_values: dict[str, list[str | int]] | None = None,
        keeps_columns: bool = False,
        model_config: Callable[[], PretrainedConfig | None] = lambda: None,
        **options: Json,
    ) -> None:
        self.files = self.files_class(
            data_files,
            data_dir,
            sha256,
            skip_empty,
            format=format,
            encoding=encoding,
            delimiter=delimiter,
            quoting=quoting,
            skip_rows=skip_rows or 0,
            sheet=sheet,
            header=columns,
            quote=quote,
            split_column=split_column,
            split_values=split_values,
        )
        self.run_history = options.get("run_history")
        self.split_seed = options.get("split_seed", SPLIT_SEED)
        self.score_trained_rows = options.get("score_trained_rows", False)
        self.model_config = model_config
        self.files.has_old_rules = self.history.has_old_rules
        self.files.known_files = self.history.known_files
        self.files.keeps_columns = keeps_columns
        if keeps_columns:
            self.files.follow(self.history.checkpoint)

        patterns = self.files.patterns
        if training or ("train" in patterns and "test" not in patterns):
            self.files.add_inner_splits()
        if training and not self.history.checkpoint and has_option("statistics"):
            load_option("statistics").check_checksum_names(self.files, self.other_files)
        elif data_files and not training:
            self.files.paths("test")  # raises if there is none

        # A fold is held out in the same way as a validation_split, and in place of a validation file.
        self.fold = fold_of(options.get("folds"), options.get("fold"))
        if training and self.fold:
            options["validation_split"] = 1 / options["folds"]
            if patterns.pop("valid", None):
                log.info("The folds are of the training data, so data_loader.data_files.valid is not used.")
        wanted = ["train", "valid"] if training else ["test"]
        self.splits = [split for split in wanted if split in patterns]

        # Rows are held out only from training data that comes with no validation file.
        if not training or "valid" in patterns:
            options["validation_split"] = 0.0
        self.options = options  # for BaseDataLoader, in `start`
        self.pad_multiple = pad_multiple
        self.valid_dataset: Dataset | None = None

        if group_column and not self.takes_group_column:
            raise self._no_groups()
        self.group_column = None  # unless rows are held out, no file needs that column
        if options.get("validation_split"):
            self.group_column = group_column

    # Holding out rows

    def _no_groups(self) -> ConfigError:
        return ConfigError(
            f"data_loader.args.group_column: {type(self).__name__} cannot keep groups together. "
            "Split the data yourself, and name the parts in data_loader.data_files."
        )

    def group_columns(self, split: str) -> list[str]:
        """The group column, if the files of `split` must have it."""
        if self.group_column and split == "train":
            return [self.group_column]
        return []

    def group_keys(self, records: Sequence[Record]) -> np.ndarray | None:
        """For the training set, from records that were read with `group_columns`."""
        if not self.group_column:
            return None
        if any(self.group_column not in record for record in records):  # a subclass reads them in its own way
            raise self._no_groups()
        return text_keys(group_of(record, self.group_column) for record in records)

    def take_validation_split(self) -> float:
        """For a subclass that holds out rows before `start`, which then holds out no more."""
        amount = self.options.get("validation_split")
        self.options |= dict.fromkeys(["validation_split", "folds", "fold"])
        return validate(amount, NonNegativeFloat | None, "data_loader.args.validation_split") or 0

    def split_training_rows(self, rows: Rows, amount: float) -> Split:
        if self.group_column and rows.groups is None:
            raise self._no_groups()
        rows.columns = [fold(name) for name in self.key_columns]
        return super().split_training_rows(rows, amount)

    # Reading and batching

    def read_splits(self, read: Callable[[str], list[_Item]]) -> dict[str, list[_Item]]:
        """Return what `read` gives for each split in use. One that is built to predict gets no test rows."""
        return {split: read(split) for split in self.splits} or {"test": []}

    def model_limit(self) -> int:
        """Return the most tokens that the model was made to read, for a length that the config does not set."""
        config = self.model_config()
        positions = getattr(config.get_text_config(), "max_position_embeddings", 0) if config else 0
        if config and positions and re.search(_LIKE_ROBERTA, config.model_type):
            positions -= max(self.tokenizer.pad_token_id or 0, 1) + 1
        limits = [limit for limit in (positions, self.tokenizer.model_max_length) if 0 < (limit or 0) < _NO_LIMIT]
        return min(limits, default=512)

    def check_tokens(self, split: str, texts: Iterable[str], token_ids: Iterable[Sequence[int] | np.ndarray]) -> None:
        """Refuse to begin training on texts that a pretrained tokenizer cannot read. A sample of them will do."""
        if split != "train" or self.history.checkpoint or not getattr(self.model_config(), "name_or_path", ""):
            return
        if has_option("statistics"):
            load_option("statistics").check_readable(self.tokenizer, texts, token_ids)

    def start(self, datasets: Mapping[str, Dataset], collate_fn: Callable[..., object] | None) -> None:
        """Finish construction, given a data set for each of `self.splits`."""
        dataset = datasets[self.splits[0]] if self.splits else EmptyDataset()
        self.valid_dataset = datasets.get("valid")
        super().__init__(dataset, collate_fn=collate_fn, **self.options)

    def row_keys(self) -> np.ndarray | None:
        """A plain list with no keys is known by its examples."""
        keys = super().row_keys()
        if keys is None and type(self.dataset) is list:
            return text_keys(map(to_json, self.dataset))[:, None]
        return keys

    def split_validation(self) -> Self | None:
        if self.valid_dataset is None:
            return super().split_validation()
        return self.for_evaluation(self.valid_dataset)

    def fingerprints(self) -> dict[str, dict[str, str]]:
        return {split: self.files.digests(split) for split in self.splits if split in self.files.patterns}

    def for_unlabelled(self) -> Self:
        """For a teacher: a loader over data_files.unlabelled, which is read as predict.py reads its --data."""
        inputs = [item for path in self.files.paths("unlabelled") for item in self.read_inputs(str(path))]
        if not inputs:
            raise DataError("data_loader.data_files.unlabelled has no rows.")
        self.splits.append("unlabelled")
        return self.for_inputs(inputs)

    def pad(self, rows: Sequence[_Numbers], value: float, limit: int, left: bool = False) -> Tensor:
        """To a multiple of `pad_multiple`, but never past `limit`, which may be all that the model has room for."""
        longest = max(map(len, rows))
        rounded_up = math.ceil(longest / self.pad_multiple) * self.pad_multiple
        return pad(rows, value, left, width=min(rounded_up, limit))

    # Predicting

    def as_input(self, record: Record) -> Input | str:
        """What `for_inputs` takes, from a record of the `input_columns`."""
        return cast(Input, record)

    def read_inputs(self, path: str) -> Sequence[Input | str]:
        if not self.input_columns():
            return super().read_inputs(path)
        return list(map(self.as_input, self.input_records(path, self.input_columns(), (), self.verbatim_columns)))

    def stream_inputs(self, path: str) -> Iterator[tuple[Input | str, JsonObject]]:
        if self.input_columns() and type(self).read_inputs is TextLoader.read_inputs:
            for record in self.input_records(path, self.input_columns(), (), self.verbatim_columns):
                yield self.as_input(record), self.other_columns_of(record)
        else:
            for item in self.read_inputs(path):
                yield item, self.other_columns_of(item) if isinstance(item, Record) else {}

    def input_records(
        self, path: str, columns: Sequence[Column], unchecked: Sequence[str] = (), verbatim: Sequence[str] = ()
    ) -> Iterator[Record]:
        """Yield a file's rows to predict on. No row is left out, so that predictions line up with the file.

        An empty value in `columns` is counted. `unchecked` names further columns, which the caller checks.
        """
        options = {"split": "test", "split_column": None, "keep_blank": True, "keep_raw": True, "verbatim": verbatim}
        empty = []
        for file in find_files(None, path, class_folders=self.files.options["format"] == "folders"):
            for record in self.files.records(file, [*columns, *unchecked], **options):
                if empty_columns(record, columns):
                    empty.append(record.place)
                yield record
        if empty:
            log.info("%d inputs are empty, the first at %s. They get predictions too.", len(empty), empty[0])

    def other_columns(self, index: int) -> JsonObject:
        """From the data set's `records`, if it keeps one for each example."""
        records = getattr(self.dataset, "records", None)
        if not records or not isinstance(records[index], Record):
            return {}
        return self.other_columns_of(records[index])

    def other_columns_of(self, record: Record) -> JsonObject:
        """As the file has them, but for those that `readable` shows in its own way."""
        shown = {fold(name) for name in self.shown_columns if isinstance(name, str) and name in record}
        return {name: value for name, value in (record.raw or {}).items() if fold(name) not in shown}


class EmptyDataset(list[object]):
    """What a loader holds when it is built only to predict."""

    lengths = np.zeros(0, dtype=np.int32)


def text_of(record: Record, column: Column) -> str:
    """A column's value as text, with LF line ends. A missing one is "". Several columns give a line each."""
    if not isinstance(column, str):
        return "\n".join(texts_of(record, column))
    value = record[column]
    if value is None:
        return ""
    if isinstance(value, list | dict | bytes):
        raise DataError(f"{record.place}: {column!r} should be text, but is {shorten(repr(value))}.")
    return re.sub("\r\n?", "\n", str(value))  # as a line break inside a field may have been saved on Windows


def texts_of(record: Record, columns: Sequence[str]) -> list[str]:
    """Those that are not empty. A column that holds a list gives each of its texts."""
    texts = []
    for name in columns:
        values = record[name]
        if not isinstance(values, list):
            values = [values]
        texts += [text_of(record.with_values({name: value}), name) for value in values if not is_empty(value)]
    return texts


def group_of(record: Record, column: str) -> str:
    """Return a group's name. 7 and 7.0 are one group, as pandas writes either."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", text_of(record, column))


def text_keys(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(text_key, texts), np.int64)


def pad(rows: Sequence[_Numbers], value: float, left: bool = False, width: int = 0) -> Tensor:
    """Return rows as one tensor [rows, the longest or `width`]. It is int64, or float32 if they hold floats."""
    has_floats = any(np.asarray(row).dtype.kind == "f" for row in rows if len(row))  # as NumPy takes [] for floats
    width = max(width, *map(len, rows))
    padded = np.full((len(rows), width), value, dtype=np.float32 if has_floats else np.int64)
    for target, row in zip(padded, rows, strict=True):
        start = width - len(row) if left else 0
        target[start : start + len(row)] = row
    return torch.from_numpy(padded)


def note_truncated(source: str, count: int, total: int, setting: str, limit: int) -> None:
    """Say that `count` of `total` texts are longer than a limit, which is the config's or else the model's."""
    if count:
        log.info(f"{source}: {count} of {total} texts are truncated to {limit} tokens (data_loader.args.{setting}).")
