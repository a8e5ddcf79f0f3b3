"""An evaluation that also keeps what intervals and scores by column need, so that the model runs only once."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import SupportsFloat

import numpy as np

from base.batching import MicroBatch
from base.contracts import StreamingMetric, WholeSetMetric, metric_name
from base.evaluation import BatchResult, Evaluation, Evaluator, method_of
from options.statistics import rescoring
from options.statistics.batches import Example, split_by_example
from options.statistics.rescoring import Rescorer
from utils.run.state import loss_means
from utils.tensors import has_rows
from utils.types import Nested


@dataclass
class _ExampleResults(BatchResult):
    sampled: list[int] = field(default_factory=list)  # those of `indices` that have statistics of their own
    per_example: dict[str, np.ndarray] = field(default_factory=dict)  # [sampled, numbers], for the loss and by metric


class RescoringEvaluator(Evaluator):
    """After `run`, `rescorers` can work out each score again for other weights of the examples."""

    def __init__(self, evaluator: Evaluator, every_example: bool) -> None:
        """Without `every_example`, it keeps only as many as an interval needs."""
        super().__init__(**vars(evaluator))
        self.indices = np.sort(self.loader.sampler)
        self.wanted = set(self.indices[rescoring.sample_mask(len(self.indices)) | every_example].tolist())
        self.rescorers: dict[str, Rescorer] = {}
        self.rows_scored = 0

    def score_batch(self, result: BatchResult, batch: MicroBatch, outputs: dict[str, Nested]) -> BatchResult:
        """Also keep the statistics of single examples. A loss or a metric that fails on one is left out."""
        result = _ExampleResults(**vars(super().score_batch(result, batch, outputs)))
        places = [place for place, index in enumerate(batch.indices) if index in self.wanted]
        result.sampled = [batch.indices[place] for place in places]
        if not places:
            return result
        batch = batch.to(self.device)

        @functools.cache
        def examples(method: str) -> list[Example]:
            every = split_by_example(self.loader, self.output(method, batch.data, outputs), batch)
            return [every[place] for place in places]

        if self.loss_fn and not self.loss_fn.whole_batch:
            with contextlib.suppress(Exception), self.autocast:
                criterion, terms = self.loss_fn.criterion, list(result.sums)
                result.per_example["loss"] = rescoring.loss_statistics(criterion, examples("forward"), terms)
        for metric in self.metrics:
            if isinstance(metric, StreamingMetric):
                with contextlib.suppress(Exception), self.autocast:
                    statistics = rescoring.metric_statistics(metric, examples(method_of(metric)))
                    result.per_example[metric_name(metric)] = statistics
        return result

    def score_whole_set(self, metric: WholeSetMetric, output: Nested, target: Nested) -> SupportsFloat:
        value = metric(output, target)
        rows = self.rows_scored
        if has_rows(output, rows) and has_rows(target, rows):
            self.rescorers[metric_name(metric)] = rescoring.of_whole_set(metric, value, output, target, rows)
        return value

    def combine(self, results: list[BatchResult]) -> Evaluation:
        self.rows_scored = sum(len(result.indices) for result in results)
        evaluation = super().combine(results)
        sampled = [result for result in results if isinstance(result, _ExampleResults) and result.sampled]
        # Even if all were kept, so that the interval pairs with that of any other run.
        sample = rescoring.sample_mask(len(self.indices)) if len(self.indices) > rescoring.SAMPLE_SIZE else None

        if (statistics := self._table("loss", sampled)) is not None:
            for name in loss_means(sampled[0].sums, sampled[0].counts):
                self.rescorers[name] = rescoring.of_loss(name, list(sampled[0].sums), statistics, sample)
        for metric in self.metrics:
            if (statistics := self._table(metric_name(metric), sampled)) is not None:
                self.rescorers[metric_name(metric)] = rescoring.of_streaming(metric, statistics, sample)
        return evaluation

    def _table(self, name: str, results: list[_ExampleResults]) -> np.ndarray | None:
        """Return [examples, numbers], with zeros for those that were not sampled."""
        parts = [result.per_example.get(name, np.zeros(0)) for result in results]
        if len({part.shape[1:] for part in parts}) != 1 or parts[0].ndim != 2:
            return None
        statistics = np.zeros((len(self.indices), parts[0].shape[1]))
        for result, part in zip(results, parts, strict=True):
            statistics[np.searchsorted(self.indices, result.sampled)] = part
        return statistics
