"""Noticing a trainer's method that overrides nothing."""

from base.base_trainer import BaseTrainer
from options.statistics.checks.unsaved import UnsavedStateCheck
from utils.errors import ConfigError

# Methods of other trainers that nothing here calls, with the one to override in place of each.
_NOT_CALLED = {
    "_train_step": "train_step",
    "_end_step": "record",
    "_evaluate": "score",
    "_save_checkpoint": "save_checkpoint",
    "_resume_checkpoint": "self.stateful",
}


def watch_subclass(trainer: BaseTrainer, runs_whole_epochs: bool) -> UnsavedStateCheck:
    """Refuse a method that nothing calls. Return the check on the attributes that the subclass is about to add."""
    not_called = dict(_NOT_CALLED)
    if not runs_whole_epochs and type(trainer)._train_epoch is not BaseTrainer._train_epoch:
        not_called["_train_epoch"] = "run_epochs"
    for name in not_called.keys() & dir(trainer):
        raise ConfigError(f"{type(trainer).__name__}.{name} would never be called. Use {not_called[name]} instead.")
    return UnsavedStateCheck(vars(trainer), trainer.stateful)
