"""The processes that load batches. Where they must be spawned, which takes seconds, a training keeps them."""

import atexit
import contextlib
import contextvars
import hashlib
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from base import BaseDataLoader
from base.batching import MicroBatch
from options.fast_paths.shielding import exit_with_parent, iterate_shielded
from utils.tensors import map_tensors

Task = TypeVar("Task")
Result = TypeVar("Result")


class _Work(Dataset[Result]):
    """A data set whose index is a whole task, so that a worker prepares a step in a single call."""

    def __init__(self, work: Callable[[Task], Result]) -> None:
        self.work = work

    def __getitem__(self, task: Task) -> Result:
        return self.work(task)  # type: ignore[arg-type]


class _Tasks:
    """A sampler that can be given the tasks of another pass."""

    current: Iterator[object] = iter(())

    def __iter__(self) -> Iterator[object]:
        yield from self.current


@dataclass
class _Pool:
    digest: bytes  # of what its workers were sent
    tasks: _Tasks
    loader: DataLoader


_pools = contextvars.ContextVar[dict[int, _Pool] | None]("pools", default=None)


@contextlib.contextmanager
def keeping_workers() -> Iterator[None]:
    pools: dict[int, _Pool] = {}
    token = _pools.set(pools)
    try:
        yield
    finally:
        _pools.reset(token)
        for pool in pools.values():
            dismiss_workers(pool.loader)


def load_steps(
    loader: BaseDataLoader, load: Callable[[Task], list[MicroBatch]], tasks: Iterator[Task], workers: int
) -> Iterator[list[MicroBatch]]:
    """Return what `load` gives for each task, from workers if there are any, and for a GPU in pinned memory."""
    steps = in_workers(loader, load, tasks, workers) if workers else map(load, tasks)
    return (list(map(_pinned, step)) for step in steps) if loader.pin_memory else steps


def _pinned(batch: MicroBatch) -> MicroBatch:
    """From pinned memory, the copy to a GPU does not hold the host up."""
    batch.data, batch.target = map_tensors(torch.Tensor.pin_memory, (batch.data, batch.target))
    return batch


def in_workers(owner: object, work: Callable[[Task], Result], tasks: Iterator[Task], workers: int) -> Iterator[Result]:
    """`work` on each task, in order. The workers that `owner` had before serve again, unless `work` has changed."""
    pools = _pools.get()
    is_kept = workers > 0 and pools is not None and multiprocessing.get_start_method() != "fork"
    digest = hashlib.sha256(pickle.dumps((work, workers))).digest() if is_kept else b""
    pool = (pools or {}).get(id(owner))
    if pool is None or pool.digest != digest:
        if pool:
            dismiss_workers(pool.loader)
        sampler = _Tasks()
        loader = DataLoader(
            _Work(work),
            batch_size=None,
            sampler=sampler,
            collate_fn=list,
            num_workers=workers,
            worker_init_fn=exit_with_parent,
            persistent_workers=is_kept,
            generator=torch.Generator(),  # or starting it would draw from the global one
        )
        pool = _Pool(digest, sampler, loader)
        if pools is not None and is_kept:
            pools[id(owner)] = pool
    pool.tasks.current = tasks
    return iterate_shielded(pool.loader)


def dismiss_workers(loader: object) -> None:
    """Those of a DataLoader with persistent_workers."""
    batches = getattr(loader, "_iterator", None)
    if batches is not None:
        batches._shutdown_workers()
        atexit.unregister(batches._shutdown_workers)
