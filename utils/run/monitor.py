"""Choosing the best validation."""

import math

from utils.errors import ConfigError, suggest
from utils.log import log
from utils.run.state import RunState


class Monitor:
    """`trainer.monitor`, such as "max val_macro_f1". `name` is None when it is off."""

    def __init__(self, setting: str | None, names: list[str] | None) -> None:
        """`names` are the values that each validation will give, where that is known."""
        has_validation = "val_loss" in (names or [])
        self.loss_name = "val_loss" if has_validation else "loss"
        if setting == "auto" and has_validation:
            setting = "min val_loss"

        self.mode = "min"
        self.name: str | None = None
        if setting and setting not in ("auto", "off"):
            self.mode, self.name = setting.split()

        if self.name is None or names is None or self.name in names:
            return
        if self.name.startswith("val_") and not has_validation:
            raise ConfigError(
                f"trainer.monitor watches {self.name}, but there is no validation data. Add "
                'data_loader.data_files.valid or data_loader.args.validation_split, or set trainer.monitor to "off".'
            )
        raise ConfigError(
            f"trainer.monitor: unknown value {self.name!r}. {suggest(self.name, names)} "
            "If your own code gives it, add its name to the trainer's score_names."
        )

    def score_for(self, mode: str | None) -> str | None:
        """What a plateau scheduler with this mode follows: the monitored value, or else the loss."""
        if mode is None:
            return None
        if self.name and mode == self.mode:
            return self.name
        if mode == "max":
            raise ConfigError('lr_scheduler.args.mode is "max", so trainer.monitor must be a "max" too.')
        return self.loss_name

    def update(self, state: RunState, has_val_loss: bool = True) -> None:
        """Without `has_val_loss`, the validation data had nothing for the loss to count, so its 0 means nothing."""
        if self.name is None:
            return
        value = state.scores.get(self.name, math.nan)
        if self.name == "val_loss" and not has_val_loss:
            value = math.nan

        loss = state.scores.get("val_loss", math.inf)  # which breaks a tie

        if state.best_step and state.best_in_training is None:
            state.best_in_training = state.best
        if self._is_better(value, loss, state.best, state.best_loss):
            state.best, state.best_loss = value, loss
            state.best_step = state.step
        if state.step == 0:  # a model may well get worse before it gets better than it started
            return

        if state.best_in_training is None and math.isnan(value):
            log.warning("%s is undefined here, so it can choose no best model. Change trainer.monitor.", self.name)
        elif self._is_better(value, loss, state.best_in_training, state.best_loss_in_training):
            state.best_in_training, state.best_loss_in_training = value, loss
            state.bad_validations = 0
        else:
            state.bad_validations += 1

    def _is_better(self, value: float, loss: float, best: float | None, best_loss: float | None) -> bool:
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        if value == best:
            return best_loss is not None and loss < best_loss
        return value > best if self.mode == "max" else value < best
