"""Putting the outputs and targets of micro-batches together again, as if the batch had never been cut."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from base import BaseDataLoader
from utils.errors import ConfigError
from utils.tensors import IGNORE, concatenate, has_rows, map_tensors, take_rows, tensors_in, to_device
from utils.types import Nested


@dataclass
class MicroBatchOutput:
    """What the loss was given for one micro-batch."""

    output: Nested
    target: Nested
    loaded_target: Nested  # as the loader made it, before any edit in compute_loss
    indices: list[int]  # of its examples in the data set
    positions: list[int]  # which give their order in the whole batch

    def to_cpu(self) -> Self:
        return replace(self, output=map_tensors(Tensor.cpu, self.output), target=map_tensors(Tensor.cpu, self.target))

    def has_loaded_target(self) -> bool:
        given = tensors_in(self.target)
        loaded = tensors_in(self.loaded_target)
        return len(given) == len(loaded) and all(map(torch.equal, map(Tensor.cpu, given), loaded))


class WholeBatch:
    """`output` and `target` for all the pieces. Gradients flow from `output` to `leaves`, the tensors in `outputs`."""

    def __init__(
        self, pieces: list[MicroBatchOutput], loader: BaseDataLoader, epoch: int, device: torch.device
    ) -> None:
        self.pieces = pieces
        self.device = device
        sizes = [len(piece.indices) for piece in pieces]
        self.rows = sum(sizes)
        self.outputs = [map_tensors(_as_leaf, to_device(piece.output, device)) for piece in pieces]
        self.leaves = [tensor for tensor in tensors_in(self.outputs) if tensor.requires_grad]
        if not self.leaves:
            raise ConfigError("For a whole-batch loss, the model must return a tensor, or a dict or tuple of them.")
        self.target = to_device(_join_targets(pieces, loader, epoch), device)

        # Each tensor of the output is joined in its own way. A `shared` one holds for the batch as a whole.
        self._tensors = []
        self._is_shared = []
        is_squeezed = max(sizes) == 1 and all(tensor.ndim == 0 for tensor in tensors_in(self.outputs))
        for parts in zip(*map(tensors_in, self.outputs), strict=True):
            is_shared = not is_squeezed and (_is_shared(parts, sizes) or _is_table(parts[0], pieces))
            self._is_shared.append(is_shared)
            if is_shared:
                weighted = [part * (size / self.rows) for part, size in zip(parts, sizes, strict=True)]
                self._tensors.append(torch.stack(weighted).sum(0) if parts[0].is_floating_point() else parts[0])
            else:
                self._tensors.append(concatenate(parts))  # which pads with zeros

        # Where a row is not an example, but a token or a document, the rows stay in the order of the pieces.
        by_row = [tensor for tensor, is_shared in zip(self._tensors, self._is_shared, strict=True) if not is_shared]
        self.is_by_example = has_rows(self.target, self.rows) and all(has_rows(tensor, self.rows) for tensor in by_row)
        if self.is_by_example:
            order = np.argsort([position for piece in pieces for position in piece.positions]).tolist()
            self._tensors = self._tensors_at(order)
            self.target = take_rows(self.target, order)
        elif len(pieces) > 1 and all(tensor.shape == (self.rows,) for tensor in tensors_in(self.target)):
            shapes = [list(tensor.shape) for tensor in by_row]
            raise ConfigError(
                f"A whole-batch loss needs outputs with one row for each of the {self.rows} examples, not {shapes}. "
                "Return several views as [rows, views, ...], or as entries of a dict."
            )
        self.output = _filled(self.outputs[0], iter(self._tensors))

    def _tensors_at(self, rows: list[int]) -> list[Tensor]:
        pairs = zip(self._tensors, self._is_shared, strict=True)
        return [tensor if is_shared else tensor[rows] for tensor, is_shared in pairs]

    def take(self, rows: list[int]) -> tuple[Nested, Nested]:
        return _filled(self.outputs[0], iter(self._tensors_at(rows))), take_rows(self.target, rows)

    def output_starting_at(self, position: int) -> Nested:
        """Return the output of the micro-batch whose first example stood there in the whole batch."""
        return self.outputs[[piece.positions[0] for piece in self.pieces].index(position)]

    def parts(self) -> list[tuple[Nested, Nested]]:
        """Return (output, target) in parts of unequal size, as equal ones can hold the same mix of classes."""
        if not self.is_by_example:
            outputs = [_filled(output, iter(tensors_in(output))) for output in self.outputs]
            return list(zip(outputs, to_device([piece.target for piece in self.pieces], self.device), strict=True))
        bounds = [row for row in (2, 5) if row <= self.rows - 2] or [1]
        return [self.take(rows.tolist()) for rows in np.split(np.arange(self.rows), bounds) if len(rows)]


class _Output(dict[str, Nested]):
    """Its entries are attributes too, like those of transformers' outputs."""

    def __getattr__(self, name: str) -> Nested:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _filled(layout: Nested, tensors: Iterator[Tensor]) -> Nested:
    """An output like `layout`, with these tensors in the places of its own."""
    output = map_tensors(lambda _: next(tensors), layout)
    if isinstance(output, Mapping):
        return _Output(cast(Mapping[str, Nested], output))
    return output


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def _is_shared(parts: Sequence[Tensor], sizes: list[int]) -> bool:
    """Whether one tensor of the output, as each piece gave it, is an auxiliary loss, a scale, a table or the like."""
    if all(part.ndim == 0 for part in parts):
        return True
    has_a_row_each = all(len(torch.atleast_1d(part)) == size for part, size in zip(parts, sizes, strict=True))
    if len(parts) == 1:
        return not has_a_row_each and parts[0].numel() == 1
    if not all(torch.equal(part, parts[0]) for part in parts):
        return False
    # A head of zeros also gives every piece the same, but then all its rows are alike too.
    return not has_a_row_each or not torch.equal(parts[0], parts[0][:1].expand_as(parts[0]))


def _is_table(tensor: Tensor, pieces: list[MicroBatchOutput]) -> bool:
    """With one piece there is nothing to compare, so go by its being the odd one beside outputs that have rows."""
    piece = pieces[0]
    rows = len(piece.indices)
    if len(pieces) > 1 or piece.positions != sorted(piece.positions) or has_rows(tensor, rows):
        return False
    return has_rows(piece.target, rows) and any(has_rows(other, rows) for other in tensors_in(piece.output))


def _join_targets(pieces: list[MicroBatchOutput], loader: BaseDataLoader, epoch: int) -> Nested:
    """Only the loader knows how to pad a target or to number rows across it, so it collates such a one again."""
    targets = [piece.target for piece in pieces]
    widths = {tuple(tensor.shape[1:] for tensor in tensors_in(target)) for target in targets}
    is_plain = len(widths) == 1 and all(has_rows(piece.target, len(piece.indices)) for piece in pieces)
    if (
        is_plain
        or len(pieces) == 1
        or not loader.loads_by_index
        or not all(map(MicroBatchOutput.has_loaded_target, pieces))
    ):
        return concatenate(targets, IGNORE)
    indices = np.concatenate([piece.indices for piece in pieces])
    return loader.load(indices, epoch).target
