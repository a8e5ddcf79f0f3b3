"""The processes that torchrun or srun starts. Without them, every function here is the one-process case."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from utils.errors import RunError
from utils.options import has_option, load_option
from utils.tensors import add_by_name

T = TypeVar("T")


def before_communication() -> None:
    """FSDP puts a function here, as another process may be waiting for weights that this one holds."""


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    return dist.get_world_size() if _joined() else 1


def is_main() -> bool:
    return rank() == 0


def started_by_srun() -> bool:
    """Return whether this is one of several tasks. A batch script's shell is none, nor is an interactive one."""
    is_apart = "WORLD_SIZE" in os.environ or "SLURM_PTY_PORT" in os.environ
    return not is_apart and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"


def join_processes() -> None:
    if started_by_srun():
        os.environ.update(load_option("clusters", "srun").torchrun_variables())
    if os.environ.get("WORLD_SIZE", "1") == "1" or _joined():
        return

    timeout = timedelta(hours=2)  # the others wait while one process saves or evaluates its last batch
    store, own_rank, size = None, -1, -1  # which torch then finds by itself
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" or has_option("clusters"):
        store, own_rank, size = load_option("clusters", "torchrun --max-restarts").rendezvous(timeout)
    # Counts and flags travel over gloo even on GPUs, so that they never wait for the device.
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():  # which Windows lacks
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=size, timeout=timeout)
    atexit.register(_leave)


def _leave() -> None:
    if _joined():
        dist.destroy_process_group()


def all_reduce_sum(values: dict[str, float]) -> dict[str, float]:
    """Sum each value over the processes that have one of that name."""
    return add_by_name(all_gather({name: float(value) for name, value in values.items()}))


def all_reduce_max(*values: int) -> list[int]:
    """The maximum of each value over the processes: how they come to one decision."""
    if world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64)
    before_communication()
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def all_gather(value: T) -> list[T]:
    """Every process's value, in every process."""
    values = [value] * world_size()
    if world_size() > 1:
        before_communication()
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
    before_communication()
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], RunError):
        raise outcome[0]
    return cast(T, outcome[0])
