"""A batch or an output is a tensor, or a dict or list of them. These helpers take any of those."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import TypeGuard, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from utils.errors import ConfigError, format_names
from utils.options import has_option, load_option
from utils.types import Json, Nested

IGNORE = -100  # the target of a position that has none, as in torch's cross_entropy

T = TypeVar("T")
Summand = TypeVar("Summand", float, Tensor, np.ndarray)


def map_tensors(function: Callable[[Tensor], object], value: T) -> T:
    """The same structure, with `function` applied to each tensor in it."""
    mapped: object = value
    if isinstance(value, Tensor):
        mapped = function(value)
    elif isinstance(value, Mapping):
        mapped = {key: map_tensors(function, item) for key, item in value.items()}
    elif isinstance(value, list) and type(value) is list:
        mapped = [map_tensors(function, item) for item in value]
    elif isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        mapped = value._make(map_tensors(function, item) for item in value)
    elif isinstance(value, tuple) and type(value) is tuple:
        mapped = tuple(map_tensors(function, item) for item in value)
    return cast(T, mapped)


def tensors_in(value: object) -> list[Tensor]:
    """Every tensor in a structure, in the order in which `map_tensors` meets them."""
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def to_device(value: T, device: torch.device) -> T:
    def move(tensor: Tensor) -> Tensor:
        moved = tensor.to(device, non_blocking=device.type == "cuda")
        if moved is not tensor and not moved.is_inference():
            vars(moved).update(original=tensor, version_when_moved=moved._version)
        return moved

    return map_tensors(move, value)


def on_host(tensor: Tensor) -> Tensor:
    """A batch's tensor as it was before `to_device`, where that is known. Reading it does not wait for the GPU."""
    if hasattr(tensor, "original") and vars(tensor)["version_when_moved"] == tensor._version:  # not changed in place
        return tensor.original
    return tensor


def host_copy(tensor: Tensor) -> Tensor:
    """Like `on_host`, but where the original is not known, as under DataParallel, it waits for a copy."""
    return on_host(tensor).cpu()


def take(values: Tensor, positions: Tensor) -> Tensor:
    """`values[positions]`, with the indices found on the host: on a GPU, their number would have to be waited for."""
    indices = on_host(positions).flatten().nonzero().squeeze(1)
    indices = to_device(indices, values.device)
    return values.flatten(0, 1).index_select(0, indices)


def full_precision(tensor: Tensor) -> Tensor:
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor


def for_scoring(value: T) -> T:
    """On the CPU and out of half precision, which NumPy and scikit-learn cannot take."""

    def convert(tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor)  # .squeeze() leaves a batch of one with no dimension
        return full_precision(tensor).cpu()

    return map_tensors(convert, value)


def call(model: Callable[..., T], data: object) -> T:
    """The forward pass: `model(**data)` for a dict, and `model(data)` for anything else."""
    if isinstance(data, Mapping):
        return model(**data)
    return model(data)


def logits_of(output: Nested) -> Tensor:
    """A model returns its logits, or a dict that has them under "logits"."""
    return _entry(output, "logits", "The model's output")


def labels_of(target: Nested) -> Tensor:
    """A target is the labels, or a dict that has them under "labels"."""
    return _entry(target, "labels", "The loader's target")


def _entry(value: Nested, key: str, subject: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, Mapping):
        found = f"is a {type(value).__name__}"
    elif isinstance(entry := value.get(key), Tensor):
        return entry
    else:
        found = f"has {format_names(value)}"
    raise ConfigError(
        f'{subject} must be a tensor, or a dict with one under "{key}", but it {found}. '
        "Use a model, loader, loss and metrics that go together."
    )


def is_columns(value: object) -> TypeGuard[Sequence[Tensor]]:
    """A list of tensors holds columns. Any other list holds rows."""
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def columns_like(columns: object, new_columns: list[Tensor]) -> tuple[Tensor, ...]:
    """A named tuple keeps its names."""
    return getattr(columns, "_make", tuple)(new_columns)


def _map_columns(function: Callable[..., object], *values: Json) -> Json:
    """Apply `function` to each tensor or list of rows, taken together from values that have one structure."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _map_columns(function, *(value[key] for value in values)) for key in first}
    if is_columns(first):
        return columns_like(first, [_map_columns(function, *parts) for parts in zip(*values, strict=True)])
    return function(*values)


def _row_counts(value: object) -> list[int]:
    """Return the number of rows in each column. A single number has -1."""
    columns: list[Json] = []
    _map_columns(columns.append, value)
    return [len(column) if isinstance(column, Sized) and getattr(column, "ndim", 1) != 0 else -1 for column in columns]


def count_rows(value: Nested) -> int:
    return _row_counts(value)[0]


def has_rows(value: object, count: int) -> bool:
    """Return whether every part of `value` has exactly `count` rows."""
    return set(_row_counts(value)) <= {count}


def take_rows(value: T, rows: list[int]) -> T:
    return _map_columns(
        lambda column: column[rows] if torch.is_tensor(column) else [column[row] for row in rows], value
    )


def concatenate(batches: Sequence[T], fill: float = 0) -> T:
    """Join batches by rows, padding tensors of unequal width with `fill`."""

    def join(*parts: Json) -> object:
        if isinstance(parts[0], Tensor):
            return _concatenate_padded(list(map(torch.atleast_1d, parts)), fill)
        # What has no rows is one value for a whole batch, such as a number or None.
        return list(itertools.chain(*parts) if isinstance(parts[0], Sized) else parts)

    return _map_columns(join, *batches)


def _concatenate_padded(tensors: list[Tensor], fill: float) -> Tensor:
    widest = np.max([tensor.shape[1:] for tensor in tensors], axis=0)
    padded = []
    for tensor in tensors:
        # F.pad takes (before, after) for each dimension, from the last.
        margins = [int(size) for missing in (widest - tensor.shape[1:])[::-1] for size in (0, missing)]
        padded.append(F.pad(tensor, margins, value=fill if tensor.dtype.is_signed else 0))
    return torch.cat(padded)


def add_by_name(parts: Iterable[Mapping[str, Summand]]) -> dict[str, Summand]:
    total: dict[str, Summand] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total.get(name, 0) + value
    return total


def checksum(tensor: Tensor) -> int:
    as_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    value = zlib.crc32(as_bytes.numpy().data)
    release(as_bytes)
    return value


def take_from_file(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor that may map a file, and so would change if that were written over."""
    copy = tensor.clone()
    release(tensor)
    return copy


def release(tensor: Tensor) -> None:
    """If it maps a file, let go of the pages that have been read."""
    if has_option("fast_paths"):
        load_option("fast_paths").release_pages(tensor)
