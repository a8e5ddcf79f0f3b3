"""The one pass over a data set that validation, test.py and predict.py share."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from base import BaseDataLoader, BaseModel
from base.batching import MicroBatch
from utils.errors import ConfigError, Interrupted
from utils.hardware import processes
from utils.log import show_bars
from utils.run.losses import add, loss_counts, loss_means, loss_sums
from utils.run.signals import StopRequest
from utils.seeding import derive_seed, seed_everything
from utils.tensors import IGNORE, call, concatenate, for_scoring, has_rows, take_rows, to_device


@dataclass
class Evaluation:
    scores: dict[str, float]
    predictions: list[dict[str, Any]]  # in input order


@dataclass
class _Tally:
    """What one batch adds."""

    number: int
    indices: list[int]
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, np.ndarray] = field(default_factory=dict)  # by metric, for those that stream
    outputs: dict[str, Any] = field(default_factory=dict)  # by model method, for the others
    target: Any = None
    predictions: Sequence[dict[str, Any] | None] = ()


def metric_name(metric: Any) -> str:
    return getattr(metric, "__name__", type(metric).__name__)


@torch.no_grad()
def evaluate(
    model: nn.Module,
    loader: BaseDataLoader,
    device: torch.device,
    autocast: contextlib.AbstractContextManager[Any],
    criterion: Callable[..., Any] | None = None,
    metrics: Sequence[Any] = (),
    predict: bool = False,
    max_batches: int | None = None,
    stop: StopRequest | None = None,
) -> Evaluation:
    """Processes take whole batches in turn, so the result is the same for any number of them."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    tallies = []
    steps: Any = loader.steps(0)
    bar = tqdm(desc="evaluating", total=len(loader), unit="batch", leave=False, delay=1, disable=not show_bars())
    with contextlib.closing(steps), bar:
        for number, (batch,) in zip(itertools.count(processes.rank(), processes.world_size()), steps):
            if (stop and stop.number) or (max_batches and number >= max_batches):
                break
            seed_everything(derive_seed(loader.seed, "evaluation", number))
            with autocast:
                tallies.append(
                    _score_batch(number, batch, model, device, criterion, metrics, loader if predict else None)
                )
            bar.update(processes.world_size())
    for module, training in modes.items():
        module.training = training
    if signal := processes.largest(stop.number if stop else 0)[0]:
        raise Interrupted(signal)
    everyone = sorted(itertools.chain(*processes.gather(tallies)), key=lambda tally: tally.number)
    return _combine(everyone, metrics)


def _score_batch(
    number: int,
    batch: MicroBatch,
    model: nn.Module,
    device: torch.device,
    criterion: Callable[..., Any] | None,
    metrics: Sequence[Any],
    reader: BaseDataLoader | None,
) -> _Tally:
    data, target = to_device((batch.data, batch.target), device)
    results: dict[str, Any] = {}

    def result(method: str) -> Any:  # each of the model's methods runs once, however many need it
        if method == "predict" and getattr(type(model), "predict", BaseModel.predict) is BaseModel.predict:
            method = "forward"
        if method not in results:
            if not hasattr(model, method):
                raise ConfigError(f"metrics: one needs the method {method}, which {type(model).__name__} lacks.")
            results[method] = call(model, data) if method == "forward" else getattr(model, method)(data)
        return results[method]

    tally = _Tally(number, batch.indices)
    if criterion:
        tally.counts = loss_counts(criterion, batch.target)
        tally.sums = {name: float(part) for name, part in loss_sums(criterion, result("forward"), target).items()}
    for metric in metrics:
        method = getattr(metric, "method", "forward")
        if hasattr(metric, "statistics"):
            values = metric.statistics(result(method), target)
            tally.statistics[metric_name(metric)] = np.array([float(value) for value in values])
        elif method not in tally.outputs:
            tally.outputs[method], tally.target = for_scoring(result(method)), batch.target
    if reader is not None:
        tally.predictions = reader.readable(for_scoring(result("predict")), batch)
    return tally


def _combine(tallies: list[_Tally], metrics: Sequence[Any]) -> Evaluation:
    input_order = np.argsort([index for tally in tallies for index in tally.indices], kind="stable").tolist()
    scores = loss_means(add(t.sums for t in tallies), add(t.counts for t in tallies)) if tallies[0].sums else {}
    statistics = add(tally.statistics for tally in tallies)
    whole = {}
    for method in tallies[0].outputs:
        pair = concatenate([t.outputs[method] for t in tallies]), concatenate([t.target for t in tallies], IGNORE)
        # Rows that are not examples, such as tokens, stay in batch order.
        by_example = all(has_rows(part, len(input_order)) for part in pair)
        whole[method] = [take_rows(part, input_order) for part in pair] if by_example else list(pair)
    for metric in metrics:
        name = metric_name(metric)
        streams = name in statistics
        value = metric.score(statistics[name]) if streams else metric(*whole[getattr(metric, "method", "forward")])
        scores[name] = float(value)
    predictions = [row for tally in tallies for row in tally.predictions]
    if all(row and "row" in row for row in predictions):  # how an example made of several input rows numbers them
        predictions.sort(key=lambda row: row["row"] if row else 0)
    elif len(predictions) == len(input_order):
        predictions = take_rows(predictions, input_order)
    return Evaluation(scores, [row for row in predictions if row is not None])
