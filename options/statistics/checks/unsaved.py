"""Noticing state that the user gave the trainer, but that no checkpoint holds."""

import inspect
import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from numbers import Number
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from utils.hardware.gradients import is_sharded
from utils.log import log

_ITEMS = 1000  # that are looked at in each container


class UnsavedStateCheck:
    """Warns once of each attribute that the user added, if it changes in training and is not in `stateful`."""

    def __init__(self, attributes: dict[str, object], parts: Mapping[str, object]) -> None:
        """`attributes` is the trainer's own __dict__, before the user has added to it."""
        self.attributes = attributes
        self.parts = parts
        self.ignored = {*attributes, "_unsaved_state", "writer", "progress", "eval_loaders", "test_metrics", "monitor"}
        self.at_start: dict[str, str] = {}

    def start(self) -> None:
        self.at_start = self._summaries()

    def warn(self) -> None:
        for name, summary in self._summaries().items():
            if summary != self.at_start.get(name, ""):
                self.ignored.add(name)
                log.warning(
                    f"The trainer's {name} changes in training but is in no checkpoint, so a resume would lose it. "
                    "Keep it in self.stateful."
                )

    def _summaries(self) -> dict[str, str]:
        # What is saved or is the trainer's own, and the layers and weights inside it, are passed over.
        known = [self.attributes, *self.parts.values(), *map(self.attributes.get, self.ignored)]
        known += [inner for part in self.parts.values() for inner in _contents(part)]
        known_ids = {id(value) for value in known if not isinstance(value, Number)}
        return {name: _summary(value, known_ids) for name, value in self.attributes.items() if name not in self.ignored}


def _summary(value: object, known_ids: set[int], depth: int = 5) -> str:
    """Return a text that changes when the numbers in `value` do."""
    if id(value) in known_ids or not depth:
        return ""
    if isinstance(value, Tensor):  # by its values, as a change through .data leaves its version as it was
        return "" if is_sharded(value) else f"{value.detach().abs().sum(dtype=torch.float32).item()},"
    if isinstance(value, Number | np.ndarray):
        return f"{hash(np.asarray(value).tobytes())},"
    return "".join(_summary(item, known_ids, depth - 1) for item in itertools.islice(_contents(value), _ITEMS))


def _contents(value: object) -> Iterable[object]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers(), *list(value.modules())[1:]]
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | deque):
        return value
    is_code = inspect.isroutine(value) or isinstance(value, type | ModuleType)
    return [vars(value)] if hasattr(value, "__dict__") and not is_code else []
