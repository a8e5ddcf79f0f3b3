"""Leaving the Python process as a call found it, so that a notebook can train and then go on with other work."""

import contextlib
import os
from collections.abc import Iterator

from utils.log import handler, show_bars
from utils.seeding import preserve_generators


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Undoes the block's seeding and its choice of log, and keeps transformers quiet meanwhile."""
    destination = handler.destination
    try:
        with preserve_generators(), quiet_transformers(bars=False):
            yield
    finally:
        handler.destination = destination


@contextlib.contextmanager
def quiet_transformers(bars: bool = True) -> Iterator[None]:
    """The project reports what matters itself, more briefly. With `bars`, downloads still show their progress."""
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    hub_had_bars = not hub.are_progress_bars_disabled()
    logging.set_verbosity_error()
    _switch_bars(bars and show_bars(), bars and show_bars())
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        _switch_bars(had_bars, hub_had_bars)


def _switch_bars(in_transformers: bool, in_hub: bool) -> None:
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    if "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ:  # it overrules these calls, which would then warn
        return
    if in_transformers:
        logging.enable_progress_bar()
    else:
        logging.disable_progress_bar()
    if in_hub:
        hub.enable_progress_bars()
    else:
        hub.disable_progress_bars()


@contextlib.contextmanager
def environment_default(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the length of the block, unless the user has set it."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
