"""Keeping a checkpoint's settings, such as a vocabulary size, from claiming more memory than its weights bear out."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from utils.errors import CheckpointError
from utils.tensors import map_tensors, tensors_in
from utils.types import Checkpoint, Json

# A constructor makes more than it keeps: heads that it then ties, random numbers, masks and position tables.
_FACTOR = 6
_SLACK = 2**28
_LEAST = 2**12  # bytes charged for an operation, which bounds their number too


class AllocationLimit(TorchDispatchMode):
    """While it is entered, the size of each new tensor is worked out, and charged, before the tensor is made."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        storages = [tensor.untyped_storage() for tensor in tensors_in(checkpoint["state_dict"]) if not tensor.is_sparse]
        self.stored = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        self.left = _FACTOR * self.stored + _SLACK

    def __torch_dispatch__(
        self,
        operator: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[Json, ...] = (),
        kwargs: Mapping[str, Json] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not operator.is_view and not operator._schema.is_mutable:
            self.left -= max(_LEAST, _size_of_result(operator, args, kwargs))
        if self.left < 0:
            raise CheckpointError(
                f"The checkpoint's settings describe a model far larger than its {self.stored:,} bytes of weights."
            )
        return operator(*args, **kwargs)


def _size_of_result(operator: Callable[..., object], args: tuple[Json, ...], kwargs: Mapping[str, Json]) -> int:
    """By running it on the meta device, where tensors have shapes and no data."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    if str(kwargs.get("device")) == "meta" or any(tensor.is_meta for tensor in tensors_in(args)):
        return 0
    meta_args, meta_kwargs = map_tensors(on_meta, (args, dict(kwargs)))
    if not tensors_in(args) or "device" in kwargs:
        meta_kwargs["device"] = torch.device("meta")
    try:
        return sum(tensor.nbytes for tensor in tensors_in(operator(*meta_args, **meta_kwargs)))
    except Exception:  # its result depends on the data, and so is no larger than that
        return 0
