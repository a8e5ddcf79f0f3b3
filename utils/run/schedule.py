"""When a learning-rate scheduler steps, and restoring it under a changed rate or run length."""

import contextlib
import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from utils.errors import ConfigError
from utils.run.checkpoint import plain


def default_interval(kind: type) -> str:
    if issubclass(kind, ReduceLROnPlateau):
        return "validation"
    return "step" if issubclass(kind, OneCycleLR | CyclicLR) else getattr(kind, "interval", "epoch")


class Schedule:
    """A scheduler, or None, with its interval: "step", "epoch" or "validation"."""

    def __init__(self, scheduler: Any, optimizer: Optimizer, spec: dict[str, Any] | None, steps: int) -> None:
        spec = spec or {}
        self.scheduler, self.optimizer = scheduler, optimizer
        self.interval = (spec.get("interval") or default_interval(type(scheduler))) if scheduler else None
        self.watches = scheduler.mode if isinstance(scheduler, ReduceLROnPlateau) else None
        if self.watches and self.interval != "validation":
            raise ConfigError("lr_scheduler.interval: ReduceLROnPlateau steps per validation. Use trainer.eval_every.")
        if isinstance(scheduler, OneCycleLR) and self.interval == "step" and scheduler.total_steps < steps:
            raise ConfigError(f"lr_scheduler.args: the cycle ends before the run's {steps} steps. Drop total_steps.")
        self.base_rates = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]

    def step(self, interval: str, *score: float) -> None:
        if interval == self.interval:
            with warnings.catch_warnings():  # a skipped optimizer step still moves the schedule on
                warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
                self.scheduler.step(*score)

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for key, value in self.scheduler.state_dict().items() if self.scheduler else ():
            with contextlib.suppress(TypeError):  # a function or an array is a setting, which the constructor remakes
                state[key] = plain(value)
        return {"base_rates": self.base_rates, "state": state}

    def load_state_dict(self, saved: dict[str, Any], rate_changed: bool) -> None:
        """Call after loading the optimizer, which brings back the old rates. A new rate scales the schedule."""
        if rate_changed and saved["base_rates"] == self.base_rates:
            raise ConfigError(
                "optimizer.args.lr would have no effect, as the scheduler or optimizer.groups sets every rate. "
                "To start a new run from these weights, use --init."
            )
        for group, old, new in zip(self.optimizer.param_groups, saved["base_rates"], self.base_rates, strict=True):
            if old != new:
                group["lr"] = group["lr"] * new / old if old else new
                if "initial_lr" in group:
                    group["initial_lr"] = new
        if self.scheduler:
            self.scheduler.load_state_dict(_keep_configured(saved["state"], self.scheduler.state_dict()))


def _keep_configured(saved: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """torch's schedulers save their settings with their position, but the config may have changed these."""
    state = saved | {key: fresh[key] for key in ("base_lrs", "total_steps", "_schedule_phases") if key in fresh}
    if "_schedulers" in saved:
        state["_schedulers"] = list(map(_keep_configured, saved["_schedulers"], fresh["_schedulers"]))
    return state
