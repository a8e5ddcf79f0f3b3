"""Sharded weights that any process can use alone, as if they were whole.

Gathering a tensor takes every process, and they may want different ones: they have unequal numbers of batches, and
generate texts of unequal length. So before each gather they agree on one. A process that has nothing to ask for takes
part in the others' gathers, until all have come to the same point.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from options.lazy_weights.tensor import LazyTensor, Source, read, replace_values
from utils.hardware import processes
from utils.tensors import take_from_file

_NONE = 2**62  # which is after every number
_numbers = itertools.count()  # every process makes the same tensors in the same order
_by_number: weakref.WeakValueDictionary[int, "_Shards"] = weakref.WeakValueDictionary()


def _exchange(parts: Sequence[Tensor], own: Tensor) -> None:
    """Fill each part from its process. gloo's own all-gather takes a second buffer as large as them all."""
    for rank, part in enumerate(parts):
        if rank == dist.get_rank():
            part.copy_(own)
        dist.broadcast(part, rank)


class _GatherInPlace:
    """That exchange, in the form that FSDP takes."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool) -> None:
        _exchange(output_tensor.chunk(group.size()), input_tensor)


def gather_leanly(layer: FSDPModule) -> None:
    """On a CPU, where gathers do not overlap with the arithmetic, keep two copies of a layer and not three."""
    assert isinstance(layer, nn.Module)
    layer.set_custom_all_gather(_GatherInPlace())  # type: ignore[arg-type]
    # Left to itself, FSDP keeps each layer's buffer until it has gathered the next.
    layer.register_forward_pre_hook(lambda module, _: module.unshard(), prepend=True)


class _Shards:
    def __init__(self, tensor: DTensor) -> None:
        self.tensor = tensor
        self.number = next(_numbers)
        _by_number[self.number] = self

    def gather(self) -> Tensor:
        if self.tensor.device_mesh.device_type == "cpu":
            whole = torch.empty(self.tensor.shape, dtype=self.tensor.dtype)
            _exchange(whole.chunk(dist.get_world_size()), self.tensor.to_local().detach())
            return whole
        on_device = self.tensor.detach().to(self.tensor.device_mesh.device_type)  # from the host, if it is offloaded
        whole = on_device.full_tensor()  # type: ignore[attr-defined]
        return whole if whole.untyped_storage().nbytes() == whole.nbytes else whole.clone()  # uneven ones are padded


def _wait_for_turn(wanted: int) -> None:
    """The lowest number goes first, so processes that are in different layers fall into step."""
    while True:
        number = torch.tensor(wanted)
        dist.all_reduce(number, dist.ReduceOp.MIN)
        if number == wanted:
            return
        _by_number[int(number)].gather()


@functools.lru_cache(1)  # as a layer may use its weight several times
def _gathered(shards: _Shards) -> Tensor:
    _gathered.cache_clear()
    _wait_for_turn(shards.number)
    return shards.gather()


def serve_others() -> None:
    """Return when no process needs a tensor any more. It must come before any other communication."""
    _gathered.cache_clear()
    _wait_for_turn(_NONE)


def as_whole(tensor: DTensor, device: torch.device) -> LazyTensor:
    """Return a tensor that is gathered whenever it is used. Every process must call this, and keep the result."""
    processes.before_communication = serve_others
    shards = _Shards(tensor)
    return LazyTensor(Source(lambda: _gathered(shards).to(device)), tensor.shape, tensor.dtype, device)


def shard_of(whole: Tensor, mesh: DeviceMesh, device: torch.device) -> DTensor:
    """Return this process's rows of a tensor that all have, divided as FSDP does. No others are read."""
    size = -(-len(whole) // mesh.size())
    start = size * mesh.get_local_rank()
    rows = take_from_file(read(whole).detach()[start : start + size]).to(device)
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=stride)


def shard_frozen(model: nn.Module, mesh: DeviceMesh, device: torch.device) -> None:
    """Divide the lazy weights of a model that is only called, such as a teacher, and move the rest to `device`."""
    for parameter in model.parameters():
        if isinstance(parameter, LazyTensor):
            replace_values(parameter, as_whole(shard_of(parameter, mesh, device), device))
    model.to(device)
