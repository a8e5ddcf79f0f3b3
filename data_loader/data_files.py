"""The files of each split: finding them, and reading the columns that a loader asks for."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from pydantic import NonNegativeInt

from data_loader.readers import Record, holds_splits, is_empty, read_records
from data_loader.sources import by_split, find_files
from utils.config.paths import args_of
from utils.errors import DataError, MissingSplit, format_names
from utils.files import sha256_of
from utils.log import log
from utils.options import has_option, load_option
from utils.text.missing_column import MissingColumn
from utils.text.records import NoSuchRows
from utils.types import Checkpoint, Json, JsonObject
from utils.validation import validate

Column: TypeAlias = str | list[str]  # one, or several that are read as one

_TOTALS = ("total", "total:", "totals", "grand total")


def names_of(columns: Iterable[Column]) -> list[str]:
    names: list[str] = []
    for column in columns:
        names += [column] if isinstance(column, str) else column
    return list(dict.fromkeys(names))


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
        self.column_settings: dict[str, str] = {}  # such as {"text_column": "text"}, for advice if one is missing
        self.keeps_columns = False  # whether rows keep all their columns, for predictions
        self.skip_rows_by_digest: dict[str, int] = {}  # for single files, where `options` has none
        self.known_files: Collection[str] = ()  # the sha256 of those that an untrusted checkpoint may name
        self.has_old_rules = False  # under which files and columns that are named after splits were not noticed
        self._found: dict[str, list[Path]] = {}
        self._digests: dict[str, dict[str, str]] = {}

    def paths(self, split: str) -> list[Path]:
        """Its files on this machine. The first call downloads them if need be."""
        if split not in self.patterns:
            raise MissingSplit(f"data_loader.data_files.{split} is missing from the config.")
        if split not in self._found:
            class_folders = self.options.get("format") == "folders"
            self._found[split] = find_files(
                self.data_dir, self.patterns[split], self.sha256, class_folders, self.known_files
            )
        return self._by_split(split).get(split, self._found[split])

    def _by_split(self, split: str) -> dict[str, list[Path]]:
        """A list of files is taken as it is, as the user has named each."""
        is_named = self.has_old_rules or not isinstance(self.patterns[split], str)
        return {} if is_named else by_split(self._found[split])

    def digests(self, split: str) -> dict[str, str]:
        """The sha256 of each file."""
        if split not in self._digests:
            self._digests[split] = {str(path): sha256_of(path) for path in self.paths(split)}
        return self._digests[split]

    def add_inner_splits(self) -> None:
        """A training file or folder that holds the other splits too stands for those that the config does not name."""
        files = self.paths("train")
        named = self._by_split("train")
        if named and "train" not in named:
            raise DataError(f"{self.patterns['train']} has validation and test files, and none for training.")
        for split in named:
            self.patterns.setdefault(split, self.patterns["train"])
        if not self.options.get("split_column"):  # whose shards may each hold only some of the splits
            files = files[:1]
        for file in files:
            for split in holds_splits(file, **self.options):
                self.patterns.setdefault(split, self.patterns["train"])

    def follow(self, checkpoint: Checkpoint) -> None:
        """--data drops skip_rows, which was about other files. For the run's own it still holds."""
        if skip_rows := args_of(checkpoint.get("config", {}), "data_loader").get("skip_rows"):
            digests = [digest for files in checkpoint.get("data_files", {}).values() for digest in files.values()]
            self.skip_rows_by_digest = dict.fromkeys(digests, int(validate(skip_rows, NonNegativeInt, "skip_rows")))

    def name_columns(self, **settings: Column | None) -> None:
        self.column_settings = {key: name for key, name in settings.items() if isinstance(name, str)}

    def read(
        self, split: str, columns: Sequence[Column], may_be_empty: Sequence[Column] = (), verbatim: Sequence[str] = ()
    ) -> Iterator[Record]:
        """The rows of all its files, with just `columns`. Those in `verbatim` are neither trimmed nor normalised."""
        required = [column for column in columns if column not in may_be_empty]
        found = False
        for path in self.paths(split):
            records = self.records(path, columns, split=split, verbatim=verbatim, keep_raw=self.keeps_columns)
            with contextlib.suppress(NoSuchRows):  # in one shard of several
                yield from self.filled(records, required)
                found = True
        if not found:
            raise NoSuchRows(format_names(self.paths(split)), split, self.options["split_column"])

    def records(self, path: Path, columns: Sequence[Column], **options: Json) -> Iterator[Record]:
        """`read_records`, with the config's settings."""
        options = self.options | options
        if self.skip_rows_by_digest and not options["skip_rows"]:
            options["skip_rows"] = self.skip_rows_by_digest.get(sha256_of(path), 0)
        try:
            yield from read_records(path, columns=names_of(columns), may_mix_splits=self.has_old_rules, **options)
        except MissingColumn as error:
            if has_option("layouts"):
                raise load_option("layouts").with_advice(error, self.column_settings) from None
            raise

    def is_line_aligned(self, split: str, columns: Sequence[Column]) -> bool:
        """Return whether the split is a list of plain text files, one for each of `columns`."""
        return has_option("layouts") and load_option("layouts").is_line_aligned(self, split, columns)

    def read_aligned(self, split: str, *columns: Sequence[str], **options: Sequence[str]) -> Iterator[Record]:
        """Yield line n of each file, as one record."""
        return load_option("layouts", "A file for each column").read_aligned(self, split, *columns, **options)

    def filled(self, records: Iterable[Record], columns: Sequence[Column]) -> Iterator[Record]:
        """The rows that have a value in each of `columns`. Any other is an error, or with `skip_empty` is counted."""
        last = None
        skipped = 0
        first_skipped = ""
        for record in records:
            empty = empty_columns(record, columns)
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
            log.info("Skipped %d rows with an empty value, the first at %s.", skipped, first_skipped)
        if _looks_like_totals(last):
            raise DataError(f"{last.place} looks like a spreadsheet's row of totals. Delete it, or else move it up.")


def empty_columns(record: Record, columns: Sequence[Column]) -> list[Column]:
    """Several that are read as one are empty only if each is."""
    return [column for column in columns if all(is_empty(record[name]) for name in names_of([column]))]


def _looks_like_totals(record: Record) -> bool:
    return len(record) > 1 and any(str(value).lower() in _TOTALS for value in record.values())
