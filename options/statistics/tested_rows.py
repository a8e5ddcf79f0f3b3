"""The rows that test.py scores: which they are, and what each has in a column."""

import contextlib
import hashlib
from collections.abc import Sequence

import numpy as np

from base import BaseDataLoader
from base.evaluation import Evaluation
from data_loader.readers import holds_splits
from data_loader.text_loader import TextLoader
from utils.errors import UserError, suggest
from utils.files import to_json
from utils.types import Config, Json, JsonObject
from utils.validation import Signature

_MISSING = object()


def digests_of(loader: BaseDataLoader) -> list[str]:
    return [digest for files in loader.fingerprints().values() for digest in files.values()]


def rows_digest(loader: BaseDataLoader, config: Config, is_validation: bool) -> str:
    """Return a digest that two runs share if they score the same examples of the same files, in the same order."""
    files = loader.fingerprints()
    scored = files.get("valid") if is_validation else None
    source: Json = list(scored.values()) if scored else digests_of(loader)
    args = config["data_loader"].get("args") or {}
    if not source:  # with no files, its own arguments decide what a loader holds
        common = Signature(BaseDataLoader).hints
        source = [config["data_loader"]["type"], sorted(item for item in args.items() if item[0] not in common)]
    if not scored and _holds_other_splits(loader):
        source = [source, is_validation, args.get("split_column"), args.get("split_values")]
    # Other rows of the same file may happen to be as many.
    source = [source, *(args.get(key) or None for key in ("sheet", "skip_rows", "ignore_labels"))]
    if is_validation and (record := loader.held_out_record):  # as they may have become a data set of their own
        source = [source, record.get("indices", record)]
    indices = np.sort(loader.sampler).astype("<i8")
    return hashlib.sha256(to_json(source).encode(errors="replace") + indices.tobytes()).hexdigest()


def check_columns(columns: Sequence[str], loader: BaseDataLoader, sample: Evaluation, config: Config) -> None:
    """Refuse an unknown column before all the rows are scored. `sample` has the predictions of a few."""
    rows = _rows(loader, sample, config)
    for column in columns:
        if all(_value_in(row, column) is _MISSING for row in rows):
            names = {name for row in rows for name in row}
            raise UserError(f"--by {column}: the examples have no such column. {suggest(column, names)}")


def column_values(column: str, loader: BaseDataLoader, result: Evaluation, config: Config) -> list[Json]:
    """Return each example's value, in order. It is None where its row has no such field."""
    values = (_value_in(row, column) for row in _rows(loader, result, config))
    return [None if value is _MISSING else value for value in values]


def _rows(loader: BaseDataLoader, result: Evaluation, config: Config) -> list[JsonObject]:
    """The file's columns, and the fields of the prediction."""
    # A prediction's "label" is the column that label_column names, and so on.
    args = config["data_loader"].get("args") or {}
    fields = {name: key.removesuffix("_column") for key, name in args.items() if _names_column(key, name)}
    predictions = dict(zip(result.examples, result.predictions, strict=False))
    rows = []
    for index in np.sort(loader.sampler).tolist():
        prediction = predictions.get(index, {})
        renamed = {name: prediction[field] for name, field in fields.items() if field in prediction}
        rows.append(prediction | renamed | loader.other_columns(index))
    return rows


def _names_column(key: str, value: Json) -> bool:
    return key.endswith("_column") and isinstance(value, str)


def _value_in(row: Json, path: str) -> Json:
    """Look a value up by its name in any case, or by a dotted path."""
    if not isinstance(row, dict):
        return _MISSING
    if path in row:
        return row[path]
    by_folded_name = {name.casefold(): value for name, value in row.items()}
    if path.casefold() in by_folded_name:
        return by_folded_name[path.casefold()]
    outer, _, inner = path.partition(".")
    if not inner:
        return _MISSING
    return _value_in(by_folded_name.get(outer.casefold()), inner)


def _holds_other_splits(loader: BaseDataLoader) -> bool:
    """Return whether its test rows are a part of their file, which has training rows too."""
    with contextlib.suppress(UserError):
        if isinstance(loader, TextLoader):
            return "train" in holds_splits(loader.files.paths("test")[0], **loader.files.options)
    return False
