"""Trying a user's edits to the loop, and the scheduler, before step 1."""

import contextlib
import copy
import math

import numpy as np
import torch
from torch import nn

from base.base_trainer import BaseTrainer
from base.dry_run import ROWS, as_config_error
from base.evaluation import ComputeLoss
from base.step.losses import LossFunction, term_sums
from utils.errors import ConfigError
from utils.run.logs import as_numbers
from utils.run.schedule import LRSchedule
from utils.seeding import preserve_generators
from utils.tensors import add_by_name

SCHEDULER_STEPS = 1000  # at most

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


def check_added_terms(trainer: BaseTrainer, model: nn.Module, loss_fn: LossFunction, compute_loss: ComputeLoss) -> None:
    """What compute_loss works out by itself must be a mean over rows, as it never sees more than a micro-batch."""
    loader = trainer.data_loader
    rows = loader.random_batch()[: 2 * ROWS]

    def terms(*parts: np.ndarray) -> dict[str, float]:
        """Return the sum of each, over the parts."""
        sums = []
        for batch in (loader.load(part, 1) for part in parts):
            _, losses = compute_loss(model, batch.to(trainer.device))
            sums.append(as_numbers(term_sums(losses, loss_fn.counts(batch))))
        return {name: total for name, total in add_by_name(sums).items() if name not in loss_fn.term_counts}

    model.eval().training = True  # with no dropout, but with the terms that are for training only
    with torch.no_grad(), loss_fn.left_out(trainer.device), contextlib.suppress(RuntimeError):
        if len(rows) < 2 or not any(terms(rows[:2]).values()):
            return
        whole, again, split = terms(rows), terms(rows), terms(*np.split(rows, [math.ceil(len(rows) / 3)]))
        for name, total in whole.items():
            if total == again.get(name) and not math.isclose(total, split.get(name, 0), rel_tol=1e-4, abs_tol=1e-5):
                raise ConfigError(
                    f"compute_loss: the term {name} is not a mean over rows, so it changes when a batch is split, "
                    "as in "
                    "validation. Move it into the config's loss, and give that the attribute whole_batch = True."
                )


def try_scheduler(trainer: BaseTrainer) -> None:
    """On a copy of the scheduler and its optimizer, which shares the parameters."""
    if not trainer.schedule.scheduler:
        return
    shared: dict[int, object] = {id(value): value for value in [*trainer.parameters, trainer.optimizer.state]}
    try:
        schedule: LRSchedule = copy.deepcopy(trainer.schedule, shared)
    except Exception:  # a scheduler of the user's may hold anything
        return
    steps = trainer.total_steps
    if schedule.interval == "epoch":
        steps //= trainer.steps_per_epoch
    with as_config_error("lr_scheduler", "Check its args."), preserve_generators(), torch.no_grad():
        for _ in range(min(steps, SCHEDULER_STEPS)):
            schedule.step("step")
            schedule.step("epoch")
            schedule.step("validation", 0.0)
        schedule.state_dict()  # which refuses state that a checkpoint cannot hold
