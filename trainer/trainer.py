import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from base import BaseDataLoader, BaseTrainer
from base.batching import MicroBatch, cost_of_a_pass
from base.plain_loader import as_loader
from trainer.evaluation import evaluate, metric_name
from utils.config.optimizer import clip_gradients
from utils.errors import ConfigError, RunError
from utils.hardware import processes
from utils.hardware.devices import autocast, keep_freed_memory, precision_of, set_deterministic
from utils.run.losses import add, loss_counts, loss_sums
from utils.seeding import derive_seed, seed_everything
from utils.tensors import call, to_device

MAX_BAD_STEPS = 5  # non-finite steps in a row before the run gives up


class Trainer(BaseTrainer):
    """The training step. To change how training works, edit it."""

    data_loader: BaseDataLoader

    def __init__(
        self,
        model: nn.Module,
        criterion: Callable[..., Any],
        metrics: list[Any],
        optimizer: torch.optim.Optimizer,
        config: Any,
        device: torch.device,
        data_loader: Any,
        valid_data_loader: Any = None,
        lr_scheduler: Any = None,
        scaler: torch.amp.GradScaler | None = None,
        test_data_loader: Any = None,
    ) -> None:
        settings, device = config.settings, torch.device(device)
        set_deterministic(settings.deterministic)
        if device.type == "cpu":
            keep_freed_memory()
        self.autocast = autocast(device, settings.precision)
        scaler = scaler or torch.amp.GradScaler(device.type, enabled=precision_of(self.autocast) == "fp16")

        data_loader = as_loader(data_loader, config["seed"])
        given = {"val": valid_data_loader, "test": test_data_loader}
        self.eval_loaders = {
            split: as_loader(loader, config["seed"]).for_evaluation()
            for split, loader in given.items()
            if loader is not None
        }
        if settings.micro_batch_tokens and data_loader.lengths is None:
            raise ConfigError("trainer.micro_batch_tokens needs a data set with `lengths`. Use micro_batch_size.")
        for loader in (data_loader, *self.eval_loaders.values()):
            loader.micro_limits = settings.micro_limits
            loader.pin_memory = device.type == "cuda"

        validated = ["loss", *map(metric_name, metrics)] if "val" in self.eval_loaders else []
        names = ["loss", *(f"val_{name}" for name in validated)]
        super().__init__(model, criterion, metrics, optimizer, config, device, data_loader, lr_scheduler, scaler, names)
        data_loader.fill_up = self.parallel.needs_equal_micro_batches
        usual = None if data_loader.fill_up else cost_of_a_pass(self.model, device)  # FSDP communicates in each pass
        data_loader.micro_padding = usual if settings.micro_batch_padding == "auto" else settings.micro_batch_padding
        saved = self.model.state_dict().keys()
        self.statistics = [buffer for name, buffer in self.model.named_buffers() if name in saved]
        self.logger.info(
            f"Training {sum(p.numel() for p in self.model.parameters() if p.requires_grad):,} parameters "
            f"for {self.total_steps} steps ({self.steps_per_epoch} an epoch) on {device.type} "
            f"in {precision_of(self.autocast)}, with {processes.world_size()} process(es)."
        )

    def _train_epoch(self, epoch: int) -> None:
        self.model.train()
        steps: Any = self.data_loader.steps(epoch, self.state.epoch_step)
        with contextlib.closing(steps):  # dismisses the workers, however the loop ends
            for micro_batches in steps:
                self._train_step(micro_batches)
                if self.finished:
                    break

    def _train_step(self, micro_batches: list[MicroBatch]) -> None:
        """One optimizer step, on this process's share of the batch."""
        seed_everything(derive_seed(self.config["seed"], "step", self.state.step, processes.rank()))
        statistics = [buffer.clone() for buffer in self.statistics]

        # Counting over the whole batch first makes the gradient the same however the batch is cut.
        counts = add(
            {name: batch.weight * count for name, count in loss_counts(self.criterion, batch.target).items()}
            for batch in micro_batches
        )
        counts = processes.add_up(counts)

        sums: list[dict[str, Tensor]] = []
        for batch in micro_batches:
            data, target = to_device((batch.data, batch.target), self.device)
            with self.parallel.sync(last=batch is micro_batches[-1]):
                with self.autocast:
                    parts = loss_sums(self.criterion, call(self.parallel.module, data), target)
                loss = sum(part * (batch.weight / counts[name] if counts[name] else 0) for name, part in parts.items())
                # The processes' gradients are averaged, and ours are already shares of one mean.
                self.scaler.scale(torch.as_tensor(loss) * processes.world_size()).backward()
            sums.append({name: batch.weight * part.detach() for name, part in parts.items()})

        self.scaler.unscale_(self.optimizer)
        norm = float(clip_gradients(self.model.parameters(), self.settings.max_grad_norm))  # waits for the device
        totals = processes.add_up({name: float(total) for name, total in add(sums).items()})
        rate = float(self.optimizer.param_groups[0]["lr"])

        loss_is_finite = math.isfinite(sum(totals.values()))
        if loss_is_finite and math.isfinite(norm):
            self.scaler.step(self.optimizer)
            self.state.bad_steps = 0
        elif not (loss_is_finite and self.scaler.get_scale() > 1):  # else fp16 overflowed, and the scale will drop
            for buffer, before in zip(self.statistics, statistics, strict=True):
                buffer.copy_(before)  # batch norm has already taken the bad values in
            self._report_bad_step("gradient" if loss_is_finite else "loss")
        self.scaler.update()
        self.optimizer.zero_grad()
        self.schedule.step("step")
        logged = {"lr": rate, "grad_norm": norm} if math.isfinite(norm) else {"lr": rate}
        tokens = processes.add_up({"tokens": sum(batch.tokens for batch in micro_batches)})["tokens"]
        self._end_step(totals if loss_is_finite else {}, counts, tokens, **logged)

    def _report_bad_step(self, what: str) -> None:
        self.state.bad_steps += 1
        self.logger.warning("Step %d was skipped: its %s is not finite.", self.state.step + 1, what)
        if self.state.bad_steps >= MAX_BAD_STEPS:
            raise RunError(
                f"The {what} was not finite for {self.state.bad_steps} steps in a row. Lower the learning rate (--lr), "
                "set trainer.max_grad_norm, use trainer.precision bf16 or fp32, or look for NaN in the data. "
                + self._last_good()
            )

    def _evaluate(self, split: str) -> dict[str, float]:
        if split not in self.eval_loaders:
            return {}
        with self.parallel.whole_model() as model:
            result = evaluate(
                model,
                self.eval_loaders[split],
                self.device,
                self.autocast,
                self.criterion,
                self.metric_ftns,
                predict=any(getattr(metric, "method", None) == "predict" for metric in self.metric_ftns),
                max_batches=2 if self.config.debug else None,
                stop=self.stop,
            )
        if result.predictions and processes.is_main():
            self.writer.write_predictions(split, self.state.step, result.predictions)
        return {f"{split}_{name}": value for name, value in result.scores.items()}
