"""What holds while a config's objects are being built, for code that a constructor reaches only indirectly."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass

from utils.base_weights import BaseWeights
from utils.errors import CheckpointError, shorten
from utils.types import Checkpoint


@dataclass(frozen=True)
class Building:
    # The checkpoint that is being resumed or tested. A loader must hold out the rows that its run did.
    checkpoint: Checkpoint | None = None
    # Names that come from a stranger's checkpoint, and were not given again by the user.
    untrusted_names: frozenset[str] = frozenset()
    # False while a loader is rebuilt to predict with a stranger's checkpoint, which should need no file.
    may_read_data: bool = True
    # The checkpoint that --init starts from. What its run trained on is no fit for validation either.
    parent: Checkpoint | None = None
    # Whether rows keep all their columns, for the predictions of test.py and predict.py.
    keeps_columns: bool = False
    # Whether the loader is one to test or to predict with, which takes all its rows.
    is_for_inference: bool = False
    # The pretrained model that a checkpoint will name, or names, in place of holding its frozen weights.
    base: BaseWeights | None = None
    # trainer.fast_paths.
    fast_paths: bool = True
    # False while resuming a run that began without the padding-free pass, whose dropout masks have other shapes.
    padding_free: bool = True


_NOTHING = Building()
_current = contextvars.ContextVar("building", default=_NOTHING)


@contextlib.contextmanager
def building(context: Building) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def checkpoint_in_use() -> Checkpoint | None:
    return _current.get().checkpoint


def parent_checkpoint() -> Checkpoint:
    return _current.get().parent or {}


def base_weights() -> BaseWeights | None:
    return _current.get().base


def keeps_columns() -> bool:
    return _current.get().keeps_columns


def is_for_inference() -> bool:
    return _current.get().is_for_inference


def uses_fast_paths() -> bool:
    return _current.get().fast_paths


def may_skip_padding() -> bool:
    return _current.get().padding_free


def check_may_load(name: str, path: str) -> None:
    """Call before loading a model or a tokenizer by its name or folder. `path` is the config's key."""
    context = _current.get()
    is_base = context.base and context.base.name == name  # only its weights are used, and they have checksums
    if name in context.untrusted_names and not is_base:
        raise CheckpointError(
            f"{path}: the checkpoint asks for {shorten(name)!r}, which lies outside it. "
            "If you trust it, give that setting again with --set."
        )


def check_may_read_data(name: str) -> None:
    """Call before opening or fetching a data file."""
    if not _current.get().may_read_data:
        raise CheckpointError(
            f"The checkpoint asks for the data {shorten(name)!r}, which lies outside it. "
            "If you trust it and its loader needs that, give data_loader.data_files again with --set."
        )
