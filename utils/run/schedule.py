"""Stepping a learning-rate scheduler, and restoring it under a changed lr or run length."""

import contextlib
import pickle
import warnings
from collections.abc import Iterator

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from utils.config.schedulers import interval_of
from utils.errors import ConfigError
from utils.run.checkpoint import checked_serializable, from_serializable, to_serializable
from utils.types import JsonObject, State

# torch's schedulers save these settings along with their position, but the config may have changed them.
_CONFIGURED = ("base_lrs", "total_steps", "_schedule_phases")


class LRSchedule:
    """A scheduler, or None, with its interval: "step", "epoch" or "validation".

    torch's schedulers cannot take a parameter group that is added after they were built. Such a group is hidden
    from the scheduler, and keeps its lr in proportion to the first group's.
    """

    def __init__(
        self, scheduler: LRScheduler | None, optimizer: Optimizer, spec: JsonObject | None, steps: int
    ) -> None:
        self.scheduler = scheduler
        self.optimizer = optimizer
        self.interval: str | None = None
        if scheduler:
            self.interval = (spec or {}).get("interval") or interval_of(scheduler)
        self.plateau_mode: str | None = None
        if isinstance(scheduler, ReduceLROnPlateau):
            self.plateau_mode = scheduler.mode

        if self.plateau_mode and self.interval != "validation":
            raise ConfigError("lr_scheduler.interval: ReduceLROnPlateau steps per validation. Use trainer.eval_every.")
        if isinstance(scheduler, OneCycleLR) and self.interval == "step" and scheduler.total_steps < steps:
            raise ConfigError(f"lr_scheduler.args: the cycle ends before the run's {steps} steps. Drop total_steps.")

        self.base_lrs = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self._at_start = _fingerprints(scheduler.state_dict() if scheduler else {})

    def step(self, interval: str, *score: float) -> None:
        """Step the scheduler, if this is its interval."""
        if not self.scheduler or interval != self.interval:
            return
        with self._hiding_added_groups(), warnings.catch_warnings():
            # A skipped optimizer step still moves the schedule on.
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
            self.scheduler.step(*score)  # type: ignore[arg-type]

    def forget_best(self) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.best = self.scheduler.mode_worse
            self.scheduler.num_bad_epochs = 0

    def update_added_groups(self) -> None:
        """The lr that a group was added with counts as its base lr."""
        added = self.optimizer.param_groups[len(self.base_lrs) :]
        if not added or not self.scheduler:
            return
        leader = next((index for index, lr in enumerate(self.base_lrs) if lr), 0)
        base_lr = self.base_lrs[leader]
        if isinstance(self.scheduler, OneCycleLR | CyclicLR):  # they have replaced the configured lr
            base_lr = self.optimizer.defaults["lr"]
        for group in added:
            ratio = group.setdefault("lr_ratio", float(group["lr"]) / (base_lr or 1.0))
            group["lr"] = ratio * self.optimizer.param_groups[leader]["lr"]

    @contextlib.contextmanager
    def _hiding_added_groups(self) -> Iterator[None]:
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = groups[: len(self.base_lrs)]
        try:
            yield
        finally:
            self.optimizer.param_groups = groups
        self.update_added_groups()

    def state_dict(self) -> State:
        state = self.scheduler.state_dict() if self.scheduler else {}
        return {"base_rates": self.base_lrs, "state": _without_settings(state, self._at_start)}

    def load_state_dict(self, saved: State) -> None:
        """Call after loading the optimizer, which brings back the old lrs. A new base lr scales the schedule."""
        groups = self.optimizer.param_groups
        # A group that was added later changes as the first one does.
        added = len(groups) - len(self.base_lrs)
        old_lrs = saved["base_rates"] + added * saved["base_rates"][:1]
        new_lrs = self.base_lrs + added * self.base_lrs[:1]
        for group, old, new in zip(groups, old_lrs, new_lrs, strict=True):
            if old == new:
                continue
            if old:
                group["lr"] = group["lr"] * new / old
            else:
                group["lr"] = new
            if "initial_lr" in group:
                group["initial_lr"] = new
        if self.scheduler:
            state = _keep_configured(from_serializable(saved["state"]), self.scheduler.state_dict())
            with self._hiding_added_groups():
                self.scheduler.load_state_dict(state)

    def check_lr_has_effect(self, saved: State) -> None:
        if saved["base_rates"] == self.base_lrs:
            raise ConfigError(
                "optimizer.args.lr would have no effect, as the scheduler or optimizer.groups sets every rate. "
                "To start a new run from these weights, use --init."
            )


def _without_settings(state: State, at_start: State) -> State:
    """Leave out each array and object that has never changed: it is a setting, which the constructor makes again."""
    kept = {}
    for key, value in state.items():
        if key == "_schedulers":
            kept[key] = list(map(_without_settings, value, at_start[key]))
        elif not _may_be_setting(value) or _fingerprint(value) != at_start.get(key):
            kept[key] = checked_serializable(value, f"lr_scheduler's {key}")
    return kept


def _keep_configured(saved: State, fresh: State) -> State:
    """The saved position, with the settings of the scheduler that was just built."""
    state = fresh | saved
    state |= {key: fresh[key] for key in _CONFIGURED if key in fresh}
    if "_schedulers" in saved:
        state["_schedulers"] = list(map(_keep_configured, saved["_schedulers"], fresh["_schedulers"]))
    return state


def _may_be_setting(value: object) -> bool:
    """Return whether it is an array, or something that a checkpoint cannot hold."""
    try:
        to_serializable(value)
    except TypeError:
        return True
    return isinstance(value, np.ndarray)


def _fingerprint(value: object) -> bytes:
    """Return bytes that change when the value does. Functions, and what cannot be pickled, count as constant."""
    with contextlib.suppress(Exception):
        if not callable(value):
            return pickle.dumps(value)
    return b""


def _fingerprints(state: State) -> State:
    """Return one for each value, and under _schedulers those of each part."""
    parts = list(map(_fingerprints, state.get("_schedulers", [])))
    return {key: _fingerprint(value) for key, value in state.items()} | {"_schedulers": parts}
