"""Where a run stands, and the training loss that it has yet to report."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from utils.tensors import add_by_name
from utils.types import State


def loss_means(sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
    """`loss`, and `<term>_loss` for each term where there are several. A count of zero adds nothing."""
    terms: dict[str, float] = {}
    for name, total in sums.items():
        label = name.removesuffix("_loss") + "_loss"
        if name == "loss":  # the total takes that name
            label = "main_loss"
        terms[label] = terms.get(label, 0.0)
        if counts[name]:
            terms[label] += total / counts[name]
    means = {"loss": sum(terms.values())}
    if len(terms) > 1:
        means |= terms
    return means


class EmptyMean(float):
    """The 0 that a loss comes to on data with nothing for it to count. Unlike a true 0, it cannot be the best."""


@dataclass
class StepLoss:
    """A step's loss over all processes. float() gives the total."""

    counts: dict[str, float]  # for each term, what it is averaged over
    totals: Tensor  # the sum of each term. It stays on the device until it is needed, as each read waits for a GPU.
    tokens: float = 0  # without padding, for the speed in the log

    @functools.cached_property
    def sums(self) -> dict[str, float]:
        return dict(zip(self.counts, self.totals.tolist(), strict=True))

    def __float__(self) -> float:
        # A term with nothing to count is left out of the mean, but its NaN would still reach the gradient.
        return loss_means(self.sums, self.counts)["loss"] + 0 * sum(self.sums.values()) if self.sums else math.nan


def read_together(value: Tensor, loss: SupportsFloat) -> float:
    """Return float(value). The loss comes from the device with it, so that the step waits only once."""
    if isinstance(loss, StepLoss):
        loss.totals, value = torch.cat([loss.totals, value.detach().to(loss.totals)[None]]).cpu().tensor_split([-1])
    return float(value)


@dataclass
class RunState:
    step: NonNegativeInt = 0  # optimizer steps done
    epoch: PositiveInt = 1
    epoch_step: NonNegativeInt = 0  # steps done in this epoch
    validated: bool = True  # False from each step until a validation follows it
    bad_steps: int = 0  # non-finite ones in a row
    best: float | None = None
    best_step: int | None = None
    bad_validations: int = 0  # since the best
    scores: dict[str, float] = field(default_factory=dict)  # of the last validation
    # The log and the validation each report the mean training loss since they last did: [sums, counts] for each.
    losses: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    best_in_training: float | None = None  # the best after step 0, which is what early_stop goes by
    best_loss: float | None = None  # the val_loss that went with each of those two
    best_loss_in_training: float | None = None
    # The examples and tokens in a micro-batch, once memory has made the run lower them.
    micro_limits: tuple[PositiveInt | None, PositiveInt | None] | None = None
    unlogged: dict[str, float] = field(default_factory=dict)  # the latest of each other value that a step gave
    left_fp16: bool = False  # whether precision auto has changed to float32, as the model overflowed
    padding_free: bool = True  # false for a run that began on padded batches, which keeps them for their dropout masks

    def count_step(self, loss: StepLoss, values: dict[str, float]) -> None:
        """Move on by a step, and keep its loss and its other `values` for the log."""
        self.step += 1
        self.epoch_step += 1
        self.validated = False

        if math.isfinite(loss):
            for reader in ("log", "validation"):
                sums, counts = self.losses.get(reader, [{}, {}])
                self.losses[reader] = [add_by_name([sums, loss.sums]), add_by_name([counts, loss.counts])]
        self.unlogged |= values
        if not math.isfinite(values.get("grad_norm", 0)):  # the step was skipped, and has been reported
            del self.unlogged["grad_norm"]

    def take_loss(self, reader: str) -> dict[str, float]:
        """The mean training loss since this reader last asked. Empty if every step was skipped."""
        if reader not in self.losses:
            return {}
        return loss_means(*self.losses.pop(reader))

    def forget_best(self) -> None:
        self.best = self.best_step = self.best_in_training = None
        self.bad_validations = 0

    def state_dict(self) -> State:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: State) -> None:
        vars(self).update(vars(RunState(**state)))
        self.padding_free = state.get("padding_free", False)
