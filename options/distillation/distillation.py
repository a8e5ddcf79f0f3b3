"""The teacher's part in a run: what is prepared before training, and what a step calls."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from base import BaseDataLoader, BaseTrainer
from base.batching import MicroBatch, Unlabelled
from base.builder import describe
from base.contracts import Losses
from base.evaluation import eval_mode
from base.experiment import Experiment
from base.step.losses import LossFunction
from options.distillation import outputs
from options.distillation.checks import check_has_logits, check_reads_same_tokens, label_columns
from options.distillation.divergences import divergence, predicted_count, predicted_logits
from options.distillation.hooks import Generator, MayOmitLogits, problem_type
from options.distillation.quiet import silenced
from options.distillation.rows import TaughtLoader, training_rows
from options.distillation.settings import check_settings
from options.distillation.teacher import load_teacher
from options.distillation.teacher_file import KEPT
from options.distillation.unlabelled import keys_of, unlabelled_rows
from utils.config.lookup import Modules
from utils.errors import ConfigError
from utils.files import atomic_link, writing
from utils.hardware import processes
from utils.hardware.processes import is_main
from utils.log import log
from utils.seeding import derive_seed, preserve_generators
from utils.tensors import call, logits_of, to_device
from utils.types import Nested

TERM = "teacher"  # logged as teacher_loss


class Distillation:
    """Build it between the loader and the scheduler, and train on its `loader`, which may have more rows."""

    def __init__(
        self, config: Experiment, loader: BaseDataLoader, loaders: Modules, models: Modules, device: torch.device
    ) -> None:
        settings = check_settings(config.settings)
        if not loader.loads_by_index:
            raise ConfigError("trainer.teacher needs a loader that subclasses BaseDataLoader.")
        self.settings = settings
        self.student_loader = loader
        self.problem_type = problem_type(loader)
        scale = describe(loader).get("target_scale")  # the mean and the standard deviation of a regression's targets
        self.deviation: float = scale[1] if scale else 1.0
        self._check_settings()

        teacher = load_teacher(config, settings, loader, loaders, models, device)
        self.identity = teacher.identity
        self.new_link: Path | None = None  # its name is a temporary one, so that a run that is refused leaves nothing
        if teacher.file and teacher.file != config.save_dir / KEPT and is_main():
            self.new_link = config.save_dir / f".{KEPT}.tmp"
            atomic_link(teacher.file.resolve(), self.new_link)
        self.columns = None  # of the teacher's outputs, in the order of the student's labels
        if settings.weight:
            self.columns = label_columns(teacher, loader, settings.label_names)
        if settings.weight and not self.problem_type:
            check_reads_same_tokens(teacher, loader)

        rows = training_rows(loader, config.debug)
        unlabelled = unlabelled_rows(loader, config, loaders)
        if unlabelled:
            unlabelled.sampler = training_rows(unlabelled, config.debug)
            log.info(f"{unlabelled.n_samples:,} unlabelled examples join the {loader.n_samples:,} labelled ones.")
        if loader.takes_pseudo_targets:
            inputs = outputs.inputs_to_write_for(loader, rows, unlabelled, settings.pseudo_targets)
            written = outputs.pseudo_targets(teacher, inputs, settings.pseudo_targets, config["seed"])
            versions = [loader.with_targets(inputs, targets, "pseudo-targets") for targets in written]
            self.loader = TaughtLoader(loader, rows, versions, has_targets=True)
            self.added_inputs = inputs
        else:
            if unlabelled and not settings.weight:
                raise ConfigError("trainer.teacher.weight is 0, so data_files.unlabelled would teach nothing.")
            self.loader = TaughtLoader(loader, rows, [unlabelled] if unlabelled else [], has_targets=False)
        if unlabelled:
            self.loader.unlabelled_keys = keys_of(unlabelled)
        config.loader = self.loader  # whose steps the scheduler counts
        if not settings.weight and not self.loader.versions and not config.checkpoint:
            raise ConfigError("trainer.teacher.weight is 0 and there are no pseudo_targets, so it would teach nothing.")
        if settings.joint:  # so that a row with no input is found now
            for index in rows:
                loader.inputs_at(index)

        # A classifier's outputs are computed now, and the teacher is let go. Those for each token would be too many.
        self.known_logits: Tensor | None = None
        self.teacher: nn.Module | None = None
        if settings.weight and self.problem_type:
            self.known_logits = outputs.classifier_logits(teacher, self.loader)
        elif settings.weight:
            self.teacher = teacher.model
            _ask_for_logits(self.teacher)

    def _check_settings(self) -> None:
        for name in ("pseudo_targets", "joint"):
            if getattr(self.settings, name) not in (None, False) and not self.student_loader.takes_pseudo_targets:
                raise ConfigError(f"trainer.teacher.{name} is for models that generate a text from an input.")

    def join(self, trainer: BaseTrainer, loss_fn: LossFunction) -> None:
        """Call once the trainer has its model and its loss."""
        self.loss_fn = loss_fn
        self._check_loss()
        self.parallel = trainer.parallel
        self.autocast = lambda: trainer.autocast  # which a run may change
        trainer.stateful[TERM] = self.identity
        if not self.settings.weight:
            return
        loss_fn.term_counts[TERM] = self._count
        if self.teacher:
            _ask_for_logits(trainer.model)
            with trainer.parallel.whole_model() as model:  # under FSDP a copy, on which the dry run tries the loss
                _ask_for_logits(model)
                check_has_logits(self.teacher, trainer.model, self.loader, trainer.device)

    def _check_loss(self) -> None:
        if self.loss_fn.whole_batch and (self.loader.has_unlabelled or self.settings.joint):
            raise ConfigError(
                "A whole-batch loss, or one that is not a mean over rows, cannot go with data_files.unlabelled or "
                "trainer.teacher.joint. If it is a weighted mean, give it a count method: see docs/extending.md."
            )

    # In a step

    def keep_teacher(self) -> None:
        """Give the run's link to its teacher its lasting name, once training has begun."""
        if self.new_link:
            with writing(self.new_link):
                self.new_link.replace(self.new_link.with_name(KEPT))
            self.new_link.unlink(missing_ok=True)  # which is left if both were names of one file
            self.new_link = None

    def mix(self, losses: Losses, output: Nested, batch: MicroBatch) -> Losses:
        """(1 - weight) x the recipe's own terms, and weight x the student's divergence from the teacher."""
        self._check_loss()  # which may show its kind only in training
        weight = self.settings.weight
        if not weight:
            return losses
        student, teacher = self._paired_logits(output, batch)
        if self.deviation != 1:  # as mse_loss is
            student, teacher = student / self.deviation, teacher / self.deviation
        mixed = {name: (1 - weight) * term for name, term in losses.items()}
        mixed[TERM] = weight * divergence(student, teacher, self.settings.temperature, self.problem_type)
        return mixed

    def _count(self, batch: MicroBatch) -> int:
        """What the divergence is a mean over."""
        if self.problem_type:
            return len(batch.indices)
        return predicted_count(batch)

    def _paired_logits(self, output: Nested, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The student's and the teacher's, each [rows or predicted positions, the student's outputs]."""
        if self.known_logits is not None:
            student = logits_of(output)
            teacher = to_device(self.known_logits[batch.indices], student.device)
        else:
            assert self.teacher
            with torch.no_grad(), preserve_generators():
                teacher = predicted_logits(call(self.teacher, batch.data), batch)
            processes.before_communication()  # as the backward pass is about to, and the teacher may be sharded
            student = predicted_logits(output, batch)
        if self.columns:
            return student, teacher[:, self.columns]
        # Either model may have spare rows beyond the vocabulary.
        width = min(student.shape[1], teacher.shape[1])
        return student[:, :width], teacher[:, :width]

    def for_step(self, micro_batches: list[MicroBatch], step: int) -> list[MicroBatch]:
        """In joint teaching, every second batch has the student's own samples in place of its targets."""
        if not self.settings.joint or step % 2 == 0:
            return micro_batches
        with self.parallel.whole_model() as model, eval_mode([model]), torch.no_grad(), silenced():
            return [self._with_samples(batch, model, step) for batch in micro_batches]

    def _with_samples(self, batch: MicroBatch, model: nn.Module, step: int) -> MicroBatch:
        inputs = [self._input_at(index) for index in batch.indices]
        rows = np.arange(len(inputs))
        prompts = self.student_loader.for_inputs(inputs).load(rows, epoch=0).to(self.parallel.device)
        # Each row has its own seed, so that its sample does not depend on how the batch was split.
        seeds = [derive_seed(self.loader.seed, "sample", step, index) for index in batch.indices]
        with self.autocast():
            samples = cast(Generator, model).sample(prompts.data, seeds)

        sampled = self.student_loader.with_targets(inputs, samples, "samples").load(rows, 0, batch.weight)
        return replace(sampled, target=Unlabelled(sampled.target), indices=batch.indices)

    def _input_at(self, index: int) -> object:
        if index < self.loader.first_added:
            return self.student_loader.inputs_at(index)[0]
        return self.added_inputs[self.loader.added_row(index)]


def _ask_for_logits(model: nn.Module) -> None:
    if isinstance(model, MayOmitLogits):
        model.return_logits = True
