"""Errors that reach the user as a short message, and the exit status of each."""

import difflib
import importlib
import io
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import ModuleType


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


class Interrupted(RunError):
    """A signal stopped the run, after its checkpoint was written."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_status = 128 + number

    def __str__(self) -> str:
        return f"Stopped by signal {self.args[0]}."


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid name that is most like `name`, in any case, if one is at least `cutoff` alike."""
    by_folded_name = {option.casefold(): option for option in valid}
    matches = difflib.get_close_matches(str(name).casefold(), by_folded_name, n=1, cutoff=cutoff)
    if not matches:
        return None
    return by_folded_name[matches[0]]


def suggest(name: object, valid: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest valid one, or else the choices."""
    options = sorted(valid)
    if not options:
        return "There are none to choose from."
    if match := nearest(name, options):
        return f"Did you mean {match!r}?"
    return f"Choose from: {listing(options, 30)}."


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first `most` names, joined by commas. Long ones are cut, unless they are paths."""
    texts = []
    for name in names:
        if isinstance(name, PurePath):
            texts.append(str(name))
        else:
            texts.append(shorten(str(name), 80))
    shown = ", ".join(texts[:most])
    if len(texts) > most:
        shown += f" and {len(texts) - most} more"
    return shown


def shorten(text: str, most: int = 60) -> str:
    if len(text) <= most:
        return text
    return text[: most - 3] + "..."


def one_line(error: BaseException, most: int = 300) -> str:
    """A library's message, to quote in one of ours."""
    return shorten(" ".join(str(error).split()), most)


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
    except Interrupted as stop:
        return stop.exit_status
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
