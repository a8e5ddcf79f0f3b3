"""The one pass over a data set that validation, test.py and predict.py share."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import SupportsFloat, TypeAlias

import numpy as np
import torch
from torch import nn

from base.base_data_loader import BaseDataLoader
from base.base_model import BaseModel
from base.batching import MicroBatch
from base.contracts import Losses, Metric, StreamingMetric, WholeSetMetric, metric_name
from base.seen_rows import LEFT_OUT
from base.step.losses import LossFunction, counts_of_terms, term_sums
from utils.errors import DataError, Interrupted
from utils.hardware.processes import all_gather, all_reduce_max, rank, world_size
from utils.log import progress_bar
from utils.options import has_option, load_option
from utils.run.logs import as_numbers
from utils.run.signals import StopRequest
from utils.run.state import EmptyMean, loss_means
from utils.seeding import derive_seed, preserve_generators, seed_everything
from utils.tensors import IGNORE, add_by_name, call, concatenate, for_scoring, has_rows, take_rows
from utils.types import JsonObject, Nested

ComputeLoss: TypeAlias = Callable[[nn.Module, MicroBatch], tuple[Nested, Losses]]


@dataclass
class Evaluation:
    scores: dict[str, float]
    predictions: list[JsonObject]  # in input order
    examples: list[int]  # the index of each in the data set, where it has one


@dataclass
class BatchResult:
    """What one batch leaves for the scores of the whole set."""

    number: int
    indices: list[int]
    sums: dict[str, float] = field(default_factory=dict)  # of each term of the loss
    counts: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, np.ndarray] = field(default_factory=dict)  # by metric, for those that stream
    outputs: dict[str, Nested] = field(default_factory=dict)  # by model method, for the others
    target: Nested = ()
    predictions: Sequence[JsonObject | None] = ()


@contextlib.contextmanager
def eval_mode(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Each module gets back its own mode, as some may be in eval mode throughout training."""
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


def method_of(metric: Metric) -> str:
    """Return the name of the model's method whose output the metric scores."""
    return getattr(metric, "method", "forward")


@dataclass
class Evaluator:
    """Processes take whole batches in turn, so the result is the same for any number of them."""

    model: nn.Module
    loader: BaseDataLoader
    device: torch.device
    autocast: contextlib.AbstractContextManager[object]
    loss_fn: LossFunction | None = None
    metrics: Sequence[Metric] = ()
    predict: bool = False  # there are predictions anyway if a metric needs them
    max_batches: int | None = None
    stop: StopRequest = field(default_factory=StopRequest)
    compute_loss: ComputeLoss | None = None  # the trainer's, which must call `loss_fn`
    replay: nn.Module | None = None  # which stands for the model, with a whole-batch loss

    @torch.no_grad()
    def run(self) -> Evaluation:
        modules = [self.model, self.loss_fn.module] if self.loss_fn else [self.model]
        with eval_mode(modules), preserve_generators(), contextlib.ExitStack() as stack:
            if self.loss_fn and self.loss_fn.whole_batch:  # which must see every output before it has a value
                self.replay = load_option("fast_paths").Replay(self.model) if has_option("fast_paths") else None
                batches = (batch for _, batch in self._batches(self.loader))
                stack.enter_context(self.loss_fn.over_validation_set(batches, self._forward, self.loader, self.device))
                if self.replay:
                    self.replay.is_recording = False
            results = [
                self.score_batch(BatchResult(number, batch.indices), batch, {})
                for number, batch in self._batches(self.loader)
            ]
            stack.close()

            self._stop_if_signalled()
            results = sorted(itertools.chain(*all_gather(results)), key=lambda result: result.number)
            if not results:
                raise DataError("There are no examples to score.")
            return self.combine(results)

    def outputs_on(self, loader: BaseDataLoader) -> Iterator[tuple[MicroBatch, Nested]]:
        """Yield this process's batches of another loader, such as a corpus, each with its output on the device."""
        for _, batch in self._batches(loader):
            with self.autocast:
                output = call(self.model, batch.to(self.device).data)
            yield batch, output
        self._stop_if_signalled()

    def _stop_if_signalled(self) -> None:
        """Every process calls it, and all stop if any has had a signal."""
        if signal := all_reduce_max(self.stop.number)[0]:
            raise Interrupted(signal)

    def _batches(self, loader: BaseDataLoader) -> Iterator[tuple[int, MicroBatch]]:
        """Yield this process's batches with their numbers. Each is seeded by its number, for a model that samples."""
        with progress_bar("evaluating", len(loader), "batch", delay=1) as bar:
            for number, (batch,) in zip(itertools.count(rank(), world_size()), loader.steps(0)):
                if self.max_batches and number >= self.max_batches:
                    return
                seed_everything(derive_seed(self.loader.seed, "evaluation", number))
                yield number, batch
                bar.update(world_size())
                if self.stop.number:
                    return

    def _forward(self, batch: MicroBatch) -> tuple[Nested, Losses]:
        assert self.loss_fn
        batch = batch.to(self.device)
        with self.autocast:
            if self.compute_loss:
                return self.compute_loss(self.replay or self.model, batch)
            output = call(self.replay or self.model, batch.data)
            return output, self.loss_fn(output, batch.target)

    def score_batch(self, result: BatchResult, batch: MicroBatch, outputs: dict[str, Nested]) -> BatchResult:
        """Fill in `result`. `outputs` keeps what each of the model's methods gave, so that each runs once."""
        if self.loss_fn:
            outputs["forward"], losses = self._forward(batch)
            counts = self.loss_fn.counts(batch)
            result.sums = as_numbers(term_sums(losses, counts))
            result.counts = counts_of_terms(losses, counts)

        on_device = batch.to(self.device)
        with self.autocast:
            for metric in self.metrics:
                output = self.output(method_of(metric), on_device.data, outputs)
                if isinstance(metric, StreamingMetric):
                    values = metric.statistics(output, on_device.target)
                    result.statistics[metric_name(metric)] = np.array([float(value) for value in values])
                elif method_of(metric) not in result.outputs:
                    result.outputs[method_of(metric)] = for_scoring(output)
                    result.target = batch.target
            if self.predict or "predict" in map(method_of, self.metrics):
                output = self.output("predict", on_device.data, outputs)
                result.predictions = self.loader.readable(for_scoring(output), batch)
        return result

    def output(self, method: str, data: Nested, outputs: dict[str, Nested]) -> Nested:
        if method == "predict" and getattr(type(self.model), method, BaseModel.predict) is BaseModel.predict:
            method = "forward"
        if method not in outputs:  # the trial before step 1 names a metric whose method the model lacks
            outputs[method] = call(self.model, data) if method == "forward" else getattr(self.model, method)(data)
        return outputs[method]

    def combine(self, results: list[BatchResult]) -> Evaluation:
        indices = [index for result in results for index in result.indices]
        input_order = np.argsort(indices, kind="stable").tolist()

        scores = {}
        if sums := add_by_name(result.sums for result in results):
            counts = add_by_name(result.counts for result in results)
            scores = loss_means(sums, counts)
            if not any(counts.values()):
                scores["loss"] = EmptyMean()

        statistics = add_by_name(result.statistics for result in results)
        whole_sets = {
            method: self.loader.for_metrics(*_whole_set(results, method, input_order), self.outputs_on)
            for method in results[0].outputs
        }
        for metric in self.metrics:
            name = metric_name(metric)
            if isinstance(metric, StreamingMetric):
                scores[name] = float(metric.score(statistics[name]))
            else:
                scores[name] = float(self.score_whole_set(metric, *whole_sets[method_of(metric)]))
        if self.loader.rows_left_out:
            scores[LEFT_OUT] = self.loader.rows_left_out
        return Evaluation(scores, *_predictions(results, sorted(indices), input_order))

    def score_whole_set(self, metric: WholeSetMetric, output: Nested, target: Nested) -> SupportsFloat:
        return metric(output, target)


def _whole_set(results: list[BatchResult], method: str, input_order: list[int]) -> tuple[Nested, Nested]:
    output = concatenate([result.outputs[method] for result in results])
    target = concatenate([result.target for result in results], IGNORE)
    # Rows that are not examples, such as tokens, stay in batch order.
    if has_rows(output, len(input_order)) and has_rows(target, len(input_order)):
        return take_rows(output, input_order), take_rows(target, input_order)
    return output, target


def _predictions(
    results: list[BatchResult], indices: list[int], input_order: list[int]
) -> tuple[list[JsonObject], list[int]]:
    rows = [row for result in results for row in result.predictions]
    if all(row and "row" in row for row in rows):  # an example made of several input rows numbers them so
        return sorted(filter(None, rows), key=lambda row: row["row"]), []
    if len(rows) != len(input_order):
        return [row for row in rows if row is not None], []
    rows = take_rows(rows, input_order)
    examples = [index for index, row in zip(indices, rows, strict=True) if row is not None]
    return [row for row in rows if row is not None], examples
