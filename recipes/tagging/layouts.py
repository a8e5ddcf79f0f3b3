"""Which of the layouts of tagged text a table or a JSON file has, going by the names of its columns."""

import ast
import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from data_loader.readers import Record, read_records
from recipes.tagging.conll import Column
from utils.errors import ConfigError, DataError, format_names, require
from utils.text.compression import extension
from utils.text.records import choose_split, fold
from utils.types import Json, JsonObject

# The names that are tried, in order, where the config gives none.
USUAL_NAMES = {
    "token_column": ("tokens", "words", "token", "word"),
    "tag_column": ("tags", "ner_tags", "labels", "tag", "ner_tag", "label"),
    "sentence_column": ("sentence_id", "sent_id", "sentence #", "sentence_idx", "sentence"),
    "text_column": ("text", "data"),
    "span_column": ("spans", "entities", "label", "labels", "annotations"),
}
_ROWS_TO_SURVEY = 200  # some tools leave out the spans of a text that has none
_MOST_TITLE_ROWS = 10


@dataclass
class Layout:
    kind: Literal["lists", "token_rows", "text"]
    source: str  # the column of tokens or of text
    labels: str | None  # the column of tags or of spans. None for inputs to predict on.
    sentence: str | None = None  # for token_rows

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.source, self.labels, self.sentence) if name]


def find_layout(path: Path, named: dict[str, Column], labelled: bool, options: JsonObject) -> Layout:
    """`named` has the config's value for each key of USUAL_NAMES. `options` are for `read_records`."""
    candidates: dict[str, Sequence[str]] = {}
    for setting, usual in USUAL_NAMES.items():
        name = named[setting]
        candidates[setting] = [name] if isinstance(name, str) else usual  # a number is meant for CoNLL files

    rows = _first_rows(path, [*candidates["token_column"], *candidates["text_column"]], options)
    present = list(dict.fromkeys(key for row in rows for key in row))
    found = {setting: _first_present(names, present) for setting, names in candidates.items()}
    tokens, tags = found["token_column"], found["tag_column"]
    text, spans = found["text_column"], found["span_column"]

    # A file may have both tokens and text. Prodigy's tokens are objects, which leave its text to be read.
    first_tokens = None
    if tokens:
        first_tokens = as_list(next(row[tokens] for row in rows if tokens in row))
    has_words = not first_tokens or not isinstance(first_tokens[0], dict)
    prefers_text = text and (named["text_column"] or named["span_column"]) and not named["token_column"]
    if tokens and has_words and (tags or not labelled) and not prefers_text:
        tags = tags if labelled else None
        if first_tokens is None and found["sentence_column"]:
            return Layout("token_rows", tokens, tags, found["sentence_column"])
        return Layout("lists", tokens, tags)
    if text and (spans or not labelled):
        return Layout("text", text, spans if labelled else None)
    raise _no_layout(rows[0], present, candidates, labelled)


def _first_present(names: Sequence[str], present: Sequence[str]) -> str | None:
    """As the file spells it, so "Sentence ID" for sentence_id."""
    by_plain_name = {_plain(name): name for name in present}
    for name in names:
        if name in present:
            return name
        if _plain(name) in by_plain_name:
            return by_plain_name[_plain(name)]
    return None


def _plain(name: str) -> str:
    return re.sub(r"[ _-]", "", fold(name))


def _first_rows(path: Path, wanted: Sequence[str], options: JsonObject) -> list[Record]:
    """With all their columns. A title is passed over if a row below it names one of `wanted`."""
    for title_rows in range(_MOST_TITLE_ROWS + 1):
        records = read_records(path, **options | {"skip_rows": options["skip_rows"] + title_rows})
        rows: list[Record] = []
        # A fault below a good header is reported when the file is read, and any other by the last line here.
        with contextlib.suppress(DataError):
            for row in itertools.islice(records, _ROWS_TO_SURVEY):
                rows.append(row)
                if row.delimiter:  # every row of a table has the same columns
                    break
        if any(_first_present(wanted, list(row)) for row in rows):
            return rows
    return [next(read_records(path, **options))]


def _no_layout(first: Record, present: list[str], candidates: dict[str, Sequence[str]], labelled: bool) -> DataError:
    example = {setting: repr(names[0]) for setting, names in candidates.items()}
    needed = f"{example['token_column']} or {example['text_column']}"
    if labelled:
        needed = f"{example['token_column']} and {example['tag_column']}, "
        needed += f"or {example['text_column']} and {example['span_column']}"
    return DataError(
        f"{first.place}: expected the columns {needed}. The columns found are: {format_names(map(repr, present), 20)}. "
        "Name yours in data_loader.args (token_column and tag_column, or text_column and span_column). "
        'For a token and a tag on each line with no header, set data_loader.args.format to "conll".'
    )


def check_column_settings(named: dict[str, Column]) -> None:
    for setting, column in named.items():
        if column in (0, ""):
            raise ConfigError(f"data_loader.args.{setting}: {column!r} is no column. Columns are counted from 1.")
    for source, labels in [("token_column", "tag_column"), ("text_column", "span_column")]:
        if named[source] is not None and fold(str(named[source])) == fold(str(named[labels])):
            raise ConfigError(f"data_loader.args: {labels} must differ from {source}.")


def as_list(value: Json) -> list[Json] | None:
    """A list, or one written in a table's cell as JSON or as pandas writes it. None for anything else."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # about Python's escapes
                parsed = parse(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list):
            return parsed
    return None


def stored_tag_names(path: Path, column: str, split: str, format: str | None) -> list[str] | None:
    """The names that `datasets` keeps for a column of numbers, in its folders and its Parquet files."""
    try:
        if path.is_dir():
            features = _features_of_folder(path, split)
        elif format == "parquet" or extension(path) in (".parquet", ".pq"):
            parquet = require("pyarrow.parquet", "data", f"Reading {path.name}")
            metadata = parquet.read_schema(path).metadata or {}
            features = json.loads(metadata[b"huggingface"])["info"]["features"]
        else:
            return None
        feature = features[column]
        if isinstance(feature, list):  # as older versions write it
            feature = feature[0]
        return [str(name) for name in feature.get("feature", feature)["names"]]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # it keeps none


def _features_of_folder(path: Path, split: str) -> JsonObject:
    """A DatasetDict has a folder for each split."""
    if not (path / "dataset_info.json").is_file():
        folders = [folder.name for folder in path.iterdir() if folder.is_dir()]
        path = path / choose_split(path, folders, split)
    return json.loads((path / "dataset_info.json").read_bytes())["features"]
