"""trainer.fit_head: fitting a classifier's new head to the frozen model's features, before fine-tuning starts.

A random head sends noise back into the model, and a few hundred rows give too few steps to recover. This is linear
probing before fine-tuning (Kumar et al., 2022). It minimises the config's own loss, whatever the kind of target.
"""

import contextlib
import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from base.base_data_loader import BaseDataLoader
from base.batching import interleave_classes
from base.contracts import Loss
from base.evaluation import Evaluator
from base.step.losses import mean_losses
from model.model import TextClassifier
from utils.hardware.processes import run_on_rank_zero
from utils.log import log
from utils.seeding import generator
from utils.tensors import take_rows
from utils.types import FittedHead, Nested

MOST_ROWS = 20_000
MOST_TOKENS = 500_000
BIAS_PENALTY = 0.004  # only so that a class with no rows has a finite one
FOLDS = 5
ENOUGH_HELD_OUT = 1500  # rows, to choose the penalty on


def fit_head(model: nn.Module, loader: BaseDataLoader, loss: Loss, device: torch.device, most_rows: int) -> FittedHead:
    """Fit it, if the model is a stock classifier with a new head. Return what fine-tuning should do with it."""
    if not isinstance(model, TextClassifier) or not model.has_new_stock_head:
        return None
    rows = sample_rows(loader, most_rows)
    log.info(f"Fitting the head to the frozen model's features of {len(rows):,} rows (trainer.fit_head).")
    probe = Probe(model, copy.deepcopy(loss), *features_of(model.to(device), loader, rows))
    probe.set_head(run_on_rank_zero(probe.fit_best)[0])
    model.starts_trained = True  # so that step 0 is validated, and can be the best
    # Features that hardly vary, such as RoBERTa's first token, take weights so large that they would magnify dropout
    # and each step of fine-tuning. Such a head serves as step 0 only.
    return "keep" if probe.centre.norm() < 5 * probe.spread else "shrink"


def sample_rows(loader: BaseDataLoader, most_rows: int) -> np.ndarray:
    """Return as many of its rows as the limits allow. Where a row has one class, every class is among them."""
    rng = generator(loader.seed, "fit head")
    order = rng.permutation(np.asarray(loader.sampler))
    least = FOLDS
    if (classes := loader.array("strata")) is not None:
        order = order[interleave_classes(np.arange(len(order)), classes[order], rng)[::-1]]
        least += classes.max()
    if loader.lengths is not None:
        most_rows = min(most_rows, np.sum(loader.lengths[order].cumsum() <= MOST_TOKENS))
    return np.sort(order[: max(least, most_rows)])


def features_of(model: TextClassifier, loader: BaseDataLoader, rows: np.ndarray) -> tuple[Tensor, Nested]:
    """Return what the output layer is given for each of these rows, and their targets."""
    found = []

    def keep(features: Tensor, targets: Nested) -> float:  # as a metric, it gets those of every process
        found.append((features.double(), targets))
        return 0.0

    keep.method = "features"  # type: ignore[attr-defined]
    part = loader.for_evaluation(loader.dataset, rows)
    Evaluator(model, part, model.transformer.device, contextlib.nullcontext(), metrics=[keep]).run()
    return found[0]


@dataclass
class Probe:
    """A linear head with an L2 penalty. Its weights are [inputs, labels], in float64 and on the CPU."""

    model: TextClassifier
    loss: Loss
    features: Tensor
    targets: Nested

    def __post_init__(self) -> None:
        self.head = self.model.output_layer()
        self.has_bias = self.head.bias is not None
        self.centre = self.features.mean(0) * self.has_bias
        self.spread = (self.features - self.centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
        self.inputs = self.standardise(self.features)

    def standardise(self, features: Tensor) -> Tensor:
        """Return them centred, of length 1 on average, and with a last column for the bias."""
        return F.pad((features - self.centre) / self.spread, (0, 1), value=self.has_bias)

    def no_weights(self) -> Tensor:
        return self.inputs.new_zeros(self.inputs.shape[1], self.head.out_features)

    def loss_on(self, rows: Tensor, logits: Tensor) -> Tensor:
        terms = mean_losses(
            self.loss, self.model.in_target_units(logits.float()), take_rows(self.targets, rows.tolist())
        )
        return torch.stack(list(terms.values())).sum()

    def fit(self, rows: Tensor, penalty: float, start: Tensor) -> Tensor:
        weights = start.clone().requires_grad_()
        inputs = self.inputs[rows]
        optimizer = torch.optim.LBFGS(
            [weights], max_iter=40, tolerance_change=1e-3, history_size=5, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            size = penalty * weights[:-1].square().sum() + BIAS_PENALTY * weights[-1].square().sum()
            total = len(rows) * self.loss_on(rows, inputs @ weights) + size / 2
            (weights.grad,) = torch.autograd.grad(total, weights)
            return total

        optimizer.step(objective)
        return weights.detach()

    def fit_best(self) -> tuple[Tensor, float]:
        """Return the weights, and their penalty. That is lowered for as long as the loss on held-out folds falls."""
        rows = torch.arange(len(self.inputs))
        folds = [self.fold(number) for number in range(min(FOLDS, len(rows)))]
        folds = folds[: math.ceil(FOLDS * ENOUGH_HELD_OUT / len(rows))]
        by_fold = [self.no_weights()] * len(folds)
        best_loss, best_penalty, start = math.inf, 1.0, by_fold[0]
        for penalty in (4.0**-power for power in range(-1, 6)):
            by_fold = [self.fit(kept, penalty, weights) for (kept, _), weights in zip(folds, by_fold, strict=True)]
            held_out = torch.cat([held for _, held in folds])
            logits = torch.cat([self.inputs[held] @ weights for (_, held), weights in zip(folds, by_fold, strict=True)])
            loss = self.loss_on(held_out, logits).item()
            if loss < best_loss:
                best_loss, best_penalty, start = loss, penalty, by_fold[0]
            if not loss < 1.01 * best_loss:
                break
        return self.fit(rows, best_penalty, start), best_penalty

    def fold(self, number: int) -> tuple[Tensor, Tensor]:
        """Return the rows to fit on, and those held out."""
        order = torch.from_numpy(generator(0, "folds").permutation(len(self.inputs)))
        is_held_out = order % FOLDS == number
        return torch.where(~is_held_out)[0], torch.where(is_held_out)[0]

    @torch.no_grad()
    def set_head(self, weights: Tensor) -> None:
        slopes = weights[:-1] / self.spread
        self.head.weight.copy_(slopes.T)
        if self.has_bias:
            self.head.bias.copy_(weights[-1] - self.centre @ slopes)
