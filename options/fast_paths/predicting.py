"""What makes predict.py faster on a CPU than evaluation is in training."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import nn

from base import BaseDataLoader, BaseModel
from base.base_model import model_hook
from base.batching import MicroBatch
from base.evaluation import Evaluation, Evaluator
from model.transformer import TransformerModel
from options.fast_paths.onednn import onednn_is_faster
from utils.config.schema import TrainerSettings
from utils.tensors import call
from utils.types import Nested

MOST_ROWS = 64
MOST_DECODED_ROWS = 48
MOST_TOKENS = 2048  # beyond which a layer's activations no longer stay in the cache


def run_predictions(evaluator: Evaluator) -> Evaluation:
    """Return what `evaluator.run()` does."""
    if evaluator.device.type != "cpu":
        return evaluator.run()
    model = evaluator.model
    decodes = getattr(type(model), "predict", BaseModel.predict) is not BaseModel.predict
    most_tokens = getattr(getattr(model, "passes", None), "most_tokens", MOST_TOKENS)
    _size_batches(evaluator.loader, most_tokens, decodes)
    threads = torch.get_num_threads()
    if decodes or threads < 2 or len(evaluator.loader) < 4 or not _only_computes(model):
        return evaluator.run()
    try:
        with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(threads // 2,)) as pool:
            return _TwoAtATime(**vars(evaluator), pool=pool).run()
    finally:
        torch.set_num_threads(threads)


def _size_batches(loader: BaseDataLoader, most_tokens: int, decodes: bool) -> None:
    """Unless the config sizes them. With no gradients to hold, there is room for twice the rows of training."""
    if loader.eval_batch_size or loader.eval_max_tokens or loader.lengths is None or not loader.batch_size:
        return
    loader.eval_batch_size = min(2 * (loader.micro_limits[0] or loader.batch_size), MOST_ROWS)
    loader.eval_max_tokens = most_tokens
    if decodes:  # each row keeps a cache that grows, but each step reads all the weights, however few the rows
        loader.eval_batch_size = min(loader.eval_batch_size, MOST_DECODED_ROWS)
        longest = int(loader.lengths.max(initial=0))
        loader.eval_max_tokens = max(most_tokens // 2, loader.eval_batch_size // 4 * longest)


def _only_computes(model: nn.Module) -> bool:
    """Return whether it is known to keep no state and draw no random number, as a user's class or hook might."""
    is_ours = type(model).forward.__module__.startswith(("model.model", "recipes."))
    return is_ours and isinstance(model, TransformerModel) and model.passes.takes_any_shape(model.transformer)


@dataclass(kw_only=True)
class _TwoAtATime(Evaluator):
    """Two batches run at once, on half the cores each. Python and the small operators would leave all but one idle."""

    pool: ThreadPoolExecutor

    def _batches(self, loader: BaseDataLoader) -> Iterator[tuple[int, MicroBatch]]:
        batches = super()._batches(loader)
        started = ((number, batch, self._start(batch)) for number, batch in batches)
        running = deque(itertools.islice(started, 2))
        while running:
            running.extend(itertools.islice(started, 1))
            number, batch, self._current = running.popleft()
            yield number, batch

    def _start(self, batch: MicroBatch) -> Future[Nested]:
        autocast = copy.copy(self.autocast)  # which is for one thread

        def forward() -> Nested:
            with torch.no_grad(), autocast:
                return call(self.model, batch.data)

        return self.pool.submit(forward)

    def output(self, method: str, data: Nested, outputs: dict[str, Nested]) -> Nested:
        return self._current.result()


def freeze_for_prediction(model: nn.Module, settings: TrainerSettings) -> None:
    """For a model that will do nothing else, in float32 on a CPU: merge any adapter, and pack the weights."""
    is_cpu_float32 = all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())
    if not settings.fast_paths or not is_cpu_float32:
        return
    if trained_part := model_hook(model, "trained_part"):
        trained_part.merge()
    if onednn_is_faster() and settings.precision in ("auto", "fp32"):
        from options.fast_paths.packed_weights import pack_weights  # which imports transformers

        pack_weights(model)
