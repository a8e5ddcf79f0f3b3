"""The loop with a reference. It subclasses Trainer, and so has your edits to trainer/trainer.py too."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import SupportsFloat, cast

import numpy as np
import torch
from torch import Tensor, nn

from base.batching import MicroBatch
from base.contracts import Losses
from base.evaluation import Evaluator
from base.precision import overflows
from recipes.dpo.dpo import DPOLoss
from recipes.dpo.loader import PreferenceLoader
from recipes.dpo.model import PreferenceModel
from recipes.dpo.reference import WEIGHTS_FILE, ReferenceModel, folder_of
from trainer import Trainer
from utils.config.paths import args_of
from utils.errors import ConfigError
from utils.files import atomic_link
from utils.hardware.processes import all_reduce_sum, run_on_rank_zero
from utils.tensors import add_by_name
from utils.types import Json, Nested


class DPOTrainer(Trainer):
    criterion: DPOLoss

    def __init__(self, *args: Json, **kwargs: Json) -> None:
        super().__init__(*args, **kwargs)
        for key, part, kind in [
            ("data_loader", self.data_loader, PreferenceLoader),
            ("model", self.model, PreferenceModel),
            ("loss", self.criterion, DPOLoss),
        ]:
            if not isinstance(part, kind):
                raise ConfigError(f"{key}.type: DPOTrainer takes {kind.__name__}, or a subclass of it.")
        self.reference = self.stateful["reference"] = ReferenceModel(self.checkpoints.run.path)
        self._statistics: dict[tuple[int, ...], dict[str, Tensor]] | None = None  # by micro-batch

        # A run that goes on in a new folder takes its first weights along.
        earlier = folder_of(self.config) / WEIGHTS_FILE
        if self.state.step and run_on_rank_zero(lambda: earlier.exists() and not self.reference.file.exists()):
            run_on_rank_zero(lambda: atomic_link(earlier, self.reference.file))

    # The reference

    def run_epochs(self) -> None:
        self.score_reference()
        super().run_epochs()

    def score_reference(self) -> None:
        """Give the reference's log-probabilities to every pair that the run will read."""
        # A run that ends within its first epoch needs only some, and the trial before step 1 its random batch.
        loader = self.data_loader
        training = np.asarray(loader.sampler)
        if self.total_steps < self.steps_per_epoch:
            batches = [*itertools.islice(loader.plan(1), self.total_steps), loader.random_batch()]
            training = np.unique(np.concatenate(batches))
        like = next(iter(self.eval_loaders.values()), loader)  # whose batches get smaller if memory runs out
        needed = [(like.for_evaluation(loader.dataset, training), training)]
        for each in self.eval_loaders.values():  # first in its own batches, and then the rows that only test.py shows
            needed += [(each, np.asarray(each.sampler)), (each, np.arange(len(each.dataset)))]

        with self.parallel.whole_model() as model:
            if self.may_leave_fp16 and overflows(model, loader, self.device, self.autocast):
                self.use_float32()
            for each, indices in needed:
                evaluator = Evaluator(model, each, self.device, self.autocast, stop=self.stop)
                self.reference.add_to_pairs(evaluator, indices, is_trained=self.state.step > 0)

    def train_step(self, micro_batches: list[MicroBatch]) -> dict[str, SupportsFloat]:
        if self.state.step == 0:
            has_lora = args_of(self.config.config, "model").get("lora") is not None
            names = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
            with self.parallel.whole_model() as model:
                self.reference.keep_first_weights(model, names, in_checkpoints=has_lora)
        with self._means_of_statistics() as means:
            log = super().train_step(micro_batches)
        return log | means

    # Logging the rewards

    def compute_loss(self, model: nn.Module, batch: MicroBatch) -> tuple[Nested, Losses]:
        output, losses = super().compute_loss(model, batch)
        if self._statistics is not None and batch.weight:
            answers = cast(Mapping[str, Tensor], output)["answers"].detach()
            self._statistics[tuple(batch.indices)] = self.criterion.statistics({"answers": answers}, batch.target)
        return output, losses

    def score(self, split: str) -> dict[str, float]:
        with self._means_of_statistics() as means:
            scores = super().score(split)
        return scores | {f"{split}_{name}": mean for name, mean in means.items() if f"{split}_{name}" not in scores}

    @contextlib.contextmanager
    def _means_of_statistics(self) -> Iterator[dict[str, float]]:
        """Yield a dict that afterwards has their means over the pairs that all processes have scored inside."""
        means: dict[str, float] = {}
        by_batch: dict[tuple[int, ...], dict[str, Tensor]] = {}
        self._statistics = by_batch
        try:
            yield means
        finally:
            self._statistics = None
        own = add_by_name({name: values.sum() for name, values in batch.items()} for batch in by_batch.values())
        numbers = torch.stack(list(own.values())).tolist() if own else []  # in one read from a GPU
        sums = all_reduce_sum(dict(zip(own, numbers, strict=True)) | {"pairs": sum(map(len, by_batch))})
        pairs = sums.pop("pairs")
        means |= {name: total / pairs for name, total in sums.items()}
