"""What the loaders of text share: the settings for finding and reading files, and padding."""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from base.base_data_loader import BaseDataLoader, Input, Output
from data_loader.readers import Format, Record, holds_splits, is_empty, read_records
from data_loader.sources import find_files
from utils.config.arguments import Count, Positive
from utils.errors import DataError, MissingSplit, UserError, shorten
from utils.files import sha256_of
from utils.log import log
from utils.pretrained import Tokenizer

_TOTALS = ("total", "total:", "totals", "grand total")


class DataFiles:
    """The files of each split, found and read on demand."""

    def __init__(
        self,
        files: dict[str, Any] | None,
        data_dir: str | None,
        sha256: dict[str, str] | None,
        skip_empty: bool,
        **options: Any,
    ) -> None:
        self.patterns = {split: patterns for split, patterns in (files or {}).items() if patterns}
        self.data_dir, self.sha256, self.skip_empty, self.options = data_dir, sha256, skip_empty, options
        self._found: dict[str, list[Path]] = {}
        self._digests: dict[str, dict[str, str]] = {}

    def paths(self, split: str) -> list[Path]:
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
        for split in holds_splits(self.paths("train")[0], **self.options):
            self.patterns.setdefault(split, self.patterns["train"])

    def read(self, split: str, columns: Sequence[str], may_be_empty: Sequence[str] = ()) -> Iterator[Record]:
        for path in self.paths(split):
            records = read_records(path, columns=columns, split=split, **self.options)
            yield from self.filled(records, [name for name in columns if name not in may_be_empty])

    def filled(self, records: Iterable[Record], columns: Sequence[str]) -> Iterator[Record]:
        """The rows that have a value in each of `columns`. Any other is an error, or with `skip_empty` is counted."""
        last, skipped, first = None, 0, ""
        for record in records:
            if not (empty := [name for name in columns if is_empty(record[name])]):
                yield (last := record)
            elif self.skip_empty:
                skipped, first = skipped + 1, first or record.place
            else:
                raise DataError(
                    f"{record.place}: {empty[0]!r} is empty. "
                    "Fill it in, or set data_loader.args.skip_empty to true to leave such rows out."
                )
        if last is None:
            raise DataError(f"{first}: every row of this file has an empty value.")
        if skipped:
            log.warning("skipped %d rows with an empty value, the first at %s.", skipped, first)
        if len(last) > 1 and any(str(value).lower() in _TOTALS for value in last.values()):
            log.warning("%s looks like a spreadsheet's row of totals. If it is, delete it.", last.place)


class TextLoader(BaseDataLoader[Input, Output]):
    """A subclass calls this constructor, builds its data sets from `self.files`, and then calls `start`."""

    tokenizer: Tokenizer

    def __init__(
        self,
        data_files: dict[str, Any] | None = None,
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
        **options: Any,
    ) -> None:
        reading = {"format": format, "encoding": encoding, "delimiter": delimiter, "quoting": quoting}
        self.files = DataFiles(
            data_files, data_dir, sha256, skip_empty, **reading, skip_rows=skip_rows or 0, sheet=sheet
        )
        if training or ("train" in self.files.patterns and "test" not in self.files.patterns):
            self.files.add_inner_splits()
        names = [
            name for given in self.files.patterns.values() for name in ([given] if isinstance(given, str) else given)
        ]
        for key in sha256 or {} if training else ():
            if not any(key == name or "*" in name or name.endswith(f"/{key}") for name in names):
                log.warning("data_loader.args.sha256: %s is not a name in data_files, so it may check nothing.", key)
        if data_files and not training:
            self.files.paths("test")
        if not training or "valid" in self.files.patterns:
            options["validation_split"] = 0.0
        self.splits = ["train", "valid"] if training else ["test"]
        self.splits = [split for split in self.splits if split in self.files.patterns]
        self.options, self.pad_multiple = options, pad_multiple
        self.valid_dataset: Any = None

    def read_splits(self, read: Callable[[str], list[Any]]) -> dict[str, list[Any]]:
        """Those in use, and for `warn_about_overlap` also the one that is not, unless it is absent or faulty."""
        found = {split: read(split) for split in self.splits}
        other = "train" if "test" in found else "test"
        with contextlib.suppress(UserError):
            found[other] = read(other) if found else []
        return found

    def start(self, datasets: dict[str, Any], collate_fn: Any) -> None:
        """Finish construction, given a data set for each of `self.splits`."""
        main = datasets[self.splits[0]] if self.splits else EmptyDataset()
        self.valid_dataset = datasets.get("valid")
        super().__init__(main, collate_fn=collate_fn, **self.options)

    def split_validation(self) -> Any:
        return super().split_validation() if self.valid_dataset is None else self.for_evaluation(self.valid_dataset)

    def fingerprints(self) -> dict[str, dict[str, str]]:
        return {split: self.files.digests(split) for split in self.splits if split in self.files.patterns}

    def pad(self, rows: Sequence[Any], value: int, limit: int, left: bool = False) -> Tensor:
        """To a multiple of `pad_multiple`, but never past `limit`, which may be all that the model has room for."""
        return pad(rows, value, left, min(limit, -(-max(map(len, rows)) // self.pad_multiple) * self.pad_multiple))

    def input_records(self, path: str, columns: Sequence[str]) -> list[Record]:
        """For `read_inputs`. No row is left out, so that predictions line up with the file."""
        records: list[Record] = []
        for file in find_files(None, path):
            records += read_records(file, columns=columns, split="test", keep_blank=True, **self.files.options)
        empty = [record for record in records if any(is_empty(record[c]) for c in columns)]
        if empty:
            log.warning("%d inputs are empty, the first at %s. They get predictions too.", len(empty), empty[0].place)
        return records


class EmptyDataset:
    lengths = np.zeros(0, dtype=np.int32)

    def __len__(self) -> int:
        return 0


def text_of(record: Record, column: str) -> str:
    value = record[column]
    if isinstance(value, list | dict | bytes):
        raise DataError(f"{record.place}: {column!r} should be text, but is {shorten(repr(value))}.")
    text = "" if value is None else str(value)
    return re.sub(r"\r\n?", "\n", text) if "\r" in text else text  # a line break inside a field, saved on Windows


def pad(rows: Sequence[Any], value: int, left: bool = False, width: int = 0) -> Tensor:
    """Rows of token ids as one tensor [rows, the longest or `width`]."""
    padded = np.full((len(rows), max(width, *map(len, rows))), value, dtype=np.int64)
    for line, row in zip(padded, rows, strict=True):
        line[slice(len(line) - len(row), None) if left else slice(len(row))] = row
    return torch.from_numpy(padded)


def warn_about_tokens(source: str, rows: int, cut: int, tokens: int, unknown: int, limit: str) -> None:
    if cut:
        log.warning("%s: %d of %d texts are cut by data_loader.args.%s.", source, cut, rows, limit)
    if unknown > 0.1 * tokens:
        log.warning(
            f"{source}: {unknown:,} of {tokens:,} tokens ({unknown / tokens:.0%}) are unknown to the tokenizer. "
            "Is it one for this language?"
        )


def warn_about_overlap(splits: Mapping[str, Sequence[tuple[Hashable, str]]]) -> None:
    """Each split is a list of (text, its place)."""
    seen = {text for text, _ in splits.get("train", [])}
    for split in ("valid", "test"):
        if shared := [place for text, place in splits.get(split, []) if text in seen]:
            log.warning(
                f"{len(shared)} of {len(splits[split])} {split} texts also occur in train, which flatters the "
                f"scores. The first is at {shared[0]}."
            )
