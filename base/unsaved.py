"""Noticing state that the user gave the trainer, but that no checkpoint holds."""

import collections
import inspect
import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from base.contracts import Stateful
from utils.hardware.gradients import is_sharded
from utils.log import log

_DEPTH = 4  # of containers and objects inside each other
_ITEMS = 1000  # of each container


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
            if summary != self.at_start.get(name):
                self.ignored.add(name)
                log.warning(
                    f"The trainer's {name} changes in training but is in no checkpoint, so a resume would lose it. "
                    "Keep it in self.stateful."
                )

    def _summaries(self) -> dict[str, str]:
        # What is saved or is the trainer's own, with all that lies inside it, is passed over.
        known = [self.attributes, *self.parts.values(), *map(self.attributes.get, self.ignored)]
        for part in list(known):
            if isinstance(part, nn.Module):
                known += [*part.modules(), *part.parameters(), *part.buffers()]
        for part in self.parts.values():
            if isinstance(part, dict):
                known += part.values()
        known_ids = {id(value) for value in known if not isinstance(value, int | float)}
        summaries = {}
        for name, value in self.attributes.items():
            if name not in self.ignored and (summary := _summary(value, known_ids, _DEPTH)):
                summaries[name] = summary
        return summaries


def _summary(value: object, known_ids: set[int], depth: int) -> str:
    """Text that changes when the numbers in `value` do."""
    if id(value) in known_ids or depth < 0:
        return ""
    if isinstance(value, int | float | np.number):
        return f"{value},"
    if isinstance(value, np.ndarray):
        return f"{hash(value.tobytes())},"
    if isinstance(value, Tensor):
        return "" if is_sharded(value) else f"{value.detach().abs().sum(dtype=torch.float32).item()},"
    contents = _contents(value)
    if id(contents) in known_ids:
        return ""
    if isinstance(contents, Mapping):
        contents = list(contents.values())
    if not isinstance(contents, list | tuple | set | collections.deque):
        return ""
    return "".join(_summary(item, known_ids, depth - 1) for item in itertools.islice(contents, _ITEMS))


def _contents(value: object) -> object:
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return None
    if isinstance(value, Optimizer):
        return value.state
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, Stateful):
        return value.state_dict()
    if isinstance(value, Mapping | list | tuple | set | collections.deque):
        return value
    return getattr(value, "__dict__", None)
