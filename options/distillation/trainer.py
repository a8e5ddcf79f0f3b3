"""The loop with a teacher. It subclasses Trainer, and so has your edits to trainer/trainer.py too."""

from collections.abc import Iterable
from typing import SupportsFloat

import torch
from torch import nn

import data_loader as module_data
import model as module_model
from base.base_data_loader import as_loader
from base.batching import MicroBatch
from base.contracts import Batch, Losses
from base.experiment import Experiment
from options.distillation.distillation import Distillation
from options.distillation.rows import TaughtLoader
from trainer import Trainer
from utils.errors import ConfigError
from utils.types import Json, Nested


class DistillationTrainer(Trainer):
    @classmethod
    def prepare_loader(cls, config: Experiment, loader: Iterable[Batch], device: torch.device) -> TaughtLoader:
        """Load the teacher, and add the rows that it brings."""
        distillation = Distillation(config, as_loader(loader, config["seed"]), module_data, module_model, device)
        distillation.loader.distillation = distillation  # for the constructor
        return distillation.loader

    def __init__(self, *args: Json, **kwargs: Json) -> None:
        super().__init__(*args, **kwargs)
        loader = self.data_loader
        if not isinstance(loader, TaughtLoader) or not isinstance(loader.distillation, Distillation):
            raise ConfigError("With a teacher, train on the loader that prepare_loader returns, as train.py does.")
        self.distillation = loader.distillation
        self.distillation.join(self, self.loss_fn)
        if self._unsaved_state:
            self._unsaved_state.ignored.add("distillation")

    def train_step(self, micro_batches: list[MicroBatch]) -> dict[str, SupportsFloat]:
        self.distillation.keep_teacher()
        return super().train_step(self.distillation.for_step(micro_batches, self.state.step))

    def compute_loss(self, model: nn.Module, batch: MicroBatch) -> tuple[Nested, Losses]:
        output, losses = super().compute_loss(model, batch)
        if model.training:
            losses = self.distillation.mix(losses, output, batch)
        return output, losses
