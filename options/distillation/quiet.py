"""Keeping the messages of borrowed code out of the log."""

import contextlib

from utils.log import filtered


def silenced() -> contextlib.AbstractContextManager[None]:
    """For work whose messages would only mislead."""
    return filtered(lambda record: False)
