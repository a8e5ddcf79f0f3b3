"""The bookkeeping that a training loop calls on. The loop itself is in trainer/trainer.py."""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import SupportsFloat

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from base.base_data_loader import BaseDataLoader, as_loader, held_out_part
from base.base_model import model_hook
from base.checkpoints import Checkpoints
from base.contracts import Batch, Loss, Metric, metric_name
from base.experiment import Experiment
from base.holding_out import RunHistory
from base.stateful import StatefulParts
from base.step.memory import as_settings, fit_to_hardware, halve_eval_batches, halved_limits
from base.step.parameters import TrainedParameters
from base.step.rollback import Rollback
from base.weights import load_weights
from utils import shell
from utils.config.paths import differences
from utils.errors import ConfigError, DataError, Diverged, Interrupted, RunError, format_names, is_out_of_memory
from utils.files import WriteError
from utils.hardware.devices import autocast, gpus_in_use, kernel_settings, leave_fp16, precision_of
from utils.hardware.parallel import parallel_class
from utils.hardware.processes import all_reduce_max, is_main, rank, run_on_rank_zero, world_size
from utils.isolation import isolated
from utils.log import log
from utils.options import has_option, load_option
from utils.run.intervals import Intervals
from utils.run.logs import RunLog, as_numbers
from utils.run.monitor import Monitor
from utils.run.progress import Progress, format_scores, print_result
from utils.run.schedule import LRSchedule
from utils.run.signals import StopRequest
from utils.run.state import EmptyMean, RunState, StepLoss
from utils.seeding import derive_seed, seed_everything

MAX_BAD_STEPS = 5  # non-finite steps in a row before the run gives up


class BaseTrainer:
    test_metrics: Sequence[Metric] = ()  # test.py's own, which are only tried out here
    writer: RunLog  # once training has started
    progress: Progress
    monitor: Monitor

    @classmethod
    def prepare_loader(cls, config: Experiment, loader: Iterable[Batch], device: torch.device) -> Iterable[Batch]:
        """For a subclass that trainer.type names: return the loader to train on, before the scheduler counts it."""
        return loader

    def __init__(
        self,
        model: nn.Module,
        criterion: Loss,
        metric_ftns: Sequence[Metric],
        optimizer: Optimizer,
        config: Experiment,
        device: torch.device | None = None,
        data_loader: Iterable[Batch] | None = None,
        lr_scheduler: LRScheduler | None = None,
        scaler: torch.amp.GradScaler | None = None,
        score_names: list[str] | None = None,
    ) -> None:
        config.open_run()
        self.config = config
        self.settings = config.settings
        self.logger = config.get_logger("trainer")
        self.criterion = criterion
        self.metric_ftns = list(metric_ftns)
        self.score_names = score_names  # those that trainer.monitor may watch
        self.optimizer = optimizer
        self.optimizers = [optimizer]
        self.lr_scheduler = lr_scheduler
        self.device = torch.device(device or next(model.parameters()).device)
        self.autocast = autocast(self.device, self.settings.precision)
        self.scaler = scaler or torch.amp.GradScaler(self.device.type, enabled=precision_of(self.autocast) == "fp16")

        # With no loader, a subclass runs whole epochs, and each counts as one step.
        self.data_loader = as_loader(
            BaseDataLoader(np.zeros(1), 1) if data_loader is None else data_loader, config["seed"]
        )
        self.data_loader.follow(RunHistory(config.checkpoint))
        self.steps_per_epoch = self._count_steps()
        self.total_steps = self.settings.total_steps(self.steps_per_epoch)

        self.state = RunState()
        self.intervals = Intervals(self.settings, self.state, self.steps_per_epoch)
        self.schedule = LRSchedule(lr_scheduler, optimizer, config["lr_scheduler"], self.total_steps)
        self.stop = StopRequest()
        self.eval_loaders: dict[str, BaseDataLoader] = {}  # under "val" and "test"

        gpus = gpus_in_use(config["n_gpu"], self.device)
        if isinstance(model, nn.DataParallel):
            model, gpus = model.module, model.device_ids
        self.model = model
        if config.checkpoint:  # the other parts are restored when training starts
            load_weights(model, config.checkpoint)
            self.state.load_state_dict(config.checkpoint["progress"])
        if self.state.left_fp16 and self.may_leave_fp16:
            self.use_float32()
        if config.micro_limits_on(self.device.type) != self.state.micro_limits:  # the user has set new ones
            self.state.micro_limits = None
        self.parallel = parallel_class(self.settings.strategy)(model, optimizer, self.device, gpus, self.settings)

        self.stateful = StatefulParts(self.parallel)
        rules = config.group_rules.get(optimizer)
        self.parameters = TrainedParameters(self.parallel, self.optimizers, self.schedule, rules, self.stateful)
        self.stateful["model"] = self.model
        self.stateful["progress"] = self.state
        self.stateful["parameters"] = self.parameters
        self.stateful["optimizer"] = self.optimizer
        self.stateful["lr_scheduler"] = self.schedule
        self.stateful["scaler"] = self.scaler

        self.checkpoints = Checkpoints(config, self.stateful, self.state, model, self.data_loader)
        self._rollback = Rollback(self.parameters, self.stateful)
        self._has_started = False
        self._signal = self._save_is_overdue = 0  # as all processes have agreed, after the last step
        self._unsaved_state = None
        if has_option("statistics"):
            self._unsaved_state = load_option("statistics").watch_subclass(self, runs_whole_epochs=data_loader is None)

    def _count_steps(self) -> int:
        if steps := len(self.data_loader):
            return steps
        raise DataError(
            "There are no training examples, or data_loader.args.drop_last leaves none: they fill no batch."
        )

    def _fit_to_hardware(self) -> None:
        limits = self.state.micro_limits or self.settings.micro_limits_on(self.device.type)
        for loader in (self.data_loader, *self.eval_loaders.values()):
            fit_to_hardware(loader, self.parallel, limits, getattr(self.criterion, "whole_batch", False))

    def set_eval_loaders(self, **loaders: Iterable[Batch] | None) -> None:
        """Take `val` and `test`, either of which may be None, and fit all loaders to the hardware."""
        self.eval_loaders = {}
        for split, given in loaders.items():
            if given is None:
                continue
            loader = as_loader(given, self.config["seed"]).for_evaluation()
            if loader.is_held_out and self.data_loader.held_out is not None:  # `follow` may have chosen others
                loader.sampler = self.data_loader.held_out
            self.eval_loaders[split] = held_out_part(
                loader, self.checkpoints.seen, "validation" if split == "val" else split
            )
            self.checkpoints.note_files(loader)
        self._fit_to_hardware()

        self.score_names = ["loss"]
        validation = self.eval_loaders.get("val")
        if validation is None:
            return
        self.score_names += ["val_loss", *(f"val_{metric_name(metric)}" for metric in self.metric_ftns)]
        self.checkpoints.description["validation_size"] = validation.n_samples

        at_start = self.settings.eval_at_start
        if at_start == "auto":
            at_start = model_hook(self.model, "starts_trained")
        if at_start and not self.config.checkpoint:
            self.state.validated = False

    # Starting and ending

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround the loop: restore `stateful`, open the logs, and save when a signal or an error stops the run."""
        with isolated(), self.config, self.stop, kernel_settings(self.autocast, self.settings.deterministic):
            self.check_setup()
            if not self._has_started:
                self._restore()

            run = self.checkpoints.run
            was_finished = self.finished and self.state.validated
            if was_finished:
                yield
            else:
                workers = (
                    load_option("fast_paths").keeping_workers if has_option("fast_paths") else contextlib.nullcontext
                )
                with self._logging(), self._saving_on_failure(), workers():
                    yield
            print_result(self.intervals, self.monitor.name, run, self.config.resume, was_finished)

    def check_setup(self) -> None:
        """Refuse what would otherwise fail later, or be lost. A subclass's constructor has run by now."""
        if changed := differences(self.checkpoints.description["config"], self.config.config):
            raise ConfigError(f"{format_names(changed)} changed after the trainer was built. Build it again.")
        if self.settings.teacher and "teacher" not in self.stateful:
            raise ConfigError("trainer.teacher needs config.trainer_class(Trainer), with no trainer.type.")
        run_on_rank_zero(lambda: self.checkpoints.run.claim(self.checkpoints.known_steps))

        self.monitor = Monitor(self.settings.monitor, self.score_names)
        self.monitor.score_for(self.schedule.plateau_mode)  # which refuses a mode that it cannot serve
        if has_option("statistics"):
            load_option("statistics").check_trainer(self)
        if self.settings.early_stop and self.score_names and not self.monitor.name:
            log.info("trainer.early_stop has no effect, as nothing is monitored.")
        self.stateful.check(self.optimizers)

    def _restore(self) -> None:
        self.parameters.start()
        if checkpoint := self.config.checkpoint:
            if "optimizer.args.lr" in self.config.changes:
                self.schedule.check_lr_has_effect(checkpoint["lr_scheduler"])
            self.stateful.restore(checkpoint, done=("model", "progress"))
            if checkpoint["lr_scheduler"].get("owes_epoch_step") and self.intervals.epoch_ended:
                self.schedule.step("epoch")

        finished = self.finished and self.state.validated
        self.checkpoints.prepare_folder(self.config.source, finished)
        if checkpoint and not finished and self.checkpoints.validates_on_other_data(checkpoint):
            self.checkpoints.set_best_aside()
            self.schedule.forget_best()
        if self._unsaved_state:
            self._unsaved_state.start()
        self._has_started = True

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        run = self.checkpoints.run
        run_on_rank_zero(lambda: run.record_start(self.config.config, self.state.step))
        self.config.release_checkpoints()
        self.config.log_destination.file = run.path / "train.log"

        trainable = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        log.info(
            f"Training {trainable:,} parameters for {self.total_steps} steps ({self.steps_per_epoch} an epoch) "
            f"on {self.device.type} in {precision_of(self.autocast)}, with {world_size()} process(es)."
        )
        self.writer = RunLog(run.path, self.config.config, run.info, self.state.step)
        self.progress = Progress(self.state.step, self.total_steps)
        try:
            yield
        except WriteError as error:
            raise WriteError(f"{error} {self.checkpoints.last_good()}") from None
        finally:
            self.progress.close(self.device)
            self.writer.close(failed=not self.finished)

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        # An earlier call may have ended in the middle of a step or a save.
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self._signal = 0
        self.checkpoints.is_saving = False
        self.checkpoints.saved_at = time.monotonic()
        try:
            yield
        except Interrupted:
            self._save_before_stopping()
            raise
        except (WriteError, Diverged):
            raise
        except BaseException as error:
            is_at_whole_step = self._rollback.undo()
            if isinstance(error, Exception) and self.state.step > 0:
                self._save_after_failure(is_at_whole_step)
            raise

    def _save_before_stopping(self) -> None:
        if all_reduce_max(self._rollback.weights_have_changed())[0]:
            problem = "The weights were swapped for a validation and not put back, so they were not saved"
            log.warning("%s. Put them back in a `finally` clause. %s", problem, self.checkpoints.last_good())
            return
        if self.checkpoints.has_unsaved_work:
            self.save_checkpoint()
        command = f"python train.py -r {shell.quote(self.checkpoints.run.path)}"
        log.warning("Stopped by a signal, with step %d saved. Continue with:\n  %s", self.state.step, command)
        all_reduce_max(0)  # torchrun ends the others as soon as one exits, so let that line get out

    def _save_after_failure(self, is_at_whole_step: bool) -> None:
        """The other processes may be waiting or gone, so rank 0 saves alone, which it cannot if they hold shards."""
        is_whole = is_at_whole_step and (self._rollback.sees_steps or self.validation_is_due())
        if is_whole and self.checkpoints.has_unsaved_work and is_main() and not self.parallel.is_sharded:
            with contextlib.suppress(RunError):  # the first error is the one to report
                self.checkpoints.save(self.writer, alone=True)
        log.warning("Training failed after step %d. %s", self.state.step, self.checkpoints.last_good())

    def retry_if_out_of_memory(self, run: Callable[[], None]) -> None:
        """Call `run`. If memory runs out, go back to the last whole step, halve the micro-batches and call it again."""
        while True:
            try:
                return run()
            except Exception as error:
                if not is_out_of_memory(error) or self.checkpoints.is_saving:  # smaller batches are no help to a save
                    raise
            # Only now is the error gone, and with it the tensors that its traceback held.
            self._lower_micro_batches()
            gc.collect()

    def _lower_micro_batches(self) -> None:
        problem = f"Out of memory after step {self.state.step}"
        limits = halved_limits(self.data_loader)
        if limits and (world_size() > 1 or not self._rollback.undo()):  # the others are mid-step, or the weights are
            raise RunError(f"{problem}. Resume with {as_settings(limits)}. {self.checkpoints.last_good()}")

        if self.validation_is_due() and any(list(map(halve_eval_batches, self.eval_loaders.values()))):
            log.warning("%s. Validating again, in batches of half the size.", problem)
        elif limits:
            self.state.micro_limits = limits
            self._fit_to_hardware()
            log.warning("%s. Going on with %s, which gives the same gradient.", problem, as_settings(limits))
        elif world_size() == 1 and self._rollback.undo() and self.parallel.start_checkpointing():
            log.warning("%s. Going on with trainer.gradient_checkpointing, which gives the same gradient.", problem)
        else:
            raise RunError(
                f"{problem}, and the batch cannot be cut any smaller. "
                "Try trainer.gradient_checkpointing, shorter texts or a smaller model."
            )

    @property
    def finished(self) -> bool:
        return self.intervals.finished

    def epochs(self) -> Iterator[int]:
        """Yield the epochs, from 1. A resumed run gets the one that it was in again, even if that has no steps left."""
        while not self.finished:
            seed_everything(derive_seed(self.config["seed"], "epoch", self.state.epoch))
            self.progress.start_clock()
            yield self.state.epoch
            if not self.finished:
                self.state.epoch += 1
                self.state.epoch_step = 0

    # Around a step

    def start_step(self) -> None:
        """Seed the global generators from the step and the process, which is why none needs saving."""
        seed_everything(derive_seed(self.config["seed"], "step", self.state.step, rank()))
        if self.state.step == 0 and self.config.fitted_head == "shrink":  # see model/head_fit.py
            self.model.shrink_head()  # type: ignore[operator]
        self.parallel.sync_buffers(self._rollback.buffers.names)
        self._rollback.start_step()

    @property
    def may_leave_fp16(self) -> bool:
        return self.settings.precision == "auto" and precision_of(self.autocast) == "fp16"

    def use_float32(self) -> None:
        """Leave fp16 for the rest of the run. The scaler stays on, which in float32 changes nothing."""
        self.autocast = leave_fp16(self.device)
        self.state.left_fp16 = True

    def step_is_finite(self, loss: SupportsFloat, grad_norm: SupportsFloat) -> bool:
        """Return whether to update the weights. If not, the step is reported, and leaves no trace."""
        loss_is_finite = math.isfinite(loss)
        if loss_is_finite and math.isfinite(grad_norm):
            self.state.bad_steps = 0
            return True
        if loss_is_finite and self.scaler.get_scale() > 1:  # fp16 overflowed, and the scale will drop
            return False

        self._rollback.buffers.restore()  # batch norm has already taken the bad values in
        if not loss_is_finite and self.may_leave_fp16:
            self.use_float32()
        self.state.bad_steps += 1
        culprit = "gradient" if loss_is_finite else "loss"
        log.warning("Step %d was skipped: its %s is not finite.", self.state.step + 1, culprit)
        if self.state.bad_steps >= MAX_BAD_STEPS:
            raise Diverged(
                f"The {culprit} was not finite for {self.state.bad_steps} steps in a row. Lower the learning rate "
                "(--lr), set trainer.max_grad_norm, use trainer.precision bf16 or fp32, or look for NaN in the data. "
                + self.checkpoints.last_good()
            )
        return False

    def record(self, values: Mapping[str, SupportsFloat]) -> None:
        """Count a step, and log it if that is due: the loss as a mean since the last time, and the rest as it is."""
        numbers = as_numbers(values)
        if clashes := numbers.keys() & {"step", "epoch"}:
            raise ConfigError(f"Cannot log a value called {format_names(clashes)}: every line of the log has its own.")
        mean_loss = numbers.pop("loss", math.nan)
        loss = values.get("loss")
        if not isinstance(loss, StepLoss):
            loss = StepLoss({"loss": 1}, torch.tensor([mean_loss], dtype=torch.float64))

        self._rollback.begin_change()
        self.checkpoints.run.is_unused = False
        self.state.count_step(loss, numbers)
        if self.intervals.epoch_ended:
            self.schedule.step("epoch")

        self.progress.advance(self.state.epoch, mean_loss, loss.tokens)
        if self.intervals.log_is_due() and (losses := self.state.take_loss("log")):
            self.writer.write(self.state.step, self.state.epoch, losses | self.state.unlogged)
            self.progress.line(self.state.epoch, losses | self.state.unlogged)
            self.state.unlogged = {}
        self._rollback.end_change(watch_weights=self.validation_is_due())

        # Signals and clocks differ between processes, which must all act together.
        self._signal, self._save_is_overdue = all_reduce_max(self.stop.number, self.checkpoints.is_overdue)

    def stop_if_signalled(self) -> None:
        """Ctrl-C and SIGTERM take effect here, between two steps."""
        if self._signal:
            raise Interrupted(self._signal)
        self.progress.start_clock()

    # Validating

    def _scheduled_splits(self) -> list[str]:
        is_due = {
            "val": self.intervals.validation_is_due(),
            "test": self.intervals.test_is_due() or (self.config.debug and self.finished),
        }
        return [split for split in is_due if is_due[split]]

    def validation_is_due(self) -> bool:
        """Not if the run is about to stop, as it will validate when it resumes."""
        return not self._signal and not self.state.validated and bool(self._scheduled_splits())

    def splits_due(self) -> list[str]:
        """Return the splits that are due for validation and have data."""
        return [split for split in self._scheduled_splits() if split in self.eval_loaders]

    def record_scores(self, scores: Mapping[str, SupportsFloat]) -> None:
        """Log a validation, and let it choose the best, count towards early_stop and step a plateau scheduler."""
        numbers = as_numbers(scores)
        self._rollback.begin_change()
        if self.intervals.validation_is_due():
            validation = {name: value for name, value in numbers.items() if not name.startswith("test_")}
            self.state.scores = self.state.take_loss("validation") | validation
            self.checkpoints.description["scores_step"] = self.state.step
            self.monitor.update(self.state, has_val_loss=not isinstance(scores.get("val_loss"), EmptyMean))
            name = self.monitor.score_for(self.schedule.plateau_mode)
            if name and self.state.step > 0:
                self.schedule.step("validation", self.state.scores.get(name, math.nan))
        self.state.validated = True
        self._rollback.end_change()

        if numbers:
            self.writer.write(self.state.step, self.state.epoch, numbers)
            best = "  (best so far)" if self.state.best_step == self.state.step else ""
            log.info("%s", f"epoch {self.state.epoch}  step {self.state.step}  {format_scores(numbers)}{best}")

    # Saving

    def checkpoint_is_due(self) -> bool:
        return bool(self._save_is_overdue) or self.intervals.checkpoint_is_due()

    def save_checkpoint(self) -> None:
        """Write everything in `stateful`. Every process must call it."""
        self.checkpoints.save(self.writer)
        self._save_is_overdue = 0
        if self._unsaved_state:
            self._unsaved_state.warn()

    # For a subclass in the style of victoresque/pytorch-template. Trainer uses neither of these.

    def _train_epoch(self, epoch: int) -> Mapping[str, SupportsFloat] | None:
        """Train for a whole epoch, and return its scores."""
        raise NotImplementedError

    def train(self) -> None:
        """Treat each call of `_train_epoch` as one step."""
        with self.running():
            if self.validation_is_due():  # the run was stopped after an epoch whose scores it had yet to record
                self.record_scores(self.state.scores)
                self.save_checkpoint()
            for epoch in self.epochs():
                if not self.intervals.epoch_ended:
                    scores = as_numbers(self._train_epoch(epoch) or {})
                    self.monitor = Monitor(self.settings.monitor, list(scores))
                    self.record({})
                    self.record_scores(scores)
                    if self.checkpoint_is_due():
                        self.save_checkpoint()
                    self.stop_if_signalled()
