"""The processes that torchrun starts. Without torchrun, every function here is the one-process case."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from utils.errors import RunError

T = TypeVar("T")


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    return dist.get_world_size() if _joined() else 1


def is_main() -> bool:
    return rank() == 0


def join_processes() -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or _joined():
        return
    timeout = timedelta(hours=2)  # the others wait while one process saves or evaluates its last batch
    store, me, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, and still holds the addresses of the dead processes.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    # Counts and flags travel over gloo even on GPUs, so that they never wait for the device.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=me, world_size=size, timeout=timeout)
    atexit.register(lambda: _joined() and dist.destroy_process_group())


def add_up(values: dict[str, float]) -> dict[str, float]:
    """Sum each value over the processes, which must all pass the same names."""
    if world_size() == 1:
        return values
    totals = torch.tensor([values[name] for name in sorted(values)], dtype=torch.float64)
    dist.all_reduce(totals)
    by_name = dict(zip(sorted(values), totals.tolist(), strict=True))
    return {name: by_name[name] for name in values}


def largest(*values: int) -> list[int]:
    """The maximum of each value over the processes: how they come to one decision."""
    if world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def gather(value: T) -> list[T]:
    """Every process's value, in every process."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_main(action: Callable[[], T]) -> T:
    """Run `action` in the main process alone. All wait for it, and get its result or its error."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None]
    if is_main():
        try:
            outcome[0] = action()
        except RunError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], RunError):
        raise outcome[0]
    return outcome[0]
