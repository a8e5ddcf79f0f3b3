"""A classifier's baselines, and the labels that a linear head on the frozen pretrained model finds most doubtful."""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from base.base_data_loader import BaseDataLoader
from base.batching import MicroBatch
from base.contracts import Loss
from data_loader.data_loaders import TextClassificationLoader
from model import loss
from model.head_fit import FOLDS, MOST_ROWS, Probe, features_of, sample_rows
from model.model import TextClassifier
from options.statistics.baselines import Baselines, BaselineScorer
from options.statistics.label_report import shown_columns
from utils.hardware.processes import run_on_rank_zero
from utils.publish.predictions import with_other_columns
from utils.publish.sections import Table
from utils.tensors import labels_of
from utils.types import JsonObject

MOST_LISTED = 1000
MOST_SHOWN = 50


@dataclass
class FrozenModelCheck:
    scorer: BaselineScorer
    baselines: Baselines = field(default_factory=dict)
    label_errors: list[JsonObject] = field(default_factory=list)  # the most doubtful first
    rows_checked: int = 0

    def run(self) -> None:
        train = self.scorer.training_loader()
        if not isinstance(train, TextClassificationLoader):
            return
        train.micro_limits = self.scorer.evaluator.loader.micro_limits
        name, output = _constant_guess(train)
        self.baselines[name] = self.scorer.of_outputs(lambda batch: output.expand(len(batch.indices), -1))

        model = self.scorer.pretrained_model(fit_head=True)
        if isinstance(model, TextClassifier) and type(model).forward is TextClassifier.forward:
            self._probe(model, train)

    def _probe(self, model: TextClassifier, train: TextClassificationLoader) -> None:
        rows = sample_rows(train, MOST_ROWS)
        features, targets = features_of(model, train, rows)
        probe = Probe(model, _stock_loss(train), features, labels_of(targets))
        weights, penalty = run_on_rank_zero(probe.fit_best)
        self._check(train, "train", rows, model.in_target_units(run_on_rank_zero(lambda: _out_of_fold(probe, penalty))))

        # The head has seen none of the other rows. Validation rows are scored in test.py if there are no test rows.
        tested = self.scorer.evaluator.loader
        others = {"valid": train.split_validation(), "test": tested}
        if "test" not in tested.fingerprints():
            others = {"valid": tested}
        for split, loader in others.items():
            if isinstance(loader, TextClassificationLoader):
                rows = np.sort(loader.sampler) if loader is tested else sample_rows(loader, MOST_ROWS)
                logits = model.in_target_units(probe.standardise(features_of(model, loader, rows)[0]) @ weights)
                self._check(loader, split, rows, logits)
                if loader is tested:
                    self._score(rows, logits)

    def _score(self, rows: np.ndarray, logits: Tensor) -> None:
        scores = self.scorer.of_outputs(lambda batch: logits[np.searchsorted(rows, batch.indices)].float())
        self.baselines["the frozen model with a linear head"] = scores

    def _check(self, loader: TextClassificationLoader, split: str, rows: np.ndarray, logits: Tensor) -> None:
        """Add the most doubtful of these rows to `label_errors`."""
        self.rows_checked += len(rows)
        doubts = _doubts(loader, logits, torch.from_numpy(loader.dataset.targets[rows]))
        places = doubts.argsort(descending=True, stable=True)[:MOST_LISTED].tolist()
        batch: MicroBatch = MicroBatch({}, {}, rows[places].tolist())
        for place, index, row in zip(places, batch.indices, loader.readable(logits[places], batch), strict=True):
            if row["prediction"] != row["label"]:
                record = loader.dataset.records[index]
                found = {key: value for key, value in row.items() if key not in ("prediction", "probabilities")}
                found |= {"suggested": row["prediction"], "doubt": doubts[place].item()}
                found |= {"split": split, "file": str(record.path), "line": record.line}
                self.label_errors.append(with_other_columns(found, loader.other_columns(index)))
        self.label_errors = sorted(self.label_errors, key=lambda row: -row["doubt"])[:MOST_LISTED]

    def table(self) -> Table:
        rows = self.label_errors[:MOST_SHOWN]
        columns = [*shown_columns(rows[0]), "suggested", "doubt", "split", "line"]
        note = (
            f"Of {self.rows_checked:,} rows, these have the labels that the frozen model finds least likely, with a "
            f"head that was fitted on other rows. label_errors.jsonl has {len(self.label_errors):,}."
        )
        return Table("Likely label errors", columns, [list(map(row.get, columns)) for row in rows], note)


def _constant_guess(train: TextClassificationLoader) -> tuple[str, Tensor]:
    """Return the name and the output [labels] of the best guess that reads no text."""
    targets = torch.from_numpy(train.dataset.targets[train.sampler])
    if train.problem_type == "regression":
        return "the mean", targets.double().mean().float()[None]
    if targets.ndim == 2:
        return "the commonest labels", targets.mean(0).logit(1e-6)
    return "the commonest class", targets.bincount(minlength=len(train.label_names)).clamp(min=0.5).log()


def _stock_loss(train: TextClassificationLoader) -> Loss:
    if train.problem_type == "regression":
        return functools.partial(loss.mse_loss, target_scale=train.describe()["target_scale"])
    function = loss.cross_entropy if train.dataset.targets.ndim == 1 else loss.binary_cross_entropy
    return functools.partial(function, class_weights=train.class_weights)


def _out_of_fold(probe: Probe, penalty: float) -> Tensor:
    """Return each row's logits from a head that was fitted without it."""
    logits = probe.inputs.new_zeros(len(probe.inputs), probe.head.out_features)
    for kept, held_out in map(probe.fold, range(min(FOLDS, len(logits)))):
        logits[held_out] = probe.inputs[held_out] @ probe.fit(kept, penalty, probe.no_weights())
    return logits


def _doubts(loader: BaseDataLoader, logits: Tensor, targets: Tensor) -> Tensor:
    """Return how far the best answer's probability is above the label's, or for a number the error."""
    if loader.describe()["problem_type"] == "regression":
        return (logits[:, 0] - targets).abs()
    if targets.ndim == 2:
        return 2 * (logits.sigmoid() - targets).abs().amax(1) - 1
    probabilities = logits.softmax(1)
    return probabilities.amax(1) - probabilities.gather(1, targets[:, None])[:, 0]
