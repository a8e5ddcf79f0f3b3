"""The training loop. To change how training works, edit this file: docs/editing.md has worked examples.

The same code runs on one device or many. Under torchrun each process runs all of it on its own part of each batch.
"""

from collections.abc import Iterable, Sequence
from typing import SupportsFloat

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from base import BaseTrainer
from base.batching import MicroBatch
from base.contracts import Batch, Loss, Losses, Metric
from base.dry_run import dry_run
from base.evaluation import Evaluator
from base.experiment import Experiment
from base.step.losses import TrainingLoss
from utils.hardware.gradients import clip_gradients
from utils.hardware.processes import world_size
from utils.run.state import StepLoss, read_together
from utils.tensors import call
from utils.types import Nested


class Trainer(BaseTrainer):
    def __init__(
        self,
        model: nn.Module,
        criterion: Loss,
        metrics: Sequence[Metric],
        optimizer: Optimizer,
        config: Experiment,
        device: torch.device,
        data_loader: Iterable[Batch],
        valid_data_loader: Iterable[Batch] | None = None,
        lr_scheduler: LRScheduler | None = None,
        scaler: torch.amp.GradScaler | None = None,
        test_data_loader: Iterable[Batch] | None = None,
    ) -> None:
        # This keeps the arguments as attributes, loads the first weights, and moves the model to self.device.
        super().__init__(model, criterion, metrics, optimizer, config, device, data_loader, lr_scheduler, scaler)
        self.set_eval_loaders(val=valid_data_loader, test=test_data_loader)
        self.loss_fn = TrainingLoss(criterion, self.parameters, self.data_loader, self.state)
        self.stateful["loss"] = self.loss_fn

        # Set up your own parts here. The model is the same in every process, and is sharded only under "fsdp".
        # - self.settings has the built-in "trainer" settings. Read yours as config["trainer"].get("name").
        # - Whatever must outlive a resume goes in self.stateful["name"]: anything with state_dict and load_state_dict,
        #   or a dict of numbers, tensors, lists and dicts. Rank 0's is saved, and train() copies it back into yours.
        # - A second optimizer goes in self.optimizers too. A module outside the model needs .to(self.device), and
        #   self.optimizer.add_param_group if it is to learn.

    def train(self) -> None:
        with self.running():  # restores self.stateful and opens the logs. If the run is cut short, it saves.
            self.retry_if_out_of_memory(self.run_epochs)

    def run_epochs(self) -> None:
        """From wherever self.state says that the run stands."""
        if self.state.step == 0:
            dry_run(self, self.loss_fn, self.compute_loss)
        if self.validation_is_due():  # of the model that the run starts from, or of a step that was left without
            self.validate()
            self.save_checkpoint()

        for epoch in self.epochs():
            # A resumed run comes through here again, with self.state.epoch_step steps of this epoch done.
            self.model.train()
            for micro_batches in self.data_loader.steps(epoch, self.state.epoch_step):
                self.start_step()  # seeds torch, NumPy and random, differently in each process
                log = self.train_step(micro_batches)
                self.record(log)  # adds one to self.state.step
                if self.validation_is_due():
                    self.validate()
                if self.checkpoint_is_due():
                    self.save_checkpoint()
                self.stop_if_signalled()
                if self.finished:
                    break

    def train_step(self, micro_batches: list[MicroBatch]) -> dict[str, SupportsFloat]:
        """One update of the weights. Returns what to log: numbers, or tensors that hold one.

        Of the run's self.total_steps steps, self.state.step are done before this one.
        """
        loss = self.backward(micro_batches)

        # From here on, every process has the same gradients.
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        # self.parameters iterates over the model's, and any others that an optimizer holds.
        norm = clip_gradients(self.parameters, self.settings.max_grad_norm)
        grad_norm = read_together(norm, loss)  # the step's one wait for a GPU
        log: dict[str, SupportsFloat] = {
            "loss": loss,
            "lr": float(self.optimizer.param_groups[0]["lr"]),
            "grad_norm": grad_norm,
        }

        # After a NaN or an fp16 overflow, every process skips the update. The step still counts, and so does the lr's.
        if self.step_is_finite(loss, grad_norm):
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
        self.scaler.update()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        self.schedule.step("step")  # the lr scheduler, unless it goes by epochs or validations
        return log

    def backward(self, micro_batches: list[MicroBatch]) -> StepLoss:
        """Add the gradient of the whole batch's loss to each .grad, and return that loss.

        The batch comes cut into micro-batches, but the result does not depend on how it was cut.
        """
        self.parameters.refresh()  # so that setting requires_grad is all it takes to freeze or unfreeze

        def forward(batch: MicroBatch) -> Losses:
            with self.autocast:
                _, losses = self.compute_loss(self.parallel.module, batch.to(self.device))
            return losses

        # A loss that compares rows needs all the outputs first, so it may run `forward` an extra time.
        with self.loss_fn.step(micro_batches, forward) as total:
            for batch in micro_batches:
                with self.parallel.sync(last=batch is micro_batches[-1]):
                    share = total.add(forward(batch), batch)  # weighted by this micro-batch's part of the whole
                    # DDP averages gradients over processes, and the shares must be summed, so multiply by their number.
                    self.scaler.scale(share * world_size()).backward()
        self.parameters.sync_gradients()  # of those outside the model, which DDP does not see
        return total.over_processes()

    def compute_loss(self, model: nn.Module, batch: MicroBatch) -> tuple[Nested, Losses]:
        """The output for one micro-batch, and the terms of its loss. Validation calls this too, in eval mode.

        The terms are summed. To add one, set losses["name"] to its weight times its mean over these rows, under
        `if model.training` if validation should leave it out. It is logged as name_loss, beside main_loss.
        A term that compares rows belongs in the config's loss, with whole_batch = True. test.py scores that loss alone.

        `model` may be wrapped for DDP, so only call it, and take layers from self.model. This can run more than once
        on a micro-batch, so change no state here.
        """
        output = call(model, batch.data)  # model(**data), or model(data). A classifier gives logits [rows, classes].
        losses = self.loss_fn(output, batch.target)  # the config's loss, as {"loss": mean} or a mean for each term
        return output, losses

    def validate(self) -> None:
        """Every process gets the same scores. To monitor one of your own, add its name to self.score_names."""
        scores: dict[str, SupportsFloat] = {}
        for split in self.splits_due():  # "val", and at trainer.test_period "test"
            scores |= self.score(split)
        self.record_scores(scores)

    def score(self, split: str) -> dict[str, float]:
        """The loss and the metrics on one split, under names such as val_loss."""
        with self.parallel.whole_model() as model:
            result = Evaluator(
                model,
                self.eval_loaders[split],
                self.device,
                self.autocast,
                self.loss_fn,
                self.metric_ftns,
                max_batches=2 if self.config.debug else None,
                stop=self.stop,
                compute_loss=self.compute_loss,
            ).run()
        if result.predictions:
            self.writer.write_predictions(split, self.state.step, result.predictions)
        return {f"{split}_{name}": value for name, value in result.scores.items()}
