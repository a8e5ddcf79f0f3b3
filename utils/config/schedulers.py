"""Building a learning-rate scheduler from its config, and how often each kind steps."""

import inspect
import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from utils.config.binding import Binding, Defaults
from utils.config.schema import TrainerSettings
from utils.types import Built, Json


def interval_of(scheduler: object) -> str:
    """Return how often a scheduler, or one of this class, steps: "step", "epoch" or "validation"."""
    kind = scheduler if inspect.isclass(scheduler) else type(scheduler)
    if issubclass(kind, ReduceLROnPlateau):
        return "validation"
    # SequentialLR and ChainedScheduler step as often as the most frequent of their parts.
    if issubclass(kind, OneCycleLR | CyclicLR) or "step" in map(interval_of, getattr(scheduler, "_schedulers", [])):
        return "step"
    return getattr(kind, "interval", "epoch")


@dataclass
class SchedulerBuilder:
    settings: TrainerSettings
    loader: Sized | None
    bind: Callable[[Json, str], Binding]  # from an entry of `schedulers` and its path
    defaults: Defaults

    def build(
        self, binding: Binding, args: tuple[object, ...], kwargs: Mapping[str, object], by_step: bool | None = None
    ) -> Built:
        if by_step is None:
            by_step = (
                binding.spec["interval"] == "step" if binding.spec.get("interval") else self._goes_by_step(binding)
            )
        if "schedulers" in binding.args:
            parts = [self.build(part, args, {}, by_step) for part in self._parts(binding)]
            kwargs = {**kwargs, "optimizer": args[0], "schedulers": parts}
            args = ()

        defaults = dict(self.defaults)
        if "epochs" not in binding.args and self.loader is not None:  # OneCycleLR takes one or the other
            steps_per_epoch = max(len(self.loader), 1)
            steps = self.settings.total_steps(steps_per_epoch)
            defaults["total_steps"] = lambda: steps if by_step else math.ceil(steps / steps_per_epoch)
        if binding.target is ReduceLROnPlateau and (self.settings.monitor or "").startswith("max"):
            defaults["mode"] = lambda: "max"
        return binding.build(args, kwargs, defaults)

    def _parts(self, binding: Binding) -> list[Binding]:
        specs = enumerate(binding.args.get("schedulers", []))
        return [self.bind(spec, f"{binding.path}.args.schedulers.{index}") for index, spec in specs]

    def _goes_by_step(self, binding: Binding) -> bool:
        return interval_of(binding.target) == "step" or any(map(self._goes_by_step, self._parts(binding)))
