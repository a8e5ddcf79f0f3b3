"""Checks that a checkpoint from anyone must pass: that it is plain data, of the size that it seems, in our layout."""

import pickletools
import re
import zipfile
from typing import Annotated

import torch
from annotated_types import Predicate
from pydantic import NonNegativeFloat, NonNegativeInt, ValidationError
from torch import Tensor
from typing_extensions import TypedDict

from utils.errors import ConfigError, format_names, shorten
from utils.run.migrations import migrate
from utils.run.state import RunState
from utils.types import Checkpoint, Json, JsonObject
from utils.validation import adapter_for, validate

_SLACK = 2**20  # bytes or items, so that the limits never bind a small file
_MAX_DEPTH = 120

# What the pickle may call. torch allows a few more, such as bytearray, which can claim memory by a mere number.
_ALLOWED_CALLS = re.compile(
    r"collections (OrderedDict|Counter)|(__builtin__|builtins) set|_codecs encode"
    r"|torch (Size|Tensor|\w+Storage)|torch\.storage UntypedStorage|torch\.serialization _get_layout"
    r"|torch\._utils _rebuild_(tensor_v[23]|parameter|sparse_tensor)|torch\._tensor _rebuild_from_type_v2"
)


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


_Numbers = Annotated[Tensor, Predicate(lambda tensor: tensor.dtype == torch.int64 and tensor.ndim == 1)]


class _FirstFormatSplit(TypedDict):
    seed: int
    amount: NonNegativeFloat | None


class _HeldOut(TypedDict, total=False):
    format_1: _FirstFormatSplit
    digest: str
    columns: list[str]
    keys: _Numbers
    groups: _Numbers
    indices: _Numbers
    # A loader that streams its rows knows them by their hashes.
    threshold: int
    spacing: float
    split_seed: NonNegativeInt


class _Loss(TypedDict):
    whole_batch: bool | None
    state: JsonObject | None


class _Parameters(TypedDict):
    requires_grad: dict[str, bool]
    added_groups: list[list[str]]


class _Group(TypedDict):
    params: list[int]


class _Optimizer(TypedDict):
    state: dict[int, JsonObject]
    param_groups: list[_Group]


class _Scheduler(TypedDict):
    base_rates: list[float]
    state: JsonObject


class _States(TypedDict, total=False):
    """What is inside those parts of a checkpoint that are read before their owners get them."""

    held_out: _HeldOut | None
    seen: _Numbers
    loss: _Loss
    parameters: _Parameters
    optimizer: _Optimizer
    lr_scheduler: _Scheduler


def _check_layout(contents: Json, layout: type) -> None:
    try:
        adapter_for(layout | None).validate_python(contents, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise OddContents(f"{shorten('.'.join(map(str, first['loc'])))}: {first['msg']}") from None


def vetted(contents: Json, file_size: int) -> Checkpoint:
    """Return what a file held as a checkpoint of today's format, or raise OddContents."""
    check_size(contents, file_size)
    _check_layout(contents, Checkpoint)
    if missing := {"format_version", "step", "epoch", "config", "state_dict"} - set(contents or ()):
        raise OddContents(f"it has no {format_names(sorted(missing))}")
    _check_layout(migrate(contents), _States)
    try:
        validate(contents["config"].get("trainer", {}), JsonObject, "config.trainer")
        if "progress" in contents:
            _check_progress(contents["progress"])
    except ConfigError as error:
        raise OddContents(str(error).removesuffix(".")) from None
    return contents


def _check_progress(progress: JsonObject) -> None:
    hints = RunState.__annotations__
    if misplaced := progress.keys() - hints.keys() or {"step", "best_step"} - progress.keys():
        raise OddContents(f"progress: {format_names(misplaced)} is missing or out of place")
    for name, value in progress.items():
        progress[name] = validate(value, hints[name], f"progress.{name}")
