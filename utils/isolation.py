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
    from transformers.utils import logging

    def switch_bars(on: bool) -> None:
        if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:  # it overrules these calls, which would then warn
            (logging.enable_progress_bar if on else logging.disable_progress_bar)()

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    switch_bars(bars and show_bars())
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        switch_bars(had_bars)
