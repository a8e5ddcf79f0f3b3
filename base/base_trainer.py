import dataclasses
import math
import shlex
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from base.base_data_loader import BaseDataLoader
from utils.config.arguments import is_share
from utils.errors import DataError, Interrupted, RunError
from utils.files import WriteError
from utils.hardware import processes
from utils.hardware.devices import gpus_in_use
from utils.hardware.parallel import parallel_class
from utils.log import log
from utils.run.checkpoint import load_weights
from utils.run.description import describe_run
from utils.run.logs import RunLog
from utils.run.losses import loss_means
from utils.run.monitor import Monitor, RunState
from utils.run.progress import Progress, format_scores, print_summary
from utils.run.resume import prepare_folder
from utils.run.schedule import Schedule
from utils.run.signals import StopRequest


class BaseTrainer:
    """Owns the run: when to validate, save and stop, and how to carry on. A subclass owns the step."""

    def __init__(
        self,
        model: nn.Module,
        criterion: Callable[..., Any],
        metric_ftns: list[Any],
        optimizer: torch.optim.Optimizer,
        config: Any,
        device: torch.device | None = None,
        data_loader: BaseDataLoader | None = None,
        lr_scheduler: Any = None,
        scaler: torch.amp.GradScaler | None = None,
        score_names: list[str] | None = None,
    ) -> None:
        self.config, self.settings, self.logger = config, config.settings, config.get_logger("trainer")
        self.criterion, self.metric_ftns, self.optimizer = criterion, list(metric_ftns), optimizer
        self.data_loader, self.lr_scheduler = data_loader, lr_scheduler
        self.device = torch.device(device or next(model.parameters()).device)
        self.scaler = scaler or torch.amp.GradScaler(enabled=False)
        self.own_loop = data_loader is None  # see _train_epoch
        self.steps_per_epoch = 1 if data_loader is None else len(data_loader)
        if not self.steps_per_epoch:
            raise DataError("There are no training examples.")
        self.total_steps = self.settings.total_steps(self.steps_per_epoch)
        self.monitor = Monitor(self.settings.monitor, score_names)
        self.schedule = Schedule(lr_scheduler, optimizer, config["lr_scheduler"], self.total_steps)
        self.plateau_score = self.monitor.score_for(self.schedule.watches)

        gpus = model.device_ids if isinstance(model, nn.DataParallel) else gpus_in_use(config["n_gpu"], self.device)
        self.model = model.module if isinstance(model, nn.DataParallel) else model
        self.descriptions = describe_run(self.model, data_loader, config.checkpoint)
        checkpoint = config.checkpoint
        if checkpoint:
            load_weights(self.model, checkpoint)
        self.parallel = parallel_class(self.settings.strategy)(self.model, optimizer, self.device, gpus, self.settings)
        self.state, self.stop = RunState(), StopRequest()
        self.validated_at = checkpoint.get("scores_step") if checkpoint else None
        if checkpoint:
            self.state = RunState(**checkpoint["progress"])
            self.parallel.load_optimizer_state(checkpoint["optimizer"])
            self.schedule.load_state_dict(checkpoint["lr_scheduler"], "optimizer.args.lr" in config.changes)
            if checkpoint["scaler"]:
                self.scaler.load_state_dict(checkpoint["scaler"])

    def _train_epoch(self, epoch: int) -> dict[str, float] | None:
        """Take the epoch's remaining steps, calling `_end_step` after each.

        A subclass that passes no data loader instead returns the epoch's scores: each epoch then counts as a step.
        """
        raise NotImplementedError

    def _evaluate(self, split: str) -> dict[str, float]:
        """The scores on "val" or "test", with that prefix."""
        return self.state.scores if self.own_loop else {}

    @property
    def finished(self) -> bool:
        state, settings = self.state, self.settings
        last_epoch = settings.epochs and (state.epoch, state.epoch_step) >= (settings.epochs, self.steps_per_epoch)
        return bool(last_epoch or state.step >= (settings.max_steps or math.inf) or self.out_of_patience)

    @property
    def out_of_patience(self) -> bool:
        return 0 < (self.settings.early_stop or 0) <= self.state.stale

    def train(self) -> None:
        state = self.state
        with self.config, self.stop:
            done = state.settled and self.finished
            if not processes.on_main(lambda: prepare_folder(self.config.run, self.config.found, self.settings, done)):
                state.best, state.best_step, state.stale = None, None, 0
            if done:
                return print_summary(self, already=True)
            self.descriptions |= self.config.start_run()
            self.writer = RunLog(self.config.save_dir, self.config.config, self.config.run.info)
            self.progress = Progress(state.step, self.total_steps)
            self.saved_at = self.step_started = time.monotonic()
            try:
                if not state.settled:
                    self._settle()
                while not self.finished:
                    if state.epoch_step >= self.steps_per_epoch:
                        state.epoch, state.epoch_step = state.epoch + 1, 0
                    scores = self._train_epoch(state.epoch)
                    if self.own_loop:
                        state.scores = {name: float(value) for name, value in (scores or {}).items()}
                        self.monitor = Monitor(self.settings.monitor, list(state.scores))
                        self._end_step({}, {})
            except WriteError as error:
                raise WriteError(f"{error} {self._last_good()}") from None
            finally:
                self.progress.close(self.device)
                self.writer.close(failed=not self.finished)
            print_summary(self)

    def _end_step(self, sums: dict[str, float], counts: dict[str, float], tokens: float = 0, **logged: float) -> None:
        """Record a step, with no `sums` if it was skipped, and do whatever is due after it."""
        state, settings = self.state, self.settings
        self.config.run.is_unused = False
        state.step, state.epoch_step, state.settled = state.step + 1, state.epoch_step + 1, False
        if sums:
            state.add_loss(sums, counts)
        loss = loss_means(sums, counts)["loss"] if sums else math.nan
        self.progress.advance(state.epoch, loss, tokens, time.monotonic() - self.step_started)
        due = self._due(settings.log_every) or self._due(1.0) or self.finished
        if due and (losses := state.take_loss("log")):
            self._write(losses | logged)
            self.progress.line(state.epoch, losses | logged)
        overdue = time.monotonic() - self.saved_at >= 60 * (settings.save_minutes or math.inf)
        signal, save_now = processes.largest(self.stop.number, overdue)
        if signal:
            self._save_and_stop(signal)
        if save_now:
            self._save_checkpoint()
        self._settle()
        self.step_started = time.monotonic()

    def _due(self, every: float | None) -> bool:
        """Whether this step completes `every` steps, or that fraction of an epoch."""
        if not every:
            return False
        if not is_share(every):
            return self.state.step % every == 0
        done, span = self.state.epoch_step + 1e-6, every * self.steps_per_epoch  # 1e-6 absorbs rounding in `span`
        return done // span > (done - 1) // span or done > self.steps_per_epoch

    def _epochs_due(self, period: int | None) -> bool:
        return bool(period and self._due(1.0) and self.state.epoch % period == 0)

    def _settle(self) -> None:
        """Validate, test and save, as due. Nothing changes until the scores are in, so it can be done again."""
        state, settings = self.state, self.settings
        validating = self._due(settings.eval_every or 1.0) or self.finished
        testing = self._epochs_due(settings.test_period) or (self.config.debug and self.finished)
        try:
            scores = self._evaluate("val") if validating else {}
            test_scores = self._evaluate("test") if testing else {}
        except Interrupted as stop:
            self._save_and_stop(stop.args[0])
        except Exception:
            if processes.world_size() == 1:  # a faulty metric must not cost the epoch
                self._save_checkpoint()
                log.warning("Evaluation failed. %s", self._last_good())
            raise
        if validating:
            state.scores = state.take_loss("validation") | scores
            self.validated_at = state.step
            self.monitor.update(state)
            if self.plateau_score:
                self.schedule.step("validation", state.scores.get(self.plateau_score, math.nan))
        if self._due(1.0):
            self.schedule.step("epoch")
        is_best = state.best_step == state.step
        if scores or test_scores:
            self._write(scores | test_scores)
            summary = format_scores(scores | test_scores)
            log.info(f"epoch {state.epoch}  step {state.step}  {summary}{'  (best so far)' if is_best else ''}")
        state.settled = True
        if is_best or self.finished or self._due(settings.save_every) or self._epochs_due(settings.save_period):
            self._save_checkpoint()

    def _write(self, values: dict[str, float]) -> None:
        if processes.is_main():
            self.writer.write(self.state.step, self.state.epoch, values)

    def _save_checkpoint(self) -> None:
        state, weights = self.state, self.parallel.model_state()
        trained = (weights[name] for name, p in self.model.named_parameters() if p.requires_grad and name in weights)
        if not all(weight.isfinite().all() for weight in trained):
            raise RunError(f"The weights have overflowed, so they were not saved. Lower --lr. {self._last_good()}")
        checkpoint = {
            "step": state.step,
            "epoch": state.epoch,
            "state_dict": weights,
            **self.descriptions,
            "scores": state.scores,
            "scores_step": self.validated_at,
            "optimizer": self.parallel.optimizer_state(),
            "lr_scheduler": self.schedule.state_dict(),
            "scaler": self.scaler.state_dict(),
            "progress": dataclasses.asdict(state),
        }
        is_best = state.best_step == state.step
        processes.on_main(
            lambda: self.config.run.save(checkpoint | {"logs": self.writer.sizes()}, is_best, self.settings)
        )
        self.saved_at = time.monotonic()

    def _save_and_stop(self, signal: int) -> None:
        self._save_checkpoint()
        resume = f"python train.py -r {shlex.quote(str(self.config.save_dir))}"
        log.warning("Stopped by a signal, with step %d saved. Continue with:\n  %s", self.state.step, resume)
        processes.largest(0)  # torchrun ends the others as soon as one exits, so let that line get out
        raise Interrupted(signal)

    def _last_good(self) -> str:
        steps = self.config.run.steps()
        path = self.config.run.checkpoint_path(steps[0]) if steps else self.config.resume
        return f"The last good checkpoint is {path}." if path else "There is no checkpoint yet."
