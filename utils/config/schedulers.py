"""Building a learning-rate scheduler from its config, and how often each kind steps."""

import inspect
import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from utils.config.binding import Binding, Defaults
from utils.config.schema import TrainerSettings
from utils.types import Built, Json


def default_interval(kind: type) -> str:
    """How often a scheduler of this class steps: "step", "epoch" or "validation"."""
    if issubclass(kind, ReduceLROnPlateau):
        return "validation"
    if issubclass(kind, OneCycleLR | CyclicLR):
        return "step"
    return getattr(kind, "interval", "epoch")


def interval_of(scheduler: object) -> str:
    """SequentialLR and ChainedScheduler step as often as the most frequent of their parts."""
    if any(interval_of(part) == "step" for part in getattr(scheduler, "_schedulers", [])):
        return "step"
    return default_interval(type(scheduler))


@dataclass
class SchedulerBuilder:
    settings: TrainerSettings
    loader: Sized | None
    bind: Callable[[Json, str], Binding]  # from an entry of `schedulers` and its path
    defaults: Defaults

    def build(self, binding: Binding, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Built:
        interval = binding.spec.get("interval") or self._interval(binding)
        return self._build(binding, interval, args, kwargs)

    def _parts(self, binding: Binding) -> list[Binding]:
        specs = enumerate(binding.args.get("schedulers", []))
        return [self.bind(spec, f"{binding.path}.args.schedulers.{index}") for index, spec in specs]

    def _interval(self, binding: Binding) -> str:
        """What `interval_of` will say once it is built."""
        if any(self._interval(part) == "step" for part in self._parts(binding)):
            return "step"
        if inspect.isclass(binding.target):
            return default_interval(binding.target)
        return "epoch"

    def _build(self, binding: Binding, interval: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Built:
        if "schedulers" in binding.args:
            parts = [self._build(part, interval, args, {}) for part in self._parts(binding)]
            kwargs = {**kwargs, "optimizer": args[0], "schedulers": parts}
            args = ()
        defaults = dict(self.defaults)
        if "epochs" not in binding.args:  # OneCycleLR takes one or the other
            defaults["total_steps"] = lambda: self._total_steps(interval)
        if binding.spec["type"] == "ReduceLROnPlateau" and (self.settings.monitor or "").startswith("max"):
            defaults["mode"] = lambda: "max"
        return binding.build(args, kwargs, defaults)

    def _total_steps(self, interval: str) -> int | None:
        """How many times the scheduler will step."""
        if self.loader is None:
            return None
        steps_per_epoch = max(len(self.loader), 1)
        steps = self.settings.total_steps(steps_per_epoch)
        return steps if interval == "step" else math.ceil(steps / steps_per_epoch)
