"""Which of the layouts of tagged text a table or a JSON file has, going by the names of its columns."""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from data_loader.readers import Record, read_records
from recipes.tagging.cells import parsed_cell
from recipes.tagging.conll import Column
from utils.errors import ConfigError, DataError, format_names, require
from utils.text.compression import extension
from utils.text.records import choose_split, fold, look_up
from utils.types import JsonObject

# The names that are tried, in order, where the config gives none.
USUAL_NAMES = {
    "token_column": ("tokens", "words", "token", "word"),
    "tag_column": ("tags", "ner_tags", "labels", "tag", "ner_tag", "label"),
    "sentence_column": ("sentence_id", "sent_id", "sentence #", "sentence_idx", "sentence"),
    "text_column": ("text", "data", "content"),
    "span_column": ("spans", "entities", "label", "labels", "annotations", "annotation", "ents"),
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


def find_layout(path: Path, named: dict[str, Column], labelled: bool, options: JsonObject, is_strict: bool) -> Layout:
    """`named` has the config's value for each key of USUAL_NAMES. `options` are for `read_records`.

    If several columns could be the labels, it raises if it `is_strict`, and otherwise takes the first.
    """
    candidates: dict[str, Sequence[str]] = {}
    for setting, usual in USUAL_NAMES.items():
        name = named[setting]
        candidates[setting] = [name] if isinstance(name, str) else usual  # a number is meant for CoNLL files

    rows = _first_rows(
        path, [*candidates["token_column"], *candidates["text_column"]], options | {"may_mix_splits": True}
    )
    found = {setting: _present(names, rows) for setting, names in candidates.items()}
    tokens, sentence, text = (next(iter(found[f"{kind}_column"]), None) for kind in ("token", "sentence", "text"))

    def labels(setting: str, are_lists: bool = True) -> str | None:
        if not labelled:
            return None
        names = found[setting]
        if are_lists and is_strict and len(names) > 1:  # one with a single value is about the whole text
            names = [name for name in names if any(_holds_a_list(row, name) for row in rows)] or names[:1]
        if is_strict and len(names) > 1:
            choices = " or ".join(f'to "{name}"' for name in names)
            raise DataError(
                f"{rows[0].place}: several columns could be learnt. Set data_loader.args.{setting} {choices}."
            )
        return names[0]

    # A file may have both tokens and text. Prodigy's tokens are objects, which leave its text to be read.
    first_tokens = parsed_cell(next(row for row in rows if _has(row, tokens)), tokens) if tokens else None
    is_list = isinstance(first_tokens, list)
    has_words = not (isinstance(first_tokens, list) and first_tokens and isinstance(first_tokens[0], dict))
    prefers_text = text and (named["text_column"] or named["span_column"]) and not named["token_column"]
    if tokens and has_words and (found["tag_column"] or not labelled) and not prefers_text:
        if sentence and not is_list:
            return Layout("token_rows", tokens, labels("tag_column", are_lists=False), sentence)
        return Layout("lists", tokens, labels("tag_column"))
    if text and (found["span_column"] or not labelled):
        return Layout("text", text, labels("span_column"))
    raise _no_layout(rows, candidates, labelled)


def _has(row: Record, column: str) -> bool:
    return look_up(row, column, missing=...) is not ...


def _holds_a_list(row: Record, column: str) -> bool:
    value = parsed_cell(row, column)
    return isinstance(value, list | dict) and bool(value)


def _present(names: Sequence[str], rows: Sequence[Record]) -> list[str]:
    """Return those that the rows have, as the file spells them: "Sentence ID" for sentence_id. Paths count too."""
    keys = dict.fromkeys(key for row in rows for key in row)
    by_plain_name = {plain_name(key): key for key in keys}
    present = []
    for name in names:
        if name not in keys and plain_name(name) in by_plain_name:
            present.append(by_plain_name[plain_name(name)])
        elif name in keys or ("." in name and any(_has(row, name) for row in rows)):
            present.append(name)
    return present


def plain_name(name: str) -> str:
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
        if _present(wanted, rows):
            return rows
    return [next(read_records(path, **options))]


def _no_layout(rows: list[Record], candidates: dict[str, Sequence[str]], labelled: bool) -> DataError:
    first = rows[0]
    present = dict.fromkeys(key for row in rows for key in row)
    as_conll = ' For a token and a tag on each line with no header, set data_loader.args.format to "conll".'
    example = {setting: repr(names[0]) for setting, names in candidates.items()}
    needed = f"{example['token_column']} or {example['text_column']}"
    if labelled:
        needed = f"{example['token_column']} and {example['tag_column']}, "
        needed += f"or {example['text_column']} and {example['span_column']}"
    return DataError(
        f"{first.place}: expected the columns {needed}. The columns found are: {format_names(map(repr, present), 20)}. "
        "Name yours in data_loader.args (token_column and tag_column, or text_column and span_column)."
        + (as_conll if extension(Path(first.path)) in (".tsv", ".tab") else "")
    )


def check_column_settings(named: dict[str, Column]) -> None:
    for setting, column in named.items():
        if column in (0, ""):
            raise ConfigError(f"data_loader.args.{setting}: {column!r} is no column. Columns are counted from 1.")
    for source, labels in [("token_column", "tag_column"), ("text_column", "span_column")]:
        if named[source] is not None and fold(str(named[source])) == fold(str(named[labels])):
            raise ConfigError(f"data_loader.args: {labels} must differ from {source}.")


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
