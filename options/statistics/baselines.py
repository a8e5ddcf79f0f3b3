"""Baselines: what the same rows score with no training, or with far less."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from torch import nn

import data_loader as module_data
import model as module_model
from base.base_data_loader import BaseDataLoader, as_loader
from base.batching import MicroBatch
from base.evaluation import BatchResult, Evaluator, method_of
from base.experiment import Experiment
from base.seen_rows import LEFT_OUT
from options.statistics.checks.settings import is_lower_better
from utils.config.paths import args_of
from utils.errors import UserError
from utils.log import filtered, log
from utils.publish.sections import Table, number_text
from utils.text.files import local_path
from utils.types import Nested

Baselines = dict[str, dict[str, float]]  # each one's name, and its scores

MOST_PARAMETERS = 10**9  # of a model of which a second copy is built


@dataclass
class BaselineScorer:
    """Scores something else on the rows of `evaluator`, with its metrics."""

    config: Experiment
    evaluator: Evaluator

    def of_model(self, model: nn.Module) -> dict[str, float]:
        return _scores(replace(self.evaluator, model=model, loss_fn=None, predict=False))

    def of_outputs(self, outputs: Callable[[MicroBatch], Nested]) -> dict[str, float]:
        """`outputs` stands in for each method of the model that a metric reads."""

        class GivenOutputs(Evaluator):
            def score_batch(self, result: BatchResult, batch: MicroBatch, _: dict[str, Nested]) -> BatchResult:
                given = dict.fromkeys(["forward", *map(method_of, self.metrics)], outputs(batch))
                return super().score_batch(result, batch, given)

        return _scores(GivenOutputs(**vars(replace(self.evaluator, loss_fn=None, predict=False))))

    def training_loader(self) -> BaseDataLoader | None:
        """Return the run's, unless its data is gone."""
        if self.config.checkpoint:
            with _if_possible("the training data"):
                return as_loader(copy.copy(self.config).init_obj("data_loader", module_data), self.config["seed"])
        return None

    def pretrained_model(self, **arguments: object) -> nn.Module | None:
        """Return the model that the run began with, if that is a pretrained one which is on this machine."""
        config = copy.copy(self.config)
        name = args_of(config.config, "model").get("name")
        is_own = config.source.run_dir and not config.source.run_dir.info.get("init") and not config.untrusted
        size = sum(parameter.numel() for parameter in self.evaluator.model.parameters())
        if not (config.checkpoint and is_own and isinstance(name, str)) or size > MOST_PARAMETERS:
            return None
        config.checkpoint = None
        config.config = copy.deepcopy(config.config)
        with _if_possible("the pretrained model"):
            config["model"]["args"]["name"] = _local_copy(name)
            takes = config.bind("model", module_model).takes
            arguments = {key: value for key, value in arguments.items() if takes(key)}
            return config.init_obj("model", module_model, **arguments).to(self.evaluator.device).eval()
        return None


@runtime_checkable
class HasBaselines(Protocol):
    """A loader whose task has baselines."""

    def baselines(self, scorer: BaselineScorer) -> Baselines: ...


def _scores(evaluator: Evaluator) -> dict[str, float]:
    return {name: score for name, score in evaluator.run().scores.items() if name != LEFT_OUT}


@contextlib.contextmanager
def _if_possible(what: str) -> Iterator[None]:
    try:
        with filtered(lambda record: False):  # training has said it all
            yield
    except UserError:
        log.info("There is no baseline that needs %s, as that cannot be read here.", what)


def _local_copy(name: str) -> str:
    """Return the model's folder. A checkpoint is tested without a network, so nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if local_path(name).exists():
        return name
    with contextlib.suppress(ValueError):  # for a path, which is no name on the Hub
        if isinstance(file := try_to_load_from_cache(name, "config.json"), str):
            return str(local_path(file).parent)
    raise UserError(f"{name} is not on this machine.")


def baseline_table(scores: dict[str, float], baselines: Baselines, monitor: str | None) -> Table:
    """Its note names the baselines that the model does not beat, by the monitored metric or else the first."""
    names = [name for name in scores if any(name in own for own in baselines.values())]
    rows = [[source, *map(own.get, names)] for source, own in {"this model": scores, **baselines}.items()]
    mode, _, watched = (monitor or "").partition(" val_")
    name = watched if watched in names else names[0]
    sign = -1 if (mode == "min" if name == watched else is_lower_better(name)) else 1

    unbeaten = [
        f"{source} ({number_text(own[name])})"
        for source, own in baselines.items()
        if name in own and sign * own[name] >= sign * scores[name]
    ]
    note = f"The model's {name}, {number_text(scores[name])}, does not beat {' or '.join(unbeaten)}."
    return Table("Beside baselines", ["", *names], rows, note if unbeaten else "")
