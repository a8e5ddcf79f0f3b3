"""Trying a few rows through the model, the loss and the metrics, so that a mistake shows before step 1.

It leaves no trace: it takes no optimizer step, and puts back the generators, the buffers and the loss's state.
"""

import contextlib
import copy
import math
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from base.base_data_loader import BaseDataLoader
from base.base_trainer import BaseTrainer
from base.contracts import Metric, metric_name
from base.evaluation import ComputeLoss, Evaluator, eval_mode
from base.step.losses import LossFunction, term_sums
from base.step.rollback import BufferBackup
from utils.errors import ConfigError, RunError, is_out_of_memory, one_line
from utils.hardware.processes import world_size
from utils.log import log
from utils.run.logs import as_numbers
from utils.run.schedule import LRSchedule
from utils.seeding import derive_seed, preserve_generators, seed_everything
from utils.tensors import add_by_name

ROWS = 4
SCHEDULER_STEPS = 1000  # at most
_PROJECT = Path(__file__).parents[3]


def try_training(trainer: BaseTrainer, loss_fn: LossFunction, compute_loss: ComputeLoss) -> None:
    _try_scheduler(trainer)
    if not trainer.data_loader.loads_by_index:
        return
    with preserve_generators(), trainer.parallel.whole_model() as model, _restoring(model, loss_fn):
        seed_everything(derive_seed(trainer.config["seed"], "dry run"))
        _try_loss(trainer, model, loss_fn, compute_loss)
        _check_added_terms(trainer, model, loss_fn, compute_loss)
        for loader in list(trainer.eval_loaders.values())[:1]:
            metrics = [*trainer.metric_ftns, *trainer.test_metrics]
            try_scoring(Evaluator(model, loader, trainer.device, trainer.autocast, metrics=metrics))


@contextlib.contextmanager
def _restoring(model: nn.Module, loss_fn: LossFunction) -> Iterator[None]:
    buffers = BufferBackup(model)
    loss_state = copy.deepcopy(loss_fn.state_dict())
    try:
        with eval_mode([model]):  # which puts every module's mode back
            yield
    finally:
        buffers.restore()
        loss_fn.load_state_dict(loss_state)
        model.zero_grad()


@contextlib.contextmanager
def _as_config_error(subject: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("%s", traceback.format_exc())
        raise ConfigError(
            f"{subject} failed in a trial on a few rows: {type(error).__name__}: {one_line(error)}{_place_of(error)}\n"
            f"{advice} For the traceback, add --set trainer.verbosity=2."
        ) from error


def _place_of(error: Exception) -> str:
    """The innermost line of the project's own."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if "site-packages" not in frame.filename and frame.filename != __file__:
            return f" ({frame.filename.removeprefix(f'{_PROJECT}/')}, line {frame.lineno})"
    return ""


def _try_loss(trainer: BaseTrainer, model: nn.Module, loss_fn: LossFunction, compute_loss: ComputeLoss) -> None:
    loader = trainer.data_loader
    with _as_config_error("The loader, the model or the loss", "Check that they are of one recipe, and their args."):
        batch = loader.micro_batches(loader.random_batch(), 1, 0, world_size())[0]
        # A whole-batch loss is spared a micro-batch, and on one row so is any that may be one.
        is_spared = len(batch.indices) == 1 if loss_fn.declared is None else loss_fn.declared
        with trainer.autocast, loss_fn.left_out(trainer.device) if is_spared else contextlib.nullcontext():
            compute_loss(model.train(), batch.to(trainer.device))


def try_scoring(evaluator: Evaluator) -> None:
    """Raise a ConfigError that names the part, if the loss or a metric fails on the loader's first rows."""
    loader = evaluator.loader
    if not loader.loads_by_index or not len(loader):
        return
    # Every process gets a batch of them, so that all meet the same error.
    rows = loader.plan(0)[0][:ROWS]
    few = loader.for_evaluation(loader.dataset, np.tile(rows, world_size()))
    few.eval_batch_size, few.eval_max_tokens = len(rows), None

    def run(on: BaseDataLoader, metrics: Sequence[Metric], loss_fn: LossFunction | None = None) -> None:
        with warnings.catch_warnings(action="ignore"):  # about scores that so few rows leave undefined
            trial = Evaluator(evaluator.model, on, evaluator.device, evaluator.autocast, loss_fn, metrics)
            trial.max_batches = world_size() if on is few else None  # which holds for a corpus too
            trial.run()

    advice = "Check that it suits this recipe, and its args."
    if evaluator.loss_fn:
        with _as_config_error("loss", advice), _restoring(evaluator.model, evaluator.loss_fn):
            run(few, [], evaluator.loss_fn)

    # All at once first, since generating for each in turn is slow. That is needed only to tell which of them fails.
    with contextlib.suppress(Exception):
        return run(few, evaluator.metrics) if evaluator.metrics else None
    for metric in evaluator.metrics:
        # A precision may divide by zero until the model has learnt to predict a positive.
        with _as_config_error(f"metrics: {metric_name(metric)}", advice), contextlib.suppress(ArithmeticError):
            try:
                run(few, [metric])
            except (ValueError, IndexError, AssertionError):  # it may need more rows, or every class
                run(loader, [metric])


def _check_added_terms(
    trainer: BaseTrainer, model: nn.Module, loss_fn: LossFunction, compute_loss: ComputeLoss
) -> None:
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


def _try_scheduler(trainer: BaseTrainer) -> None:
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
    with _as_config_error("lr_scheduler", "Check its args."), preserve_generators(), torch.no_grad():
        for _ in range(min(steps, SCHEDULER_STEPS)):
            schedule.step("step")
            schedule.step("epoch")
            schedule.step("validation", 0.0)
        schedule.state_dict()  # which refuses state that a checkpoint cannot hold
