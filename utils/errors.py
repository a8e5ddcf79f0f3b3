"""Errors that reach the user as a short message, and the exit status of each."""

import difflib
import errno
import importlib
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import ModuleType

# Control characters, but for the tab and the line feed, and those that turn the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|cannot allocate memory", re.IGNORECASE)
_SYSTEM_LIMITS = (errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG)


class RunError(Exception):
    """The run cannot go on, and the message says all there is to know."""

    exit_status = 1


class UserError(RunError):
    """A mistake in the config, the data or the command."""

    exit_status = 2


class ConfigError(UserError):
    pass


class MissingSplit(ConfigError, LookupError):
    pass


class DataError(UserError):
    pass


class CheckpointError(UserError):
    pass


class Diverged(RunError):
    """The loss or the weights are no longer finite, so the last good checkpoint must stay the last."""


class Interrupted(RunError):
    """A signal stopped the run, after its checkpoint was written."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_status = 128 + number

    def __str__(self) -> str:
        return f"Stopped by signal {self.args[0]}."


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the valid name that is most like `name`, in any case, if one is at least `cutoff` alike."""
    by_folded_name = {option.casefold(): option for option in valid}
    matches = difflib.get_close_matches(str(name).casefold()[:200], by_folded_name, n=1, cutoff=cutoff)
    return by_folded_name[matches[0]] if matches else None


def suggest(name: object, valid: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest valid one, or else the choices."""
    options = sorted(valid)
    if match := nearest(name, options):
        return f"Did you mean {shorten(match, 80)!r}?"
    return f"Choose from: {format_names(options, 30) or 'none'}."


def format_names(names: Iterable[object], most: int = 8) -> str:
    """Return the first `most` names, joined by commas. Long ones are truncated, unless they are paths."""
    texts = [str(name) if isinstance(name, PurePath) else shorten(str(name), 80) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def shorten(text: str, most: int = 60) -> str:
    if len(text) <= most:
        return text
    return text[: most - 3] + "..."


def one_line(error: BaseException, most: int = 300) -> str:
    """A library's message, to quote in one of ours."""
    return shorten(" ".join(str(error).split()), most)


def printable(text: str) -> str:
    """Return text from a file with no codes that a terminal would obey, and no line that would flood it."""
    visible = _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)
    return re.sub(r"(?m)^(.{1000}).{500,}(.{500})$", r"\1 ... \2", visible)  # the end of a message says what to do


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it only on CUDA."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f'{purpose} needs {module}. Install it with: pip install ".[{extra}]"') from error


def run_script(main: Callable[[], object]) -> int:
    """Call a script's main function and return the exit status. Only a bug leaves a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # whatever the locale
    try:
        main()
        sys.stdout.flush()
    except Interrupted as stop:
        return stop.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(
            error.__cause__ or error, BrokenPipeError
        ):  # as with | head, which wants no more and no complaint
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again at exit
            return 141
        failure = _as_run_error(error)
        if failure is None:
            raise
        print(f"error: {printable(str(failure))}", file=sys.stderr)
        return failure.exit_status
    return 0


def _as_run_error(error: Exception) -> RunError | None:
    """A limit of the machine is no bug, so it gets one line too."""
    if isinstance(error, RunError):
        return error
    if is_out_of_memory(error):
        settings = "trainer.micro_batch_size or, in evaluation, data_loader.args.eval_batch_size"
        return RunError(f"Out of memory. Use a smaller data file or model, or lower {settings}.")
    if isinstance(error, OSError) and error.errno in _SYSTEM_LIMITS:
        kind = UserError if isinstance(error, PermissionError) else RunError
        return kind(f"{error.filename or 'A file'}: {error.strerror}.")
    return None
