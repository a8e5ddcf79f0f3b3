"""The one pass over a data set that validation, test.py and predict.py share."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import nn

from base import BaseDataLoader, BaseModel
from base.batching import MicroBatch
from base.contracts import Loss, Losses, Metric, StreamingMetric, metric_name
from trainer import rescoring
from trainer.losses import LossFunction, counts_of_terms, term_sums
from trainer.rescoring import Rescorer
from utils.errors import ConfigError, Interrupted
from utils.hardware.processes import all_gather, all_reduce_max, rank, world_size
from utils.log import progress_bar
from utils.run.logs import as_numbers
from utils.run.signals import StopRequest
from utils.run.state import EmptyMean, add_by_name, loss_means
from utils.seeding import derive_seed, preserve_generators, seed_everything
from utils.tensors import IGNORE, call, concatenate, for_scoring, has_rows, take_rows
from utils.types import JsonObject, Nested

ComputeLoss: TypeAlias = Callable[[nn.Module, MicroBatch], tuple[Nested, Losses]]


@dataclass
class Evaluation:
    scores: dict[str, float]
    predictions: list[JsonObject]  # in input order
    examples: list[int] = field(default_factory=list)  # the index of each in the data set, where it has one
    rescorers: dict[str, Rescorer] = field(default_factory=dict)  # by score, if asked for


@dataclass
class _BatchResult:
    number: int
    indices: list[int]
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, np.ndarray] = field(default_factory=dict)  # by metric, for those that stream
    outputs: dict[str, Nested] = field(default_factory=dict)  # by model method, for the others
    target: Nested = ()
    predictions: Sequence[JsonObject | None] = ()
    noted: list[int] = field(default_factory=list)  # those of `indices` that have statistics of their own
    by_example: dict[str, np.ndarray] = field(default_factory=dict)  # [noted, numbers], for the loss and by metric


@torch.no_grad()
def evaluate(
    model: nn.Module,
    loader: BaseDataLoader,
    device: torch.device,
    autocast: contextlib.AbstractContextManager[object],
    criterion: Loss | LossFunction | None = None,
    metrics: Sequence[Metric] = (),
    predict: bool | None = False,
    max_batches: int | None = None,
    stop: StopRequest | None = None,
    compute_loss: ComputeLoss | None = None,
    rescore: Literal["sample", "all"] | None = None,
) -> Evaluation:
    """Processes take whole batches in turn, so the result is the same for any number of them.

    With `predict` None, there are predictions if a metric needs them anyway.
    `compute_loss` is the trainer's, and must call `criterion`. By default it is just that, on the model's output.
    `rescore` asks for rescorers: ones that are good for intervals, or ones that know every example.
    """
    if predict is None:
        predict = any(_method_of(metric) == "predict" for metric in metrics)
    scorer = _Scorer(model, loader, device, autocast, criterion, metrics, predict, compute_loss)
    indices = np.sort(loader.sampler) if rescore else np.zeros(0, dtype=int)
    is_noted = rescoring.sample_mask(len(indices)) | (rescore == "all")
    scorer.to_note = set(indices[is_noted].tolist())
    modules = [model, getattr(scorer.loss_fn, "module", None)]
    with eval_mode(modules), preserve_generators():
        first_pass = (batch for _, batch in _batches(loader, max_batches, stop))  # which only a whole-batch loss takes
        with scorer.loss_context(first_pass):
            results = [scorer.score(number, batch) for number, batch in _batches(loader, max_batches, stop)]
        (signal,) = all_reduce_max(getattr(stop, "number", 0))
        if signal:
            raise Interrupted(signal)
        results = sorted(itertools.chain(*all_gather(results)), key=lambda result: result.number)
        evaluation = _combine(results, metrics, rescore is not None)
        if rescore:
            evaluation.rescorers |= _summed_rescorers(results, metrics, indices)
        return evaluation


@contextlib.contextmanager
def eval_mode(owners: list[object]) -> Iterator[None]:
    """Each module gets back its own mode, as some may be in eval mode throughout training."""
    roots = [owner for owner in owners if isinstance(owner, nn.Module)]
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for root in roots:
            root.train(modes[root])  # which a model may have overridden
        for module, training in modes.items():
            module.training = training


def _batches(
    loader: BaseDataLoader, max_batches: int | None, stop: StopRequest | None
) -> Iterator[tuple[int, MicroBatch]]:
    """This process's batches with their numbers. Each is seeded by its number, for a model that samples."""
    with progress_bar("evaluating", len(loader), "batch", delay=1) as bar:
        for number, (batch,) in zip(itertools.count(rank(), world_size()), loader.steps(0)):
            if max_batches and number >= max_batches:
                return
            seed_everything(derive_seed(loader.seed, "evaluation", number))
            yield number, batch
            bar.update(world_size())
            if stop and stop.number:
                return


def _method_of(metric: Metric) -> str:
    return getattr(metric, "method", "forward")


class _Scorer:
    """Runs the model on one batch at a time, and keeps what the loss, the metrics and the predictions need."""

    def __init__(
        self,
        model: nn.Module,
        loader: BaseDataLoader,
        device: torch.device,
        autocast: contextlib.AbstractContextManager[object],
        criterion: Loss | LossFunction | None,
        metrics: Sequence[Metric],
        predict: bool,
        compute_loss: ComputeLoss | None,
    ) -> None:
        self.model = model
        self.loader = loader
        self.device = device
        self.autocast = autocast
        self.metrics = metrics
        self.predict = predict
        self.compute_loss = compute_loss or self._plain_loss
        self.to_note: set[int] = set()  # the examples whose own statistics are wanted
        self.loss_fn: LossFunction | None = None
        if isinstance(criterion, LossFunction):
            self.loss_fn = criterion
        elif criterion is not None:
            self.loss_fn = LossFunction(criterion)

    def _plain_loss(self, model: nn.Module, batch: MicroBatch) -> tuple[Nested, Losses]:
        assert self.loss_fn
        output = call(model, batch.data)
        return output, self.loss_fn(output, batch.target)

    def _forward(self, batch: MicroBatch) -> tuple[Nested, Losses]:
        with self.autocast:
            return self.compute_loss(self.model, batch.to(self.device))

    def loss_context(self, batches: Iterator[MicroBatch]) -> contextlib.AbstractContextManager[None]:
        if self.loss_fn is None:
            return contextlib.nullcontext()
        return self.loss_fn.over_validation_set(batches, self._forward, self.loader, self.device)

    def score(self, number: int, batch: MicroBatch) -> _BatchResult:
        result = _BatchResult(number, batch.indices)
        outputs: dict[str, Nested] = {}  # by method, so that each runs once however many need it
        if self.loss_fn:
            outputs["forward"], losses = self._forward(batch)
            counts = self.loss_fn.counts(batch)
            result.sums = as_numbers(term_sums(losses, counts))
            result.counts = counts_of_terms(losses, counts)

        on_device = batch.to(self.device)
        with self.autocast:
            for metric in self.metrics:
                method = _method_of(metric)
                output = self._output(method, on_device.data, outputs)
                if isinstance(metric, StreamingMetric):
                    values = metric.statistics(output, on_device.target)
                    result.statistics[metric_name(metric)] = np.array([float(value) for value in values])
                elif method not in result.outputs:
                    result.outputs[method] = for_scoring(output)
                    result.target = batch.target
            if self.predict:
                output = self._output("predict", on_device.data, outputs)
                result.predictions = self.loader.readable(for_scoring(output), batch)
            if not self.to_note.isdisjoint(batch.indices):
                self._note_examples(result, on_device, outputs)
        return result

    def _note_examples(self, result: _BatchResult, batch: MicroBatch, outputs: dict[str, Nested]) -> None:
        """What is summed over batches, for single examples. A loss or metric that fails on one is left out."""
        places = [place for place, index in enumerate(batch.indices) if index in self.to_note]
        result.noted = [batch.indices[place] for place in places]

        @functools.cache
        def parts(method: str) -> list[rescoring.Part]:
            every = self.loader.by_example(self._output(method, batch.data, outputs), batch)
            return [every[place] for place in places]

        if self.loss_fn and not self.loss_fn.whole_batch:
            with contextlib.suppress(Exception):
                criterion = self.loss_fn.criterion
                result.by_example["loss"] = rescoring.loss_statistics(criterion, parts("forward"), list(result.sums))
        for metric in self.metrics:
            if isinstance(metric, StreamingMetric):
                with contextlib.suppress(Exception):
                    statistics = rescoring.metric_statistics(metric, parts(_method_of(metric)))
                    result.by_example[metric_name(metric)] = statistics

    def _output(self, method: str, data: Nested, outputs: dict[str, Nested]) -> Nested:
        has_own_predict = getattr(type(self.model), "predict", BaseModel.predict) is not BaseModel.predict
        if method == "predict" and not has_own_predict:
            method = "forward"
        if method in outputs:
            return outputs[method]
        if method == "forward":
            outputs[method] = call(self.model, data)
        elif hasattr(self.model, method):
            outputs[method] = getattr(self.model, method)(data)
        else:
            raise ConfigError(f"metrics: one needs the method {method}, which {type(self.model).__name__} lacks.")
        return outputs[method]


def _combine(results: list[_BatchResult], metrics: Sequence[Metric], rescore: bool) -> Evaluation:
    indices = [index for result in results for index in result.indices]
    input_order = np.argsort(indices, kind="stable").tolist()

    scores = {}
    sums = add_by_name(result.sums for result in results)
    counts = add_by_name(result.counts for result in results)
    if sums:
        scores = loss_means(sums, counts)
        if not any(counts.values()):
            scores["loss"] = EmptyMean()

    statistics = add_by_name(result.statistics for result in results)
    whole_sets = {method: _whole_set(results, method, input_order) for method in results[0].outputs}
    rescorers = {}
    for metric in metrics:
        name = metric_name(metric)
        if isinstance(metric, StreamingMetric):
            scores[name] = float(metric.score(statistics[name]))
            continue
        output, target = whole_sets[_method_of(metric)]
        value = metric(output, target)
        scores[name] = float(value)
        if rescore and has_rows(output, len(indices)) and has_rows(target, len(indices)):
            rescorers[name] = rescoring.of_whole_set(metric, value, output, target, len(indices))
    return Evaluation(scores, *_predictions(results, sorted(indices), input_order), rescorers)


def _summed_rescorers(
    results: list[_BatchResult], metrics: Sequence[Metric], indices: np.ndarray
) -> dict[str, Rescorer]:
    """Those of the loss and of the metrics that stream. `indices` are the examples', in order."""
    noted = [result for result in results if result.noted]
    # Even if all were noted, so that the interval pairs with that of any other run.
    sample = rescoring.sample_mask(len(indices)) if len(indices) > rescoring.SAMPLE_SIZE else None

    def table(name: str) -> np.ndarray | None:
        """[examples, numbers], with zeros for those that were not noted."""
        parts = [result.by_example.get(name, np.zeros(0)) for result in noted]
        if len({part.shape[1:] for part in parts}) != 1 or parts[0].ndim != 2:
            return None
        statistics = np.zeros((len(indices), parts[0].shape[1]))
        for result, part in zip(noted, parts, strict=True):
            statistics[np.searchsorted(indices, result.noted)] = part
        return statistics

    rescorers = {}
    if (statistics := table("loss")) is not None:
        for name in loss_means(noted[0].sums, noted[0].counts):
            rescorers[name] = rescoring.of_loss(name, list(noted[0].sums), statistics, sample)
    for metric in metrics:
        if (statistics := table(metric_name(metric))) is not None:
            rescorers[metric_name(metric)] = rescoring.of_streaming(metric, statistics, sample)
    return rescorers


def _whole_set(results: list[_BatchResult], method: str, input_order: list[int]) -> tuple[Nested, Nested]:
    output = concatenate([result.outputs[method] for result in results])
    target = concatenate([result.target for result in results], IGNORE)
    # Rows that are not examples, such as tokens, stay in batch order.
    if has_rows(output, len(input_order)) and has_rows(target, len(input_order)):
        return take_rows(output, input_order), take_rows(target, input_order)
    return output, target


def _predictions(
    results: list[_BatchResult], indices: list[int], input_order: list[int]
) -> tuple[list[JsonObject], list[int]]:
    rows = [row for result in results for row in result.predictions]
    if all(row and "row" in row for row in rows):  # an example made of several input rows numbers them so
        return sorted(filter(None, rows), key=lambda row: row["row"]), []
    if len(rows) != len(input_order):
        return [row for row in rows if row is not None], []
    rows = take_rows(rows, input_order)
    examples = [index for index, row in zip(indices, rows, strict=True) if row is not None]
    return [row for row in rows if row is not None], examples
