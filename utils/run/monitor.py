"""Where a run stands, and which validation was its best."""

import math
from dataclasses import dataclass, field

from utils.errors import ConfigError, suggest
from utils.log import log
from utils.run.losses import add, loss_means


@dataclass
class RunState:
    """Everything that resuming needs beside the weights, optimizer, scheduler and scaler."""

    step: int = 0
    epoch: int = 1
    epoch_step: int = 0
    settled: bool = True  # False from a step until the validation that follows it is done
    bad_steps: int = 0  # non-finite ones in a row
    best: float | None = None
    best_step: int | None = None
    stale: int = 0  # validations since the best
    scores: dict[str, float] = field(default_factory=dict)  # of the last validation
    losses: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # [sums, counts] since each reading

    def add_loss(self, sums: dict[str, float], counts: dict[str, float]) -> None:
        for reader in ("log", "validation"):
            old_sums, old_counts = self.losses.get(reader, [{}, {}])
            self.losses[reader] = [add([old_sums, sums]), add([old_counts, counts])]

    def take_loss(self, reader: str) -> dict[str, float]:
        """The mean training loss since this reader last asked. Empty if every step was skipped."""
        return loss_means(*self.losses.pop(reader)) if reader in self.losses else {}


class Monitor:
    """`trainer.monitor`, such as "max val_macro_f1". `name` is None when it is off."""

    def __init__(self, setting: str | None, names: list[str] | None) -> None:
        """`names` are the values that each validation will give, where that is known."""
        self.usual = "val_loss" if "val_loss" in (names or []) else "loss"
        if setting == "auto":
            setting = "min val_loss" if "val_loss" in (names or []) else None
        mode, _, name = (setting or "off").partition(" ")
        self.mode = mode if name else "min"
        self.name: str | None = name.strip() or None
        if self.name is None or names is None or self.name in names:
            return
        if self.name.startswith("val_") and "val_loss" not in names:
            raise ConfigError(
                f"trainer.monitor watches {self.name}, but there is no validation data. Add "
                'data_loader.data_files.valid or data_loader.args.validation_split, or set trainer.monitor to "off".'
            )
        raise ConfigError(f"trainer.monitor: unknown value {self.name!r}. {suggest(self.name, names)}")

    def score_for(self, mode: str | None) -> str | None:
        """What a plateau scheduler with this mode follows: the monitored value, or else the loss."""
        if self.name and mode == self.mode:
            return self.name
        if mode == "max":
            raise ConfigError('lr_scheduler.args.mode is "max", so trainer.monitor must be a "max" too.')
        return mode and self.usual

    def update(self, state: RunState) -> None:
        if self.name is None:
            return
        value, best = state.scores.get(self.name, math.nan), state.best
        if best is None and (math.isnan(value) or (self.name == "val_loss" and value == 0)):  # 0: nothing was counted
            log.warning("%s is undefined here, so it can choose no best model. Change trainer.monitor.", self.name)
        elif math.isfinite(value) and (best is None or (value > best if self.mode == "max" else value < best)):
            state.best, state.best_step, state.stale = value, state.step, 0
        else:
            state.stale += 1
