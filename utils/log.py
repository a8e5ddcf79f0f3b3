"""The project's logger: standard error and the run's train.log, from the main process only."""

import contextlib
import logging
import sys
import threading
import time
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger("firelighter")
LEVELS = {0: logging.WARNING, 1: logging.INFO, 2: logging.DEBUG}


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.verbosity = 1
        self.file: Path | None = None
        self.unwritten: list[str] = []  # what was said before the run had a folder

    def emit(self, record: logging.LogRecord) -> None:
        text = ("warning: " if record.levelno == logging.WARNING else "") + self.format(record)
        if record.levelno >= LEVELS[self.verbosity] and not getattr(record, "file_only", False):
            with contextlib.suppress(OSError):  # a closed terminal must not end the run
                tqdm.write(text, file=sys.stderr)
        self.unwritten.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        if self.file:
            # A full disk is reported by the next checkpoint, with more to say than we have here.
            with contextlib.suppress(OSError), self.file.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(self.unwritten)
            self.unwritten.clear()


handler = _Handler()


def start_logging(main_process: bool) -> None:
    handler.verbosity, handler.file, handler.unwritten = 1, None, []
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if main_process else logging.ERROR)
    log.propagate = False
    tqdm.set_lock(threading.RLock())  # its own lock starts a helper process, which SIGUSR1 would kill


def progress_bar(description: str, total: int | None, unit: str, **options: object) -> tqdm:
    return tqdm(desc=description, total=total, unit=unit, leave=False, disable=not show_bars(), **options)


def show_bars() -> bool:
    return sys.stderr.isatty() and handler.verbosity > 0 and log.isEnabledFor(logging.INFO)
