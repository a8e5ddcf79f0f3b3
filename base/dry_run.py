"""Trying a few rows through the model, the loss and the metrics, so that a mistake shows before step 1.

It leaves no trace: it takes no optimizer step, and puts back the generators, the buffers and the loss's state.
"""

import contextlib
import copy
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import nn

from base.base_data_loader import BaseDataLoader
from base.base_trainer import BaseTrainer
from base.contracts import Metric, metric_name
from base.evaluation import ComputeLoss, Evaluator, eval_mode
from base.precision import overflows
from base.step.losses import LossFunction
from base.step.rollback import BufferBackup
from utils.errors import ConfigError, RunError, is_out_of_memory, one_line
from utils.hardware.processes import world_size
from utils.log import log
from utils.options import has_option, load_option
from utils.seeding import derive_seed, preserve_generators, seed_everything

ROWS = 4
_PROJECT = Path(__file__).parents[1]


def dry_run(trainer: BaseTrainer, loss_fn: LossFunction, compute_loss: ComputeLoss) -> None:
    checks = load_option("checks") if has_option("checks") else None
    if checks:
        checks.try_scheduler(trainer)
    if not trainer.data_loader.loads_by_index:
        return
    with preserve_generators(), trainer.parallel.whole_model() as model, _restoring(model, loss_fn):
        seed_everything(derive_seed(trainer.config["seed"], "dry run"))
        _try_loss(trainer, model, loss_fn, compute_loss)
        if trainer.may_leave_fp16 and overflows(model, trainer.data_loader, trainer.device, trainer.autocast):
            trainer.use_float32()
        if checks:
            checks.check_added_terms(trainer, model, loss_fn, compute_loss)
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
def as_config_error(subject: str, advice: str) -> Iterator[None]:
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
    with as_config_error("The loader, the model or the loss", "Check that they are of one recipe, and their args."):
        batch = loader.micro_batches(loader.random_batch(), 1, 0, world_size())[0]
        with trainer.autocast, loss_fn.on_a_part(trainer.device, len(batch.indices)):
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
        with as_config_error("loss", advice), _restoring(evaluator.model, evaluator.loss_fn):
            run(few, [], evaluator.loss_fn)

    # All at once first, since generating for each in turn is slow. That is needed only to tell which of them fails.
    with contextlib.suppress(Exception):
        return run(few, evaluator.metrics) if evaluator.metrics else None
    for metric in evaluator.metrics:
        # A precision may divide by zero until the model has learnt to predict a positive.
        with as_config_error(f"metrics: {metric_name(metric)}", advice), contextlib.suppress(ArithmeticError):
            try:
                run(few, [metric])
            except (ValueError, IndexError, AssertionError):  # it may need more rows, or every class
                run(loader, [metric])
