"""Turning SIGTERM, SIGINT, SIGUSR1 and SIGHUP into a request to stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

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
