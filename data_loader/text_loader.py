"""What the loaders of text share: the settings for finding and reading files, and padding."""

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from base.base_data_loader import BaseDataLoader, Input, Output
from base.holding_out import SPLIT_SEED, Rows, Split, split_rows, text_key
from data_loader.readers import Format, Record, holds_splits, is_empty, read_records
from data_loader.readers.records import fold
from data_loader.sources import check_local_files, find_files
from utils.config.arguments import Amount, Count, Positive, conform
from utils.errors import ConfigError, DataError, MissingSplit, UserError, shorten
from utils.files import sha256_of
from utils.log import log
from utils.pretrained import Tokenizer
from utils.types import Checkpoint, Json, JsonObject

_TOTALS = ("total", "total:", "totals", "grand total")

_Item = TypeVar("_Item")
_Numbers = Sequence[float] | np.ndarray | Tensor  # one row to pad


class _Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


class DataFiles:
    """The files of each split, found and read on demand. `options` are for `read_records`."""

    def __init__(
        self,
        files: JsonObject | None,
        data_dir: str | None,
        sha256: dict[str, str] | None,
        skip_empty: bool,
        **options: Json,
    ) -> None:
        files = files or {}
        self.patterns = {split: patterns for split, patterns in files.items() if patterns}
        self.data_dir = data_dir
        self.sha256 = sha256
        self.skip_empty = skip_empty
        self.options = options
        self._found: dict[str, list[Path]] = {}
        self._digests: dict[str, dict[str, str]] = {}

    def paths(self, split: str) -> list[Path]:
        """Its files on this machine. The first call downloads them if need be."""
        if split not in self.patterns:
            raise MissingSplit(f"data_loader.data_files.{split} is missing from the config.")
        if split not in self._found:
            self._found[split] = find_files(self.data_dir, self.patterns[split], self.sha256)
        return self._found[split]

    def digests(self, split: str) -> dict[str, str]:
        """The sha256 of each file."""
        if split not in self._digests:
            self._digests[split] = {str(path): sha256_of(path) for path in self.paths(split)}
        return self._digests[split]

    def add_inner_splits(self) -> None:
        """A training file that holds the other splits too stands for those that the config does not name."""
        training_file = self.paths("train")[0]
        for split in holds_splits(training_file, **self.options):
            self.patterns.setdefault(split, self.patterns["train"])

    def read(
        self, split: str, columns: Sequence[str], may_be_empty: Sequence[str] = (), verbatim: Sequence[str] = ()
    ) -> Iterator[Record]:
        """The rows of all its files, with just `columns`. Those in `verbatim` are neither trimmed nor normalised."""
        required = [name for name in columns if name not in may_be_empty]
        for path in self.paths(split):
            records = read_records(path, columns=columns, split=split, verbatim=verbatim, **self.options)
            yield from self.filled(records, required)

    def filled(self, records: Iterable[Record], columns: Sequence[str]) -> Iterator[Record]:
        """The rows that have a value in each of `columns`. Any other is an error, or with `skip_empty` is counted."""
        last = None
        skipped = 0
        first_skipped = ""
        for record in records:
            empty = _empty_columns(record, columns)
            if not empty:
                last = record
                yield record
            elif self.skip_empty:
                skipped += 1
                first_skipped = first_skipped or record.place
            else:
                raise DataError(
                    f"{record.place}: {empty[0]!r} is empty. "
                    "Fill it in, or set data_loader.args.skip_empty to true to leave such rows out."
                )
        if last is None:
            raise DataError(f"{first_skipped}: every row of this file has an empty value.")
        if skipped:
            log.warning("skipped %d rows with an empty value, the first at %s.", skipped, first_skipped)
        if _looks_like_totals(last):
            log.warning("%s looks like a spreadsheet's row of totals. If it is, delete it.", last.place)


def _empty_columns(record: Record, columns: Sequence[str]) -> list[str]:
    return [name for name in columns if is_empty(record[name])]


def _looks_like_totals(record: Record) -> bool:
    return len(record) > 1 and any(str(value).lower() in _TOTALS for value in record.values())


def _warn_about_unused_checksums(files: DataFiles) -> None:
    """A checksum under a misspelt name would pass in silence."""
    names = []
    for patterns in files.patterns.values():
        if isinstance(patterns, str):
            names.append(patterns)
        else:
            names.extend(patterns)
    if any("*" in name for name in names):  # a glob may match a file of any name
        return
    for key in files.sha256 or {}:
        if not any(name == key or name.endswith(f"/{key}") for name in names):
            log.warning("data_loader.args.sha256: %s is not a name in data_files, so it may check nothing.", key)


def _warn_about_missing_test_files(files: DataFiles) -> None:
    """Better to hear of it now than after training."""
    try:
        check_local_files(files.data_dir, files.patterns.get("test", []))
    except (DataError, OSError) as error:
        log.warning("data_loader.data_files.test: %s Training does not need it, but test.py will.", error)


class TextLoader(BaseDataLoader[Input, Output]):
    """A subclass calls this constructor, builds its data sets from `self.files`, and then calls `start`.

    `self.splits` names the data sets to build: train and perhaps valid for training, test for testing, and none
    for predicting.
    """

    tokenizer: Tokenizer
    takes_group_column = False  # true for a subclass that gives its training set `group_keys`
    key_columns: Sequence[str] = ()  # those that a training set's `text_keys` are made from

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
        skip_rows: Count | None = 0,
        sheet: str | None = None,
        pad_multiple: Positive = 1,
        training: bool = True,
        group_column: str | None = None,
        **options: Json,
    ) -> None:
        self.files = DataFiles(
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
        )
        patterns = self.files.patterns
        if training:
            self.files.add_inner_splits()
            _warn_about_unused_checksums(self.files)
            _warn_about_missing_test_files(self.files)
            wanted = ["train", "valid"]
        else:
            if "train" in patterns and "test" not in patterns:
                self.files.add_inner_splits()
            if data_files:
                self.files.paths("test")  # raises if there is none
            wanted = ["test"]
        self.splits = [split for split in wanted if split in patterns]

        # Rows are held out only from training data that comes with no validation file.
        if not training or "valid" in patterns:
            options["validation_split"] = 0.0
        self.options = options  # for BaseDataLoader, in `start`
        self.pad_multiple = pad_multiple
        self.valid_dataset: _Dataset | None = None

        if group_column and not self.takes_group_column:
            raise self._no_groups()
        self.group_column = None  # unless rows are held out, no file needs that column
        if options.get("validation_split"):
            self.group_column = group_column
        elif group_column and training:
            log.warning(
                "data_loader.args.group_column has no effect, as no rows are held out. "
                "That takes validation_split, and no valid file."
            )

    # Holding out rows

    @classmethod
    def row_settings(cls, args: JsonObject) -> list[str]:
        """The arguments that decide which rows a file gives, beside those that end in _column."""
        return ["format", "delimiter", "quoting", "skip_rows", "sheet", "skip_empty"]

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

    def hold_out_rows(self, checkpoint: Checkpoint | None) -> None:
        rows = Rows(len(self.dataset), self._array("strata"), self._array("text_keys"), self._array("group_keys"))
        split = self.split_training_rows(rows, self._validation_split, checkpoint)
        self.sampler = split.kept
        self.held_out = split.held_out

    def take_validation_split(self) -> float:
        """For a subclass that holds out rows before `start`, which then holds out no more."""
        amount = self.options.pop("validation_split", None)
        return conform(amount, Amount | None, "data_loader.args.validation_split") or 0

    @property
    def split_seed(self) -> int:
        return self.options.get("split_seed", SPLIT_SEED)

    def split_training_rows(self, rows: Rows, amount: float, checkpoint: Checkpoint | None) -> Split:
        """`split_rows`, for rows from the training files. It sets `held_out_record`."""
        if self.group_column and rows.groups is None:
            raise self._no_groups()
        if "train" in self.files.patterns:
            rows.file_digests = list(self.files.digests("train").values())
        rows.columns = [fold(name) for name in self.key_columns]
        split = split_rows(rows, amount, self.split_seed, checkpoint)
        self.held_out_record = split.record
        return split

    # Reading and batching

    def read_splits(self, read: Callable[[str], list[_Item]]) -> dict[str, list[_Item]]:
        """Those in use, and for `warn_about_overlap` also the one that is not, unless it is absent or faulty."""
        found = {split: read(split) for split in self.splits}
        if not found:
            return {"test": []}
        unused = "train" if "test" in found else "test"
        with contextlib.suppress(UserError):
            found[unused] = read(unused)
        return found

    def start(self, datasets: Mapping[str, _Dataset], collate_fn: Callable[..., object] | None) -> None:
        """Finish construction, given a data set for each of `self.splits`."""
        dataset: _Dataset = EmptyDataset()
        if self.splits:
            dataset = datasets[self.splits[0]]
        self.valid_dataset = datasets.get("valid")
        super().__init__(dataset, collate_fn=collate_fn, **self.options)

    def split_validation(self) -> Self | None:
        if self.valid_dataset is None:
            return super().split_validation()
        return self.for_evaluation(self.valid_dataset)

    def fingerprints(self) -> dict[str, dict[str, str]]:
        return {split: self.files.digests(split) for split in self.splits if split in self.files.patterns}

    def pad(self, rows: Sequence[_Numbers], value: float, limit: int, left: bool = False) -> Tensor:
        """To a multiple of `pad_multiple`, but never past `limit`, which may be all that the model has room for."""
        longest = max(map(len, rows))
        rounded_up = math.ceil(longest / self.pad_multiple) * self.pad_multiple
        return pad(rows, value, left, width=min(rounded_up, limit))

    def input_records(
        self, path: str, columns: Sequence[str], unchecked: Sequence[str] = (), verbatim: Sequence[str] = ()
    ) -> list[Record]:
        """For `read_inputs`. No row is left out, so that predictions line up with the file.

        An empty value in `columns` gets a warning. `unchecked` names further columns, which the caller checks.
        """
        wanted = [*columns, *unchecked]
        options = self.files.options | {"split": "test", "keep_blank": True, "verbatim": verbatim}
        records: list[Record] = []
        for file in find_files(None, path):
            records += read_records(file, columns=wanted, **options)
        empty = [record for record in records if _empty_columns(record, columns)]
        if empty:
            log.warning("%d inputs are empty, the first at %s. They get predictions too.", len(empty), empty[0].place)
        return records


class EmptyDataset:
    """What a loader holds when it is built only to predict."""

    lengths = np.zeros(0, dtype=np.int32)

    def __len__(self) -> int:
        return 0

    def __getitem__(self, index: int) -> object:
        raise IndexError(index)


def text_of(record: Record, column: str) -> str:
    """A column's value as text, with LF line ends. A missing one is ""."""
    value = record[column]
    if value is None:
        return ""
    if isinstance(value, list | dict | bytes):
        raise DataError(f"{record.place}: {column!r} should be text, but is {shorten(repr(value))}.")
    text = str(value)
    if "\r" in text:  # a line break inside a field, saved on Windows
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text


def group_of(record: Record, column: str) -> str:
    """A group's name. 7 and 7.0 are one group, as pandas writes either."""
    name = text_of(record, column)
    if re.fullmatch(r"-?\d+\.0", name):
        return name.removesuffix(".0")
    return name


def text_keys(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(text_key, texts), np.int64)


def pad(rows: Sequence[_Numbers], value: float, left: bool = False, width: int = 0) -> Tensor:
    """Rows as one tensor [rows, the longest or `width`]. It is float32 if they hold floats, and otherwise int64."""
    arrays = [np.asarray(row) for row in rows]
    kinds = {array.dtype.kind for array in arrays if array.size}  # NumPy takes an empty list for floats
    dtype = np.float32 if "f" in kinds else np.int64
    width = max(width, *map(len, arrays))
    padded = np.full((len(arrays), width), value, dtype=dtype)
    for index, array in enumerate(arrays):
        if left:
            padded[index, width - len(array) :] = array
        else:
            padded[index, : len(array)] = array
    return torch.from_numpy(padded)


def warn_about_tokens(source: str, rows: int, cut: int, tokens: int, unknown: int, limit: str) -> None:
    """Of `rows` texts, `cut` are too long for the setting `limit`. Of `tokens`, the tokenizer lacks `unknown`."""
    if cut:
        log.warning("%s: %d of %d texts are cut by data_loader.args.%s.", source, cut, rows, limit)
    if unknown > 0.1 * tokens:
        log.warning(
            f"{source}: {unknown:,} of {tokens:,} tokens ({unknown / tokens:.0%}) are unknown to the tokenizer. "
            "Is it one for this language?"
        )


def warn_about_overlap(splits: Mapping[str, Sequence[tuple[Hashable, str]]]) -> None:
    """Warn of held-out texts that also occur in train. Each split is a list of (text, its place)."""
    training_texts = {text for text, _ in splits.get("train", [])}
    for split in ("valid", "test"):
        rows = splits.get(split, [])
        shared = [place for text, place in rows if text in training_texts]
        if shared:
            log.warning(
                f"{len(shared)} of {len(rows)} {split} texts also occur in train, which flatters the "
                f"scores. The first is at {shared[0]}."
            )
