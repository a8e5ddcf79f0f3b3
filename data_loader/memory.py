"""Tables in memory: a DataFrame, a datasets.Dataset, a dict of columns or a list of dicts. Each is read as a file."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from utils.errors import DataError
from utils.files import build_once, cache_folder, to_json
from utils.text.files import locate
from utils.text.records import split_called
from utils.types import Json, JsonObject


def is_table(value: Json) -> bool:
    is_rows = isinstance(value, list) and value and isinstance(value[0], Mapping)
    return bool(is_rows) or isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "column_names")


def json_lines(table: Json) -> bytes:
    if hasattr(table, "iloc"):  # pandas has missing values and dates of its own
        table = json.loads(table.to_json(orient="records", date_format="iso", double_precision=15))
    elif hasattr(table, "column_names"):
        table = [{name: _named(row[name], table.features[name]) for name in row} for row in table.to_list()]
    elif isinstance(table, Mapping) and any(isinstance(value, str) for value in table.values()):
        table = [table]  # one row
    elif isinstance(table, Mapping) and len(set(map(len, table.values()))) == 1:
        table = [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]
    if not isinstance(table, list) or not is_table(table):
        raise DataError("Give a DataFrame, a datasets.Dataset or a list of dicts, with at least one row.")
    return "\n".join(map(to_json, table)).encode(errors="replace")


def _named(value: Json, feature: Json) -> Json:
    """A Dataset keeps a class by its number, with -1 for none."""
    if isinstance(value, list):
        return [_named(item, getattr(feature, "feature", None)) for item in value]
    names = getattr(feature, "names", None)
    return dict(enumerate(names)).get(value) if names else value


def data_files(data: Json) -> JsonObject:
    """Return data_loader.data_files for a path or a table, or for a dict of those by split."""
    if not isinstance(data, Mapping) or not any(map(split_called, data)):
        data = {"train": data}
    return {split_called(split) or split: _as_file(each) for split, each in data.items()}


def _as_file(data: Json) -> str:
    """A table is named by its content, so that a run which is given it again finds the same file."""
    if isinstance(data, str | os.PathLike):
        return locate(os.fspath(data))
    lines = json_lines(data)

    def write(folder: Path) -> None:
        (folder / "table.jsonl").write_bytes(lines)

    return str(build_once(cache_folder("tables") / hashlib.sha256(lines).hexdigest()[:16], write) / "table.jsonl")
