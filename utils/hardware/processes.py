"""The processes that torchrun or srun starts. Without them, every function here is the one-process case."""

import atexit
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from utils.errors import RunError
from utils.hardware.launchers import open_store, own_place

T = TypeVar("T")


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    if not _joined():
        return 0
    return dist.get_rank()


def world_size() -> int:
    if not _joined():
        return 1
    return dist.get_world_size()


def is_main() -> bool:
    return rank() == 0


def join_processes() -> None:
    place = own_place()
    if place.size == 1 or _joined():
        return
    timeout = timedelta(hours=2)  # the others wait while one process saves or evaluates its last batch
    store = open_store(place, timeout)
    # Counts and flags travel over gloo even on GPUs, so that they never wait for the device.
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():  # which Windows lacks
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout)
    atexit.register(_leave)


def _leave() -> None:
    if _joined():
        dist.destroy_process_group()


def all_reduce_sum(values: dict[str, float]) -> dict[str, float]:
    """Sum each value over the processes that have one of that name."""
    if world_size() == 1:
        return values
    totals: dict[str, float] = {}
    for own in all_gather({name: float(value) for name, value in values.items()}):
        for name, value in own.items():
            totals[name] = totals.get(name, 0.0) + value
    return totals


def all_reduce_max(*values: int) -> list[int]:
    """The maximum of each value over the processes: how they come to one decision."""
    if world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def all_gather(value: T) -> list[T]:
    """Every process's value, in every process."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def run_on_rank_zero(action: Callable[[], T]) -> T:
    """Run `action` in the main process alone. All wait for it, and get its result or its error."""
    if world_size() == 1:
        return action()
    outcome: list[T | RunError | None] = [None]
    if is_main():
        try:
            outcome[0] = action()
        except RunError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], RunError):
        raise outcome[0]
    return cast(T, outcome[0])
