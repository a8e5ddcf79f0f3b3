"""Keeping stop signals from a loader's workers, which must last until the step is saved, and no longer."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from multiprocessing import resource_tracker
from typing import TypeVar

from utils.run.signals import STOP_SIGNALS

T = TypeVar("T")


def iterate_shielded(loader: Iterable[T]) -> Iterator[T]:
    """Iterate over a DataLoader with workers that survive a stop signal sent to the whole process group."""
    if not getattr(loader, "num_workers", 0) or not hasattr(signal, "pthread_sigmask"):
        yield from loader
        return
    # A blocked signal is inherited, which also covers the seconds that a spawned worker takes to start.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if multiprocessing.get_start_method() != "fork":
            resource_tracker.ensure_running()  # which unblocks them when it first starts
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    # At exit Python would send the workers SIGTERM and wait for ever, so they are dismissed first.
    shut_down = batches._shutdown_workers  # type: ignore[attr-defined]
    atexit.unregister(shut_down)  # workers that persist come here for every pass
    atexit.register(shut_down)
    try:
        yield from batches
    finally:
        if not getattr(loader, "persistent_workers", False):
            shut_down()
            atexit.unregister(shut_down)


def exit_with_parent(worker_id: int) -> None:
    """A `worker_init_fn`. torch's own watchdog can hang on a full queue when the parent is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
