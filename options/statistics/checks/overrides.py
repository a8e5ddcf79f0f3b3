"""Noticing a trainer's method that overrides nothing."""

from base.base_trainer import BaseTrainer
from utils.errors import ConfigError

# Methods of other trainers that nothing here calls, with the one to override in place of each.
_NOT_CALLED = {
    "_train_step": "train_step",
    "_end_step": "record",
    "_evaluate": "score",
    "_save_checkpoint": "save_checkpoint",
    "_resume_checkpoint": "self.stateful",
}


def refuse_unused_overrides(trainer: BaseTrainer, runs_whole_epochs: bool) -> None:
    not_called = dict(_NOT_CALLED)
    if not runs_whole_epochs and type(trainer)._train_epoch is not BaseTrainer._train_epoch:
        not_called["_train_epoch"] = "run_epochs"
    for name in not_called.keys() & dir(trainer):
        raise ConfigError(f"{type(trainer).__name__}.{name} would never be called. Use {not_called[name]} instead.")
