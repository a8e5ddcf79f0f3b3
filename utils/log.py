"""The project's logger and progress bars: standard error and the run's train.log, from the main process only."""

import collections
import contextlib
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from utils.errors import printable

with warnings.catch_warnings(action="ignore"):  # in a notebook with no ipywidgets, it warns and draws text
    from tqdm.auto import tqdm

LEVELS = {0: logging.WARNING, 1: logging.INFO, 2: logging.DEBUG}  # by trainer.verbosity


class ProgressBar(tqdm):
    """tqdm, without the monitor thread and the helper process that it would leave behind."""

    monitor_interval = 0


ProgressBar.set_lock(threading.RLock())


class LogDestination:
    """Where one config's messages go. Each config has its own, so that two runs never share a train.log."""

    def __init__(self, main_process: bool = True) -> None:
        self.main_process = main_process
        self.verbosity = 1
        self.file: Path | None = None
        self.warned: set[str] = set()  # by warn_once
        # What was said before the run had a folder.
        self.unwritten: collections.deque[str] = collections.deque(maxlen=1000)

    def write(self, text: str, level: int, file_only: bool) -> None:
        if not self.main_process and level < logging.ERROR:
            return
        if level >= LEVELS[self.verbosity] and not file_only:
            with contextlib.suppress(OSError):  # a closed terminal must not end the run
                ProgressBar.write(text, file=sys.stderr)
        self.unwritten.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        if self.file and self.main_process:
            # A full disk is reported by the next checkpoint, with more to say than we have here.
            with contextlib.suppress(OSError), self.file.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(self.unwritten)
            self.unwritten.clear()


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.destination = LogDestination()  # that of the config in use

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self.format(record))
        if record.levelno == logging.WARNING:
            text = f"warning: {text}"
        self.destination.write(text, record.levelno, getattr(record, "file_only", False))


handler = _Handler()
log = logging.getLogger("firelighter")
log.addHandler(handler)
log.setLevel(logging.DEBUG)
log.propagate = False


def start_logging(main_process: bool) -> LogDestination:
    handler.destination = LogDestination(main_process)
    return handler.destination


def warn_once(message: str) -> None:
    """For code that a run goes through many times, such as the reading of a file."""
    if message not in handler.destination.warned:
        handler.destination.warned.add(message)
        log.warning("%s", message)


@contextlib.contextmanager
def filtered(keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def in_notebook() -> bool:
    return hasattr(sys.stderr, "pub_thread")  # only a Jupyter kernel's stream has one


def show_bars() -> bool:
    destination = handler.destination
    if not destination.main_process or destination.verbosity == 0:
        return False
    return sys.stderr.isatty() or in_notebook()


def progress_bar(description: str, total: int | None, unit: str, **options: object) -> ProgressBar:
    if in_notebook():
        options["position"] = 0  # a cell cannot move the cursor up, so a second text bar shares the first one's line
    options.setdefault("leave", False)
    return ProgressBar(desc=description, total=total, unit=unit, disable=not show_bars(), **options)
