import contextlib
import copy
import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import SupportsFloat

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from base.advice import warn_about_monitor, warn_about_schedule
from base.base_data_loader import BaseDataLoader
from base.contracts import Batch, Loss, Metric, metric_name
from base.memory import as_settings, fit_to_hardware, halve_eval_batches, halved_limits
from base.parameters import TrainedParameters
from base.plain_loader import as_loader
from base.rollback import Rollback
from base.stateful import StatefulParts
from base.unsaved import UnsavedStateCheck
from base.workers import keeping_workers
from utils import shell
from utils.compat import keeps_old_names
from utils.config.read import differences
from utils.config.trained_part import leave_out_base
from utils.config.weights import load_weights
from utils.errors import ConfigError, DataError, Diverged, Interrupted, RunError, UserError, is_out_of_memory, listing
from utils.files import WriteError
from utils.hardware.devices import autocast, gpus_in_use, kernel_settings, leave_fp16, precision_of
from utils.hardware.processes import all_reduce_max, is_main, rank, run_on_rank_zero, world_size
from utils.hardware.strategy import parallel_class
from utils.isolation import isolated
from utils.log import log
from utils.run.description import describe_run, validates_on_other_data
from utils.run.experiment import Experiment
from utils.run.logs import RunLog, as_numbers
from utils.run.monitor import Monitor
from utils.run.progress import Progress, format_scores, print_result
from utils.run.resume import prepare_folder
from utils.run.schedule import Schedule
from utils.run.signals import StopRequest
from utils.run.state import EmptyMean, RunState, StepLoss
from utils.run.timetable import Timetable
from utils.seeding import derive_seed, seed_everything
from utils.types import Checkpoint

MAX_BAD_STEPS = 5  # non-finite steps in a row before the run gives up


@keeps_old_names
class BaseTrainer:
    """The bookkeeping that a training loop calls on. The loop itself is in trainer/trainer.py."""

    eval_loaders: Mapping[str, BaseDataLoader] = {}  # under "val" and "test"
    test_metrics: Sequence[Metric] = ()  # test.py's own, which are only tried out here
    writer: RunLog  # once training has started
    progress: Progress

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
        self.own_loop = data_loader is None
        self.steps_per_epoch = 1
        self._redrawn_rows: object = None
        if data_loader is not None:
            self.data_loader = as_loader(data_loader, config["seed"])
            self._keep_held_out_rows()
            self.steps_per_epoch = self._count_steps()
        self.total_steps = self.settings.total_steps(self.steps_per_epoch)
        self.state = RunState()
        self.timetable = Timetable(self.settings, self.state, self.steps_per_epoch)
        self.schedule = Schedule(lr_scheduler, optimizer, config["lr_scheduler"], self.total_steps)
        self.monitor = Monitor(self.settings.monitor, score_names)
        self.stop = StopRequest()

        gpus = gpus_in_use(config["n_gpu"], self.device)
        if isinstance(model, nn.DataParallel):
            gpus = model.device_ids
            model = model.module
        self.model = model
        self._descriptions = describe_run(model, getattr(self, "data_loader", None), config.checkpoint)
        self._validated_at: int | None = None
        self._saved = 0, True  # the step of the last save, and whether it had been validated
        if config.checkpoint:  # the other parts are restored when training starts
            load_weights(model, config.checkpoint)
            self.state.load_state_dict(config.checkpoint["progress"])
            self._validated_at = config.checkpoint.get("scores_step")
            self._saved = self.state.step, self.state.validated
        if self.state.left_fp16 and self.may_leave_fp16:
            self.use_float32()
        limits = self.settings.micro_limits_on(self.device.type)
        if config.micro_limits_on(self.device.type) == limits:  # which are new, if the run had lowered the old ones
            self.state.micro_limits = None
        self.parallel = parallel_class(self.settings.strategy)(model, optimizer, self.device, gpus, self.settings)
        if not self.own_loop:
            self._fit_to_hardware()

        self.stateful = StatefulParts(self.parallel)
        rules = config.group_rules.get(optimizer)
        self.parameters = TrainedParameters(self.parallel, self.optimizers, self.schedule, rules, self.stateful)
        self.stateful["model"] = self.model
        self.stateful["progress"] = self.state
        self.stateful["parameters"] = self.parameters
        self.stateful["optimizer"] = self.optimizer
        self.stateful["lr_scheduler"] = self.schedule
        self.stateful["scaler"] = self.scaler

        self._run = config.run
        self._built_with = copy.deepcopy(config.config)
        self._known_steps = run_on_rank_zero(self._run.steps)  # of the checkpoints in the folder
        self._had_record = bool(self._run.info)
        self._rollback = Rollback(self.parameters, self.stateful)
        self._takes_steps = False  # through start_step, so that it is known where one begins
        self._has_started = False
        self._save_is_overdue = False
        self._is_saving = False
        self._signal = 0
        self._saved_at = self._step_started = time.monotonic()
        self._unsaved_state = UnsavedStateCheck(vars(self), self.stateful)

    def _count_steps(self) -> int:
        loader = self.data_loader
        steps = len(loader)
        if not steps and loader.n_samples:
            problem = f"the {loader.n_samples} training examples do not fill one batch of {loader.batch_size}"
            raise ConfigError(f"data_loader.args.drop_last leaves nothing: {problem}.")
        if not steps:
            raise DataError("There are no training examples.")
        return steps

    def _keep_held_out_rows(self) -> None:
        """A loader that was not built by init_obj has drawn its own, knowing nothing of the checkpoint."""
        loader = self.data_loader
        if self.config.checkpoint and loader.held_out is not None and not loader.follows_checkpoint:
            self._redrawn_rows = loader.held_out
            loader.hold_out_rows(self.config.checkpoint)
            loader.limit_training_rows()

    def _fit_to_hardware(self) -> None:
        limits = self.settings.micro_limits_on(self.device.type)
        if self.state.micro_limits:
            limits = self.state.micro_limits[0], self.state.micro_limits[1]
        for loader in (self.data_loader, *self.eval_loaders.values()):
            fit_to_hardware(loader, self.parallel, limits, getattr(self.criterion, "whole_batch", False))

    def set_eval_loaders(self, **loaders: Iterable[Batch] | None) -> None:
        """`val` and `test`, either of which may be None."""
        self.eval_loaders = {
            split: as_loader(loader, self.config["seed"]).for_evaluation()
            for split, loader in loaders.items()
            if loader is not None
        }
        self._fit_to_hardware()
        self.score_names = ["loss"]
        validation = self.eval_loaders.get("val")
        if validation is None:
            return
        self.score_names += ["val_loss", *(f"val_{metric_name(metric)}" for metric in self.metric_ftns)]
        if validation.sampler is self._redrawn_rows and self.data_loader.held_out is not None:
            validation.sampler = self.data_loader.held_out
        self._descriptions["validation_size"] = validation.n_samples

        at_start = self.settings.eval_at_start
        if at_start == "auto":
            at_start = getattr(self.model, "starts_trained", False)
        if at_start and not self.config.checkpoint:
            self.state.validated = False

    # Starting and ending

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the loop. It restores `stateful`, opens the logs, and saves when a signal stops the run."""
        with isolated(), self.config, self.stop, kernel_settings(self.autocast, self.settings.deterministic):
            self.check_setup()
            if not self._has_started:
                self._restore()
            already_finished = self.finished and self.state.validated
            self._prepare_folder(already_finished)
            if already_finished:
                yield
            else:
                with self._logging(), keeping_workers():
                    yield
            print_result(self.timetable, self.monitor.name, self._run, self.config.resume, already_finished)

    def check_setup(self) -> None:
        if changed := differences(self._built_with, self.config.config):
            raise ConfigError(f"{listing(changed)} changed after the trainer was built. Build it again.")
        if self.settings.teacher and "teacher" not in self.stateful:
            raise ConfigError("trainer.teacher needs Trainer(..., distillation=Distillation(...)), as in train.py.")
        run_on_rank_zero(self._claim_folder)
        self.monitor = Monitor(self.settings.monitor, self.score_names)
        self.monitor.score_for(self.schedule.plateau_mode)  # which refuses a mode that it cannot serve
        self.stateful.check()
        if self.score_names:
            warn_about_monitor(self.monitor, self.settings)
        if not self.config.debug:
            warn_about_schedule(self.schedule, self.total_steps)
        for optimizer in self.optimizers:
            if not any(optimizer is part for part in self.stateful.values()):
                raise ConfigError('An optimizer in self.optimizers must be saved too: self.stateful["name"] = it.')
        for name, part in self.stateful.items():
            if isinstance(part, Optimizer) and part not in self.optimizers:
                log.warning(
                    'stateful["%s"] is not in self.optimizers, so the loop neither unscales nor steps it.', name
                )

    def _claim_folder(self) -> None:
        """A notebook may hold several trainers, of which only the latest knows what is in the folder."""
        was_removed = self._had_record and not self._run.info
        if self.config.run is not self._run or self._run.steps() != self._known_steps or was_removed:
            raise UserError(f"{self._run.path} is no longer as this trainer left it. Build the trainer again.")
        self._run.lock()

    def _restore(self) -> None:
        self.parameters.start()
        if checkpoint := self.config.checkpoint:
            if "optimizer.args.lr" in self.config.changes:
                self.schedule.check_lr_has_effect(checkpoint["lr_scheduler"])
            self.stateful.restore(checkpoint, done=("model", "progress"))
            if checkpoint["lr_scheduler"].get("owes_epoch_step") and self.timetable.epoch_ended:
                self.schedule.step("epoch")
        self._unsaved_state.start()
        self._has_started = True

    def _prepare_folder(self, finished: bool) -> None:
        if not run_on_rank_zero(lambda: prepare_folder(self._run, self.config.found, self.settings, finished)):
            self.state.forget_best()
        if not finished and validates_on_other_data(self._descriptions, self.config.checkpoint):
            self._start_best_afresh()
        self._known_steps = run_on_rank_zero(self._run.steps)

    def _start_best_afresh(self) -> None:
        if (step := self.state.best_step) is not None:
            run_on_rank_zero(lambda: self._run.set_best_aside(step))
            log.warning(
                "The validation data has changed, so new scores cannot be compared with the old. The search for the "
                f"best starts again, and the best so far is kept as earlier-best-step{step}.pth."
            )
        self.state.forget_best()
        self.schedule.forget_best()

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        self._descriptions |= self.config.start_run(self.state.step)
        trainable = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        log.info(
            f"Training {trainable:,} parameters for {self.total_steps} steps ({self.steps_per_epoch} an epoch) "
            f"on {self.device.type} in {precision_of(self.autocast)}, with {world_size()} process(es)."
        )
        for optimizer in self.optimizers:
            optimizer.zero_grad()  # an earlier call may have ended in the middle of a step
        self.writer = RunLog(self._run.path, self.config.config, self._run.info, self.state.step)
        self.progress = Progress(self.state.step, self.total_steps)
        self._saved_at = time.monotonic()
        self._signal = 0
        self._is_saving = False
        try:
            try:
                yield
            except Interrupted:
                self._save_before_stopping()
                raise
            except (WriteError, Diverged):
                raise
            except BaseException as error:
                is_at_whole_step = self._rollback.undo()
                if isinstance(error, Exception):
                    self._save_after_failure(is_at_whole_step)
                raise
        except WriteError as error:
            raise WriteError(f"{error} {self.last_good_checkpoint()}") from None
        finally:
            self.progress.close(self.device)
            self.writer.close(failed=not self.finished)

    def _save_before_stopping(self) -> None:
        if all_reduce_max(self._rollback.weights_have_changed())[0]:
            problem = "The weights were swapped for a validation and not put back, so they were not saved"
            log.warning("%s. Put them back in a `finally` clause. %s", problem, self.last_good_checkpoint())
            return
        if self._saved != (self.state.step, self.state.validated):
            self.save_checkpoint()
        command = f"python train.py -r {shell.quote(self._run.path)}"
        log.warning("Stopped by a signal, with step %d saved. Continue with:\n  %s", self.state.step, command)
        all_reduce_max(0)  # torchrun ends the others as soon as one exits, so let that line get out

    def _save_after_failure(self, is_at_whole_step: bool) -> None:
        """The other processes may be waiting or gone, so rank 0 saves alone, which it cannot if they hold shards."""
        knows_whole_steps = self._takes_steps or self.validation_is_due()
        is_new = self.state.step > 0 and self._saved != (self.state.step, self.state.validated)
        if is_new and is_at_whole_step and knows_whole_steps and is_main() and not self.parallel.is_sharded:
            with contextlib.suppress(RunError):  # the first error is the one to report
                self._write_checkpoint(self._collect_checkpoint())
                self._known_steps = self._run.steps()
        if self.state.step > 0:
            log.warning("Training failed after step %d. %s", self.state.step, self.last_good_checkpoint())

    def retry_if_out_of_memory(self, run: Callable[[], None]) -> None:
        """Call `run`. If memory runs out, go back to the last whole step, halve the micro-batches and call it again."""
        while True:
            try:
                return run()
            except Exception as error:
                if not is_out_of_memory(error) or self._is_saving:  # smaller batches are no help to a save
                    raise
            # Only now is the error gone, and with it the tensors that its traceback held.
            self._lower_micro_batches()

    def _lower_micro_batches(self) -> None:
        problem = f"Out of memory after step {self.state.step}"
        limits = halved_limits(self.data_loader)
        if limits and (world_size() > 1 or not self._rollback.undo()):  # the others are mid-step, or the weights are
            raise RunError(f"{problem}. Resume with {as_settings(limits)}. {self.last_good_checkpoint()}")
        has_smaller_eval = self.validation_is_due() and any(list(map(halve_eval_batches, self.eval_loaders.values())))
        if has_smaller_eval:
            log.warning("%s. Validating again, in batches of half the size.", problem)
        elif limits:
            self.state.micro_limits = list(limits)
            self._fit_to_hardware()
            log.warning("%s. Going on with %s, which gives the same gradient.", problem, as_settings(limits))
        else:
            advice = "Try trainer.gradient_checkpointing, shorter texts or a smaller model"
            raise RunError(f"{problem}, and the batch cannot be cut any smaller. {advice}.")
        gc.collect()

    @property
    def finished(self) -> bool:
        return self.timetable.finished

    def epochs(self) -> Iterator[int]:
        """From 1. A resumed run gets the epoch that it was in again, even if that has no steps left."""
        while not self.finished:
            seed_everything(derive_seed(self.config["seed"], "epoch", self.state.epoch))
            self._step_started = time.monotonic()
            yield self.state.epoch
            if not self.finished:
                self.state.epoch += 1
                self.state.epoch_step = 0

    # Around a step

    def start_step(self) -> None:
        """Seed the global generators from the step and the process, which is why none needs saving."""
        seed_everything(derive_seed(self.config["seed"], "step", self.state.step, rank()))
        self._takes_steps = True
        self.parallel.sync_buffers(self._rollback.buffers.names)
        self._rollback.start_step()

    @property
    def may_leave_fp16(self) -> bool:
        return self.settings.precision == "auto" and precision_of(self.autocast) == "fp16"

    def use_float32(self) -> None:
        """For the rest of the run. The scaler stays on, which in float32 changes nothing."""
        self.autocast = leave_fp16(self.device)
        self.state.left_fp16 = True

    def step_is_finite(self, loss: SupportsFloat, grad_norm: SupportsFloat) -> bool:
        """Whether to update the weights. If not, the step is reported, and leaves no trace."""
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
                + self.last_good_checkpoint()
            )
        return False

    def record(self, values: Mapping[str, SupportsFloat]) -> None:
        """Count a step, and log it if that is due: the loss as a mean since the last time, and the rest as it is."""
        numbers = as_numbers(values)
        if clashes := numbers.keys() & {"step", "epoch"}:
            raise ConfigError(f"Cannot log a value called {listing(clashes)}: every line of the log has its own.")
        self._rollback.begin_change()
        self._run.is_unused = False
        self.state.step += 1
        self.state.epoch_step += 1
        self.state.validated = False
        if self.timetable.epoch_ended:
            self.schedule.step("epoch")

        mean_loss = numbers.pop("loss", math.nan)
        loss = values.get("loss")
        if not isinstance(loss, StepLoss):
            loss = StepLoss({"loss": mean_loss}, {"loss": 1})
        if math.isfinite(mean_loss):
            self.state.add_loss(loss.sums, loss.counts)
        self.state.unlogged |= numbers
        if not math.isfinite(numbers.get("grad_norm", 0)):  # the step was skipped, and has been reported
            del self.state.unlogged["grad_norm"]
        self.progress.advance(self.state.epoch, mean_loss, loss.tokens, time.monotonic() - self._step_started)

        if self.timetable.log_is_due() and (losses := self.state.take_loss("log")):
            self.writer.write(self.state.step, self.state.epoch, losses | self.state.unlogged)
            self.progress.line(self.state.epoch, losses | self.state.unlogged)
            self.state.unlogged = {}

        self._rollback.end_change(watch_weights=self.validation_is_due())

        # Signals and clocks differ between processes, which must all act together.
        minutes = (time.monotonic() - self._saved_at) / 60
        self._signal, overdue = all_reduce_max(self.stop.number, minutes >= (self.settings.save_minutes or math.inf))
        self._save_is_overdue = bool(overdue)

    def stop_if_signalled(self) -> None:
        """Ctrl-C and SIGTERM take effect here, between two steps."""
        if self._signal:
            raise Interrupted(self._signal)
        self._step_started = time.monotonic()

    # Validating

    def _splits_on_timetable(self) -> list[str]:
        splits = []
        if self.timetable.validation_is_due():
            splits.append("val")
        if self.timetable.test_is_due() or (self.config.debug and self.finished):
            splits.append("test")
        return splits

    def validation_is_due(self) -> bool:
        """Not if the run is about to stop, as it will validate when it resumes."""
        return not self._signal and not self.state.validated and bool(self._splits_on_timetable())

    def splits_due(self) -> list[str]:
        """Those that there is data for."""
        return [split for split in self._splits_on_timetable() if split in self.eval_loaders]

    def record_scores(self, scores: Mapping[str, SupportsFloat]) -> None:
        """Log a validation, and let it choose the best, count towards early_stop and step a plateau scheduler."""
        numbers = as_numbers(scores)
        self._rollback.begin_change()
        if self.timetable.validation_is_due():
            validation = {name: value for name, value in numbers.items() if not name.startswith("test_")}
            self.state.scores = self.state.take_loss("validation") | validation
            self._validated_at = self.state.step
            self.monitor.update(self.state, has_val_loss=not isinstance(scores.get("val_loss"), EmptyMean))
            name = self.monitor.score_for(self.schedule.plateau_mode)
            if name and self.state.step > 0:
                self.schedule.step("validation", self.state.scores.get(name, math.nan))
        self.state.validated = True
        self._rollback.end_change()
        if numbers:
            self.writer.write(self.state.step, self.state.epoch, numbers)
            line = f"epoch {self.state.epoch}  step {self.state.step}  {format_scores(numbers)}"
            if self.state.best_step == self.state.step:
                line += "  (best so far)"
            log.info(line)

    # Saving

    def checkpoint_is_due(self) -> bool:
        return self._save_is_overdue or self.timetable.checkpoint_is_due()

    def save_checkpoint(self) -> None:
        """Write everything in `stateful`. Every process must call it."""
        self._is_saving = True
        checkpoint = self._collect_checkpoint()
        run_on_rank_zero(lambda: self._write_checkpoint(checkpoint))
        self._is_saving = False
        self._known_steps = run_on_rank_zero(self._run.steps)
        self._saved = self.state.step, self.state.validated
        self._saved_at = time.monotonic()
        self._save_is_overdue = False
        self._unsaved_state.warn()

    def _collect_checkpoint(self) -> Checkpoint:
        checkpoint = self.stateful.collect() | self._descriptions
        checkpoint |= {
            "step": self.state.step,
            "epoch": self.state.epoch,
            "scores": self.state.scores,
            "scores_step": self._validated_at,
        }
        for name, parameter in self.model.named_parameters():
            weight = checkpoint["state_dict"].get(name)
            if parameter.requires_grad and weight is not None and not weight.isfinite().all():
                advice = f"Lower --lr. {self.last_good_checkpoint()}"
                raise Diverged(f"The weights have overflowed, so they were not saved. {advice}")
        if is_main():
            leave_out_base(checkpoint, self.model)
        return checkpoint

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint["logs"] = self.writer.sizes()
        self._run.save(checkpoint, self.state.best_step == self.state.step, self.settings)

    def last_good_checkpoint(self) -> str:
        """A sentence for an error message."""
        for path in [*self._run.checkpoints(), self.config.resume]:
            if path:
                return f"The last good checkpoint is {path}."
        return "There is no checkpoint yet."

    # For a subclass in the style of victoresque/pytorch-template. Trainer uses none of this.

    def train(self) -> None:
        with self.running():
            self._run_whole_epochs()

    def _run_whole_epochs(self) -> None:
        if self.validation_is_due():
            self._validate_and_save()
        for epoch in self.epochs():
            if self.timetable.epoch_ended:
                continue
            scores = self._train_epoch(epoch)
            if self.own_loop:
                self.state.scores = as_numbers(scores or {})
                self.monitor = Monitor(self.settings.monitor, list(self.state.scores))
                self.record({})
                self._validate_and_save()

    def _train_epoch(self, epoch: int) -> Mapping[str, SupportsFloat] | None:
        """Train for a whole epoch, and return its scores."""
        raise NotImplementedError

    def _evaluate(self, split: str) -> dict[str, float]:
        if self.own_loop:
            return self.state.scores
        return {}

    def _validate_and_save(self) -> None:
        if self.validation_is_due():
            scores: dict[str, float] = {}
            for split in self._splits_on_timetable():
                scores |= self._evaluate(split)
            self.record_scores(scores)
        if self.checkpoint_is_due():
            self.save_checkpoint()
        self.stop_if_signalled()
