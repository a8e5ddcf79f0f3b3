"""A batch or an output is a tensor, or a dict or list of them. These helpers take any of those."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

IGNORE = -100  # the target of a position that has none, as in torch's cross_entropy


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def to_device(value: Any, device: torch.device) -> Any:
    def move(tensor: Tensor) -> Tensor:
        moved = tensor.to(device, non_blocking=device.type == "cuda")
        if moved is not tensor:
            moved.original = tensor  # type: ignore[attr-defined]
        return moved

    return map_tensors(move, value)


def on_host(tensor: Tensor) -> Tensor:
    """A batch's tensor as it was before `to_device`, where that is known. Reading it does not wait for the GPU."""
    return getattr(tensor, "original", tensor)


def for_scoring(value: Any) -> Any:
    """On the CPU and out of half precision, which NumPy and scikit-learn cannot take."""
    value = map_tensors(torch.atleast_1d, value)  # .squeeze() leaves a batch of one with no dimension
    return map_tensors(lambda t: t.float().cpu() if t.dtype in (torch.float16, torch.bfloat16) else t.cpu(), value)


def call(model: Callable[..., Any], data: Any) -> Any:
    return model(**data) if isinstance(data, Mapping) else model(data)


def _columns(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def count_rows(value: Any) -> int:
    if isinstance(value, Mapping):
        return count_rows(next(iter(value.values())))
    return len(value[0] if _columns(value) else value)


def concatenate(batches: Sequence[Any], fill: float = 0) -> Any:
    """Join batches by rows, padding tensors of unequal width with `fill`."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: concatenate([batch[key] for batch in batches], fill) for key in first}
    if _columns(first):
        return tuple(concatenate(column, fill) for column in zip(*batches, strict=True))
    if not isinstance(first, Tensor):
        return [row for batch in batches for row in batch]
    tensors = [torch.atleast_1d(batch) for batch in batches]
    width = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    signed = first.dtype.is_signed
    joined = tensors[0].new_full((sum(map(len, tensors)), *width), fill if signed else 0)
    for rows, tensor in zip(joined.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        rows[tuple(slice(size) for size in tensor.shape)] = tensor
    return joined


def take_rows(value: Any, rows: list[int]) -> Any:
    if isinstance(value, Mapping):
        return {key: take_rows(item, rows) for key, item in value.items()}
    if _columns(value):
        return tuple(take_rows(column, rows) for column in value)
    return value[rows] if isinstance(value, Tensor) else [value[row] for row in rows]


def has_rows(value: Any, count: int) -> bool:
    """Whether every part of `value` has exactly `count` rows."""
    if isinstance(value, Mapping) or _columns(value):
        return all(has_rows(part, count) for part in (value.values() if isinstance(value, Mapping) else value))
    return value.shape[:1] == (count,) if isinstance(value, Tensor) else len(value) == count
