"""Turning SIGTERM, SIGINT, SIGUSR1 and SIGHUP into a request to stop, and keeping them from loader workers."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import resource_tracker
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


class StopRequest:
    """While entered, a stop signal only sets `number`, so that the step can finish."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> "StopRequest":
        self.number = 0
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, previous in self._previous.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)  # None: it was set in C
        self._previous = {}

    def _note(self, number: int, frame: object) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
        if number == signal.SIGINT:
            with contextlib.suppress(OSError):  # os.write, because logging is not safe inside a handler
                os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to quit at once.\n")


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
