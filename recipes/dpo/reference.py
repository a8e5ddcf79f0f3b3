"""The reference of DPO: the model that the run started from.

Its log-probabilities are computed once and kept in checkpoints. No second model is: for a pair that comes later, as in
`test.py --data`, the trained parameters get their first values back for one pass.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, cast

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from base.evaluation import Evaluator
from base.experiment import Experiment
from utils.errors import CheckpointError
from utils.files import writing
from utils.hardware.processes import run_on_rank_zero
from utils.log import log
from utils.tensors import checksum
from utils.types import State

WEIGHTS_FILE = "reference.safetensors"


class _Pair(Protocol):
    key: int
    reference_log_probs: Sequence[float] | None


class ReferenceModel:
    def __init__(self, folder: Path) -> None:
        """`folder` is the run's, for first weights that are too large for every checkpoint to hold."""
        self.file = folder / WEIGHTS_FILE
        self.keys = torch.zeros(0, dtype=torch.int64)  # of the pairs that it has scored
        self.log_probs = torch.zeros(0, 2)  # of their two answers
        self.first_weights: dict[str, Tensor] = {}  # of the trained parameters, unless the file has them
        self.checksum = 0  # of the whole model

    def state_dict(self) -> State:
        return {name: vars(self)[name] for name in ("keys", "log_probs", "first_weights", "checksum")}

    def load_state_dict(self, state: State) -> None:
        vars(self).update({name: state[name] for name in self.state_dict()})

    def keep_first_weights(self, model: nn.Module, names: Iterable[str], in_checkpoints: bool) -> None:
        """Call it before the first update, with the names of the parameters that are trained."""
        self.checksum = _checksum(model)

        def copies() -> dict[str, Tensor]:
            return {name: model.get_parameter(name).detach().to("cpu", copy=True).contiguous() for name in names}

        if in_checkpoints:
            self.first_weights = copies()
            return

        def write() -> None:
            with writing(self.file):
                save_file(copies(), self.file)

        run_on_rank_zero(write)

    def add_to_pairs(self, evaluator: Evaluator, indices: Iterable[int], is_trained: bool) -> None:
        """Set `reference_log_probs` on the loader's pairs at these indices, and score those that are new."""
        pairs = cast(Sequence[_Pair], evaluator.loader.dataset)
        keys = {int(index): pairs[index].key for index in indices}
        known = set(self.keys.tolist())
        if missing := [index for index, key in keys.items() if key not in known]:
            log.info(f"Computing the reference's log-probabilities of {len(missing):,} pairs.")
            loader = evaluator.loader.for_evaluation(evaluator.loader.dataset, np.array(missing))
            with self._first_weights_in(evaluator.model) if is_trained else contextlib.nullcontext():
                result = replace(evaluator, loader=loader, predict=True).run()
            found = [[row["chosen_log_prob"], row["rejected_log_prob"]] for row in result.predictions]
            self.keys = torch.cat([self.keys, torch.tensor([keys[index] for index in result.examples])])
            self.log_probs = torch.cat([self.log_probs, torch.tensor(found)])

        table = dict(zip(self.keys.tolist(), self.log_probs.tolist(), strict=True))
        for index, key in keys.items():
            pairs[index].reference_log_probs = table[key]

    @contextlib.contextmanager
    def _first_weights_in(self, model: nn.Module) -> Iterator[None]:
        """Inside this, `model` is the reference."""
        problem = "Some pairs are new to this run, and scoring them takes the model that it started from"
        try:
            first = self.first_weights or load_file(self.file)
        except (OSError, SafetensorError):
            raise CheckpointError(f"{problem}. Copy {WEIGHTS_FILE} from its run folder to {self.file}.") from None

        weights = {name: weight.data for name, weight in model.named_parameters()}
        names = [name for name in first if name in weights and weights[name].shape == first[name].shape]
        trained = {name: weights[name].to("cpu", copy=True) for name in names}
        try:
            for name in names:
                weights[name].copy_(first[name])
            if _checksum(model) != self.checksum:
                cause = "the run has unfrozen other weights since, or has other base weights"
                raise CheckpointError(f"{problem}. Either {self.file} is another run's, or {cause}.")
            yield
        finally:
            for name in names:
                weights[name].copy_(trained[name])


def folder_of(config: Experiment) -> Path:
    """Return where the first weights of the config's checkpoint would be: in its run folder, or else beside it."""
    if config.source.run_dir:
        return config.source.run_dir.path
    return config.resume.parent if config.resume else Path()


def _checksum(model: nn.Module) -> int:
    """Quantised weights are left out, as they are never trained and may be packed differently on each device."""
    weights = sorted(item for item in model.named_parameters() if item[1].is_floating_point())
    return zlib.crc32(repr([checksum(weight) for _, weight in weights]).encode())
