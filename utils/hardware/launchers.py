"""Finding the other processes of a run, whether torchrun or Slurm's srun started them."""

import os
import re
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from utils.errors import RunError


@dataclass
class Place:
    rank: int
    size: int
    local_rank: int  # among those on its node
    address: str | None = None  # of rank 0, where torchrun has not put that in the environment


def own_place() -> Place:
    environ = os.environ
    if "WORLD_SIZE" in environ:
        return Place(int(environ.get("RANK", 0)), int(environ["WORLD_SIZE"]), int(environ.get("LOCAL_RANK", 0)))
    # A batch script's own shell has the job's variables but not a step's. An interactive shell is a step of one.
    size = int(environ.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1 or "SLURM_PTY_PORT" in environ:
        return Place(0, 1, 0)
    host = environ.get("MASTER_ADDR") or _first_host(environ["SLURM_STEP_NODELIST"])
    step = 100 * int(environ["SLURM_JOB_ID"]) + int(environ["SLURM_STEP_ID"])
    port = environ.get("MASTER_PORT") or 20_000 + step % 9973  # so that jobs which share a node differ
    return Place(int(environ["SLURM_PROCID"]), size, int(environ["SLURM_LOCALID"]), f"{host}:{port}")


def _first_host(nodes: str) -> str:
    """gpu07 for gpu[07-09,12],other."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def open_store(place: Place, timeout: timedelta) -> dist.Store:
    """Where the processes leave their addresses for each other."""
    if place.address:
        stores = dist.rendezvous(f"tcp://{place.address}", place.rank, place.size, timeout=timeout)
    else:
        stores = dist.rendezvous("env://", timeout=timeout)
    store, _, _ = next(stores)
    return dist.PrefixStore(_agree_on_attempt(store, place, timeout), store)


def _agree_on_attempt(store: dist.Store, place: Place, timeout: timedelta) -> str:
    """A name that is new for this start of the processes.

    torchrun's store outlives a restart, with the addresses of the dead processes in it, and its count of restarts can
    differ between nodes. So each process asks under a key of its own making, which cannot hold an old answer.
    """
    name = uuid.uuid4().hex
    if place.rank > 0:
        store.set(f"question/{place.rank}", name)
        attempt = store.get(f"answer/{name}").decode()
        store.set(f"{attempt}/heard/{place.rank}", "")
        return attempt

    deadline = time.monotonic() + timeout.total_seconds()
    for other in range(1, place.size):
        while not store.check([f"{name}/heard/{other}"]):
            if time.monotonic() > deadline:
                raise RunError(f"Process {other} of {place.size} has not joined the run.")
            store.set(f"answer/{store.get(f'question/{other}').decode()}", name)  # perhaps to a dead process
            time.sleep(0.005)
    return name
