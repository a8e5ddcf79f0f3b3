"""Losses that compare rows, such as a contrastive one, on a batch that is cut into micro-batches.

This is gradient caching (Gao et al., 2021). A first pass records the outputs, with no graph. The loss is taken once on
all of them, from every process, which gives the gradient of each output. A second pass over the same micro-batches,
with the same dropout, then sends those gradients back through the model. Both passes go through `compute_loss`, with
a substitute for the loss.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from base import BaseDataLoader
from base.batching import MicroBatch
from base.contracts import Losses
from base.step.joining import MicroBatchOutput, WholeBatch
from utils.errors import ConfigError, is_out_of_memory
from utils.hardware.processes import all_gather, all_reduce_max, rank, world_size
from utils.tensors import add_by_name, count_rows, full_precision, map_tensors, tensors_in
from utils.types import Nested

LossCall: TypeAlias = Callable[[Nested, Nested], Losses]

VALIDATION_BYTES = 2**30  # of outputs that a process keeps, to give the loss the validation set
VALIDATION_ROWS = 4096  # the most that the loss sees at once, as it may compare every pair


class GradCache:
    """Takes the place of the loss in the first pass. `calls[n]` holds what each micro-batch's nth call was given."""

    def __init__(self, zeros: LossCall, most_bytes: float, device: torch.device) -> None:
        self.zeros = zeros
        self.bytes_left = most_bytes
        self.device = device
        self.calls: dict[int, list[MicroBatchOutput]] = defaultdict(list)
        self.batches: list[MicroBatch] = []
        self._call = 0

    def is_full_anywhere(self) -> bool:
        return bool(all_reduce_max(self.bytes_left < 0)[0])

    def start(self, batch: MicroBatch) -> None:
        self.batches.append(batch)
        self._call = 0

    def __call__(self, output: Nested, target: Nested) -> Losses:
        batch = self.batches[-1]
        pieces = self.calls[self._call]
        self._call += 1
        if batch.weight and (self.bytes_left >= 0 or len(pieces) < 2):
            output = map_tensors(lambda tensor: full_precision(tensor.detach()), output)
            self.bytes_left -= sum(tensor.nbytes for tensor in tensors_in(output))
            # Examples were dealt to the processes in turn, so this is where they stood in the whole batch.
            rows = sum(len(piece.indices) for piece in pieces) + np.arange(len(batch.indices))
            positions = (rows * world_size() + rank()).tolist()
            pieces.append(MicroBatchOutput(output, target, batch.target, batch.indices, positions))
        return self.zeros(output, batch.target)

    def gather(self, complete: bool = True) -> list[list[MicroBatchOutput]]:
        """Return the `calls` of all processes together. With `complete`, every call must cover the whole batch."""
        own = list(self.calls.values())
        if world_size() > 1:
            own = [[piece.to_cpu() for piece in pieces] for pieces in own]
        calls = [list(itertools.chain(*pieces)) for pieces in itertools.zip_longest(*all_gather(own), fillvalue=[])]
        if complete and set(map(len, calls)) != {sum(all_gather(sum(batch.weight > 0 for batch in self.batches)))}:
            raise ConfigError("With a whole-batch loss, compute_loss must call self.loss_fn equally often each time.")
        return calls


# Training


def cache_gradients(
    cache: GradCache, loss: LossCall, parameters: Sequence[Tensor], loader: BaseDataLoader, epoch: int
) -> LossCall:
    """Return the loss for the second pass. Each call gives the whole batch's value, and its own rows' gradient."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]  # which the loss may read itself
    by_call = []
    for pieces in cache.gather():
        whole = WholeBatch(pieces, loader, epoch, cache.device)
        terms = loss(whole.output, whole.target)
        by_call.append(
            (
                whole,
                {name: (value.detach(), _gradients(value, whole.leaves + parameters)) for name, value in terms.items()},
            )
        )

    # The calls will come in the order in which they were recorded.
    first_rows = itertools.accumulate((len(batch.indices) for batch in cache.batches), initial=0)
    queue = deque(itertools.product(zip(cache.batches, first_rows, strict=False), by_call))

    def replay(output: Nested, target: Nested) -> Losses:
        if not queue:
            raise ConfigError(
                "With a whole-batch loss, compute_loss must run once on each micro-batch. "
                "For another pass, call self.backward(micro_batches) again."
            )
        (batch, row), (whole, terms) = queue.popleft()
        # A filler has no outputs of its own there, and its weight of zero cancels whatever it is given.
        recorded = whole.output_starting_at(row * world_size() + rank() if batch.weight else 0)
        # The trainer will weight this micro-batch by its share of the rows, which the gradient already allows for.
        scale = whole.rows / len(batch.indices)

        losses = {}
        for name, (value, gradient_of) in terms.items():
            for tensor, leaf in zip(tensors_in(output), tensors_in(recorded), strict=True):
                if leaf in gradient_of:
                    value = value + _zero_with_gradient(
                        tensor, scale * gradient_of[leaf] if batch.weight else torch.zeros_like(tensor)
                    )
            losses[name] = value + sum(
                _zero_with_gradient(each, gradient_of[each]) for each in parameters if each in gradient_of
            )
        return losses

    return replay


def _gradients(value: Tensor, inputs: list[Tensor]) -> dict[Tensor, Tensor]:
    """Return its gradient for those of `inputs` that it depends on."""
    if not value.requires_grad:
        return {}
    gradients = torch.autograd.grad(value, inputs, retain_graph=True, allow_unused=True)
    return {tensor: gradient for tensor, gradient in zip(inputs, gradients, strict=True) if gradient is not None}


def _zero_with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    return (torch.where(tensor.isfinite(), tensor - tensor.detach(), 0) * gradient).sum()


# Validation


def validation_values(cache: GradCache, loss: LossCall, loader: BaseDataLoader) -> LossCall:
    """Return the loss for the second pass. Each call gives that of the whole set, in the order of its file."""
    values = []
    for pieces in cache.gather():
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


def depends_on_the_split(cache: GradCache, loss: LossCall, loader: BaseDataLoader, epoch: int) -> bool | None:
    """Return whether the loss of the recorded outputs, or its gradient, is other than the mean over parts of them.

    None if they cannot be put together, or the loss fails on them.
    """
    # Large outputs are checked where they are.
    calls = list(cache.calls.values()) if cache.is_full_anywhere() else cache.gather(complete=False)
    if not calls or not calls[0]:
        return False

    def value_and_gradient(parts: list[tuple[Nested, Nested]]) -> list[Tensor]:
        rows = [count_rows(target) for _, target in parts]
        value = torch.stack([loss(*part)["loss"] * count for part, count in zip(parts, rows, strict=True)]).sum() / sum(
            rows
        )
        gradients = torch.autograd.grad(value, whole.leaves, retain_graph=True, materialize_grads=True)
        return [value.detach(), torch.cat(list(map(torch.flatten, gradients)))]

    with torch.enable_grad(), torch.autocast(cache.device.type, enabled=False):
        try:
            whole = WholeBatch(calls[0], loader, epoch, cache.device)
            if len(parts := whole.parts()) < 2:
                return False
            together = value_and_gradient([(whole.output, whole.target)])
        except Exception:
            return None
        try:
            apart = value_and_gradient(parts)
        except Exception as error:  # memory aside, it cannot even take a part
            return not is_out_of_memory(error)
    pairs = zip(together, apart, strict=True)
    return any(one.isfinite().all() and not (other - one).norm() <= 1e-3 * one.norm() + 1e-6 for one, other in pairs)
