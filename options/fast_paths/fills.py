"""Building a model without the random first values that a checkpoint is about to replace."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from utils.types import Json

_FILLS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


class SkippedFills(TorchDispatchMode):
    """Inside this, parameters are not filled. They are before any other draw, which so stays the same."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: list[Callable[[], object]] = []

    def __torch_dispatch__(
        self,
        operator: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[Json, ...] = (),
        kwargs: Mapping[str, Json] | None = None,
    ) -> object:
        run = functools.partial(operator, *args, **kwargs or {})
        if operator in _FILLS and isinstance(args[0], nn.Parameter):
            self.skipped.append(run)
            return args[0]
        while self.skipped and torch.Tag.nondeterministic_seeded in operator.tags:
            with torch.no_grad():
                self.skipped.pop(0)()
        return run()
