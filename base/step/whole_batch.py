"""Losses that compare rows, such as a contrastive one, on a batch that is cut into micro-batches.

This is gradient caching (Gao et al., 2021). A first pass records the outputs, with no graph. The loss is taken once on
all of them, from every process, which gives the gradient of each output. A second pass over the same micro-batches,
with the same dropout, then sends those gradients back through the model. Both passes go through `compute_loss`, with
a stand-in for the loss.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from base import BaseDataLoader
from base.batching import MicroBatch
from base.contracts import Losses
from base.step.joining import MicroBatchOutput, WholeBatch
from utils.errors import ConfigError, is_out_of_memory
from utils.hardware.processes import all_gather, all_reduce_max, rank, world_size
from utils.run.state import add_by_name
from utils.tensors import count_rows, full_precision, map_tensors, tensors_in
from utils.types import Nested

LossCall: TypeAlias = Callable[[Nested, Nested], Losses]

VALIDATION_ROWS = 4096  # the most that the loss sees at once, as it may compare every pair


class GradCache:
    """Stands in for the loss in the first pass. `calls[n]` holds the pieces of each micro-batch's nth call."""

    def __init__(self, term_names: Callable[[Nested], list[str]], most_bytes: float, device: torch.device) -> None:
        self.device = device
        self.term_names = term_names
        self.bytes_left = most_bytes
        self.calls: list[list[MicroBatchOutput]] = []
        self.batches: list[MicroBatch] = []
        self._call = 0

    @property
    def is_full(self) -> bool:
        return self.bytes_left < 0

    def start(self, batch: MicroBatch) -> None:
        self.batches.append(batch)
        self._call = 0

    def __call__(self, output: Nested, target: Nested) -> Losses:
        batch = self.batches[-1]
        if self._call == len(self.calls):
            self.calls.append([])
        pieces = self.calls[self._call]
        self._call += 1
        if batch.weight and (not self.is_full or len(pieces) < 2):
            output = map_tensors(lambda tensor: full_precision(tensor.detach()), output)
            self.bytes_left -= sum(tensor.nbytes for tensor in tensors_in(output))
            # Examples were dealt to the processes in turn, so this is where they stood in the whole batch.
            first_row = sum(len(piece.indices) for piece in pieces)
            positions = [row * world_size() + rank() for row in range(first_row, first_row + len(batch.indices))]
            pieces.append(MicroBatchOutput(output, target, batch.target, batch.indices, positions))
        return {name: torch.zeros((), device=self.device) for name in self.term_names(batch.target)}

    def gather(self) -> list[list[MicroBatchOutput]]:
        """The `calls` of all processes together, in the order of their ranks."""
        own = self.calls
        if world_size() > 1:
            own = [[piece.to_cpu() for piece in pieces] for pieces in own]
        by_call = itertools.zip_longest(*all_gather(own), fillvalue=[])
        return [list(itertools.chain(*pieces)) for pieces in by_call]

    def gather_complete(self) -> list[list[MicroBatchOutput]]:
        """The same, where every call must cover the whole batch."""
        calls = self.gather()
        real_batches = sum(all_gather(sum(batch.weight > 0 for batch in self.batches)))
        if not calls or any(len(pieces) != real_batches for pieces in calls):
            raise ConfigError("With a whole-batch loss, compute_loss must call self.loss_fn equally often each time.")
        return calls


# Training


@dataclass
class _Cached:
    """One term of the loss, for one call on one micro-batch."""

    value: Tensor
    output_gradients: list[Tensor | None]  # as `tensors_in` orders the output
    parameter_gradients: dict[Tensor, Tensor]  # where the loss reads a parameter itself


class _WithGradients(torch.autograd.Function):
    """A given value, with given gradients."""

    @staticmethod
    def forward(ctx: FunctionCtx, value: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)  # type: ignore[arg-type]
        return value.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors  # type: ignore[attr-defined]
        return None, None, *(None if gradient is None else scale * gradient for gradient in gradients)


def cache_gradients(
    cache: GradCache,
    loss: LossCall,
    parameters: Sequence[Tensor],
    loader: BaseDataLoader,
    epoch: int,
) -> LossCall:
    """The stand-in for the second pass. Each call gives the whole batch's loss, with the gradient of its own rows."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    batches = [WholeBatch(pieces, loader, epoch, cache.device) for pieces in cache.gather_complete()]
    by_call = [_differentiate(batch, loss, trainable) for batch in batches]

    # The calls will come in the order in which they were recorded.
    queue: collections.deque[dict[str, _Cached]] = collections.deque()
    row = 0
    for batch in cache.batches:
        for by_position in by_call:
            if batch.weight:
                queue.append(by_position[row * world_size() + rank()])
            else:  # a filler, whose weight of zero cancels whatever it is given
                queue.append({name: _Cached(term.value, [], {}) for name, term in by_position[0].items()})
        row += len(batch.indices)

    def replay(output: Nested, target: Nested) -> Losses:
        if not queue:
            raise ConfigError(
                "With a whole-batch loss, compute_loss must run once on each micro-batch. "
                "For another pass, call self.backward(micro_batches) again."
            )
        outputs = tensors_in(output)
        losses = {}
        for name, term in queue.popleft().items():
            gradients = term.output_gradients or [_zeros_for(tensor) for tensor in outputs]
            gradients = [*gradients, *term.parameter_gradients.values()]
            losses[name] = _WithGradients.apply(term.value, gradients, *outputs, *term.parameter_gradients)
        return losses

    return replay


def _zeros_for(tensor: Tensor) -> Tensor | None:
    if not tensor.requires_grad:
        return None
    return torch.zeros_like(tensor)


def _differentiate(batch: WholeBatch, loss: LossCall, parameters: list[Tensor]) -> dict[int, dict[str, _Cached]]:
    """Each piece's terms, under the position of its first row."""
    cached: dict[int, dict[str, _Cached]] = {piece.positions[0]: {} for piece in batch.pieces}
    for name, value in loss(batch.output, batch.target).items():
        gradient_of = _gradients(value, [*batch.leaves, *parameters])
        parameter_gradients = {
            parameter: gradient_of[parameter] for parameter in parameters if parameter in gradient_of
        }
        for piece, output in zip(batch.pieces, batch.outputs, strict=True):
            # The trainer will weight this piece by its share of the rows, which the gradient already allows for.
            scale = batch.rows / len(piece.indices)
            gradients = [scale * gradient_of[leaf] if leaf in gradient_of else None for leaf in tensors_in(output)]
            cached[piece.positions[0]][name] = _Cached(value.detach(), gradients, parameter_gradients)
    return cached


def _gradients(value: Tensor, inputs: list[Tensor]) -> dict[Tensor, Tensor]:
    """For those of `inputs` that `value` depends on."""
    if not value.requires_grad:
        return {}
    gradients = torch.autograd.grad(value, inputs, retain_graph=True, allow_unused=True)
    return {tensor: gradient for tensor, gradient in zip(inputs, gradients, strict=True) if gradient is not None}


# Validation


def validation_values(cache: GradCache, loss: LossCall, loader: BaseDataLoader) -> LossCall:
    """The stand-in for the second pass. Each call gives the loss of the whole set, in the order of its file."""
    values = []
    for pieces in cache.gather_complete():
        for piece in pieces:
            piece.positions = piece.indices
        pieces.sort(key=lambda piece: piece.positions[0])  # so that the number of processes plays no part
        whole = WholeBatch(pieces, loader, 0, cache.device)
        if not whole.is_by_example:
            values.append(loss(whole.output, whole.target))
            continue
        weighted = []
        blocks = -(-whole.rows // VALIDATION_ROWS)
        for rows in np.array_split(np.arange(whole.rows), blocks):
            losses = loss(*whole.take(rows.tolist()))
            weighted.append({name: value * len(rows) / whole.rows for name, value in losses.items()})
        values.append(add_by_name(weighted))
    in_turn = itertools.cycle(values)
    return lambda output, target: {name: value.clone() for name, value in next(in_turn).items()}


# Checking


def depends_on_the_cut(cache: GradCache, loss: LossCall, loader: BaseDataLoader, epoch: int) -> bool | None:
    """Whether the loss of the recorded outputs, or its gradient, is other than the mean over parts of them.

    None if they cannot be put together, or the loss fails on them.
    """
    calls = cache.calls
    if not all_reduce_max(cache.is_full)[0]:  # large outputs are checked where they are
        calls = cache.gather()
    if not calls or not calls[0]:
        return False
    with torch.enable_grad(), torch.autocast(cache.device.type, enabled=False):
        try:
            batch = WholeBatch(calls[0], loader, epoch, cache.device)
            parts = _parts_of(batch)
            if len(parts) < 2:
                return False
            uncut = _value_and_gradient([(batch.output, batch.target)], loss, batch.leaves)
        except Exception:
            return None
        try:
            cut = _value_and_gradient(parts, loss, batch.leaves)
        except Exception as error:  # memory aside, it cannot even take a part
            return not is_out_of_memory(error)
    return any(_differs(*pair) for pair in zip(uncut, cut, strict=True))


def _parts_of(batch: WholeBatch) -> list[tuple[Nested, Nested]]:
    if not batch.is_by_example:
        return batch.as_recorded()
    # Parts of unequal size, as equal ones can hold the same mix of classes.
    cuts = [row for row in (2, 5) if row <= batch.rows - 2] or [1]
    return [batch.take(rows.tolist()) for rows in np.split(np.arange(batch.rows), cuts) if len(rows)]


def _value_and_gradient(parts: list[tuple[Nested, Nested]], loss: LossCall, leaves: list[Tensor]) -> list[Tensor]:
    rows = sum(count_rows(target) for _, target in parts)
    value = torch.zeros(())
    for output, target in parts:
        value = value + loss(output, target)["loss"] * count_rows(target) / rows
    gradients = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
    return [value.detach(), torch.cat([gradient.flatten() for gradient in gradients])]


def _differs(uncut: Tensor, cut: Tensor) -> bool:
    if not uncut.isfinite().all():
        return False
    return not (cut - uncut).norm() <= 1e-3 * uncut.norm() + 1e-6
