"""Checks that a checkpoint from anyone must pass: that it is plain data, of the size that it seems, in our layout."""

import dataclasses
import pickletools
import re
import zipfile

import torch
from torch import Tensor

from utils.config.arguments import Amount, Count, Positive, conform
from utils.errors import ConfigError, shorten
from utils.run.state import RunState
from utils.types import Json, JsonObject

_SLACK = 2**20  # bytes or items, so that the limits never bind a small file
_MAX_DEPTH = 120

# What the pickle may call. torch allows a few more, such as bytearray, which can claim memory by a mere number.
_ALLOWED_CALLS = re.compile(
    r"collections (OrderedDict|Counter)|(__builtin__|builtins) set|_codecs encode"
    r"|torch (Size|Tensor|\w+Storage)|torch\.storage UntypedStorage|torch\.serialization _get_layout"
    r"|torch\._utils _rebuild_(tensor_v[23]|parameter|sparse_tensor)|torch\._tensor _rebuild_from_type_v2"
)

_LAYOUT = {
    "format_version": Count,
    "step": Count,
    "epoch": Count,
    "config": JsonObject,
    "model": JsonObject,
    "data_loader": JsonObject,
    "tokenizer": dict[str, str] | None,
    "scores": dict[str, float],
    "scores_step": Count | None,
    "data_files": dict[str, dict[str, str]],
    "base_model": str | None,
    "run": dict[str, str | None],
    "held_out": JsonObject | None,
    "validation_size": Count | None,
    "frozen": list[str] | None,
    "logs": dict[str, Count],
    "stateful": dict[str, JsonObject],
    **dict.fromkeys(["loss", "parameters", "optimizer", "lr_scheduler", "scaler", "progress"], JsonObject),
}
# The entries that each of these must have.
_INNER_LAYOUT: dict[str, dict[str, object]] = {
    "loss": {"whole_batch": bool | None, "state": JsonObject | None},
    "parameters": {"requires_grad": dict[str, bool], "added_groups": list[list[str]]},
    "optimizer": {"state": dict[int, JsonObject], "param_groups": list[JsonObject]},
    "lr_scheduler": {"base_rates": list[float], "state": JsonObject},
}
# Under "model", for a run with lora or freeze.
_PART_LAYOUT: dict[str, dict[str, object]] = {
    "trained_part": {"tokens": list[Count]},
    "base_weights": {"name": str, "revision": str | None, "folder": str | None, "checksums": dict[str, Count]},
}


class OddContents(Exception):
    """Carries the words for what is wrong."""


def check_archive(archive: zipfile.ZipFile, file_size: int) -> None:
    """Before anything is unpacked. torch.save compresses nothing, so a checkpoint is as large as its contents."""
    if sum(member.file_size for member in archive.infolist()) > 2 * file_size + _SLACK:
        raise OddContents("it unpacks to far more than its size")
    for member in archive.infolist():
        if not member.filename.endswith("data.pkl"):
            continue
        for operation, argument, _ in pickletools.genops(archive.read(member)):
            if operation.name == "GLOBAL" and not _is_allowed_call(str(argument)):
                raise OddContents("it holds Python objects, which are unsafe to load")


def _is_allowed_call(name: str) -> bool:
    module, _, attribute = name.partition(" ")
    is_dtype = module == "torch" and isinstance(vars(torch).get(attribute), torch.dtype)
    return is_dtype or bool(_ALLOWED_CALLS.fullmatch(name))


def check_size(contents: object, file_size: int) -> None:
    """A pickle can refer to one list many times, and a tensor can repeat one number, to seem small until it is used."""
    budget = 4 * file_size + _SLACK
    pending = [(contents, 0)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, str | bytes | list | tuple | set):
            budget -= len(value)
        if budget < 0 or depth > _MAX_DEPTH or (isinstance(value, Tensor) and _is_inflated(value)):
            raise OddContents("it unpacks to far more than its size")
        if isinstance(value, list | tuple | set):
            pending += [(item, depth + 1) for item in value]


def _is_inflated(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes() + _SLACK


def check_layout(contents: JsonObject) -> None:
    try:
        for key, hint in _LAYOUT.items():
            if key in contents:
                conform(contents[key], hint, key)
        for key in ("config", "model", "data_loader"):
            _check_is_json(contents.get(key), key)
        conform(contents["config"].get("trainer", {}), JsonObject, "config.trainer")
        _check_trained_part(contents.get("model", {}))
    except ConfigError as error:
        raise OddContents(str(error).removesuffix(".")) from None
    if not all(isinstance(name, str) for name in contents["state_dict"]):
        raise OddContents("its weights have no names")


def _check_trained_part(model: JsonObject) -> None:
    for key, entries in _PART_LAYOUT.items():
        if key in model:
            record = conform(model[key], JsonObject, f"model.{key}")
            for name, hint in entries.items():
                conform(record.get(name, ...), hint, f"model.{key}.{name}")


def check_state(contents: JsonObject) -> None:
    """What lies inside the training state, once that is in today's format."""
    try:
        for key, entries in _INNER_LAYOUT.items():
            for name, hint in entries.items():
                if key in contents:
                    conform(contents[key].get(name, ...), hint, f"{key}.{name}")
        for group in contents.get("optimizer", {}).get("param_groups", []):
            conform(group.get("params"), list[int], "optimizer.param_groups.params")
        if "progress" in contents:
            _check_progress(contents["progress"])
        _check_held_out(contents.get("held_out") or {})
    except ConfigError as error:
        raise OddContents(str(error).removesuffix(".")) from None


def _check_progress(progress: JsonObject) -> None:
    hints = {field.name: field.type for field in dataclasses.fields(RunState)}
    if unknown := progress.keys() - hints.keys() or {"step", "best_step"} - progress.keys():
        raise ConfigError(f"progress: {shorten(str(unknown))} is out of place")
    for name, value in progress.items():
        conform(value, hints[name], f"progress.{name}")
    conform(progress.get("micro_limits"), tuple[Positive | None, Positive | None] | None, "progress.micro_limits")


def _check_held_out(record: JsonObject) -> None:
    """A loader knows its held-out rows by their `keys`, or by a `threshold` on their hashes."""
    if not record:
        return
    if "format_1" in record:
        drawn = conform(record["format_1"], JsonObject, "held_out.format_1")
        conform(drawn.get("seed"), int, "held_out.format_1.seed")
        conform(drawn.get("amount", ...), Amount | None, "held_out.format_1.amount")
        return
    conform(record.get("digest"), str | None, "held_out.digest")
    needed = set()
    if "threshold" in record:
        conform(record["threshold"], int, "held_out.threshold")
    else:
        needed.add("keys")
    if "spacing" in record:
        conform(record["spacing"], float, "held_out.spacing")
        conform(record.get("digest"), str, "held_out.digest")
    elif record.get("digest"):
        needed.add("indices")
    conform(record.get("split_seed", 0), Count, "held_out.split_seed")
    conform(record.get("columns", []), list[str], "held_out.columns")
    for name in needed | (record.keys() & {"keys", "groups"}):
        value = record.get(name)
        if not isinstance(value, Tensor) or value.dtype != torch.int64 or value.ndim != 1:
            raise ConfigError(f"held_out.{name}: expected a list of whole numbers")


def _check_is_json(value: Json, path: str) -> None:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_is_json(item, path)
    elif not isinstance(value, str | int | float | None):
        raise ConfigError(f"{path}: expected JSON data, got a {type(value).__name__}")
