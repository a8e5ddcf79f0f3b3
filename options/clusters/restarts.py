"""Finding the other processes again after torchrun has restarted them."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from utils.errors import RunError


def rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Return a store that is new for this start of the processes, this one's rank, and their number."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    return dist.PrefixStore(_agree_on_attempt(store, rank, size, timeout), store), rank, size


def _agree_on_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A name that is new for this start of the processes.

    torchrun's store outlives a restart, with the addresses of the dead processes in it, and its count of restarts can
    differ between nodes. So each process asks under a key of its own making, which cannot hold an old answer.
    """
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"question/{rank}", name)
        attempt = store.get(f"answer/{name}").decode()
        store.set(f"{attempt}/heard/{rank}", "")
        return attempt

    deadline = time.monotonic() + timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{name}/heard/{other}"]):
            if time.monotonic() > deadline:
                raise RunError(f"Process {other} of {size} has not joined the run.")
            store.set(f"answer/{store.get(f'question/{other}').decode()}", name)  # perhaps to a dead process
            time.sleep(0.005)
    return name
