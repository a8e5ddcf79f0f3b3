"""Putting the outputs and targets of micro-batches together again, as if the batch had never been cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from base import BaseDataLoader
from base.plain_loader import PlainLoader
from utils.tensors import IGNORE, concatenate, has_rows, map_tensors, take_rows, tensors_in, to_device
from utils.types import Nested


@dataclass
class Piece:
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

    def __init__(self, pieces: list[Piece], loader: BaseDataLoader, epoch: int, device: torch.device) -> None:
        self.pieces = pieces
        self.device = device
        sizes = [len(piece.indices) for piece in pieces]
        self.rows = sum(sizes)
        self.outputs = [map_tensors(_as_leaf, to_device(piece.output, device)) for piece in pieces]
        self.leaves = [tensor for tensor in tensors_in(self.outputs) if tensor.requires_grad]

        output = _join(self.outputs, sizes)
        target = to_device(_join_targets(pieces, loader, epoch), device)
        # Where a row is not an example, but a token or a document, the rows stay in the order of the pieces.
        self.is_by_example = has_rows(target, self.rows) and all(has_rows(part, self.rows) for part in _by_row(output))
        self.output, self.target = output, target
        if self.is_by_example:
            positions = [position for piece in pieces for position in piece.positions]
            self.output, self.target = self.take(np.argsort(positions).tolist())

    def take(self, rows: list[int]) -> tuple[Nested, Nested]:
        target = take_rows(self.target, rows)
        if not isinstance(self.output, Mapping):
            return take_rows(self.output, rows), target
        output = _Output(self.output)
        for key, value in self.output.items():
            if not _is_single(value):
                output[key] = take_rows(value, rows)
        return output, target

    def as_recorded(self) -> list[tuple[Nested, Nested]]:
        targets = [to_device(piece.target, self.device) for piece in self.pieces]
        outputs = [_join([output], [1]) for output in self.outputs]
        return list(zip(outputs, targets, strict=True))


class _Output(dict[str, Nested]):
    """Its entries are attributes too, like those of transformers' outputs."""

    def __getattr__(self, name: str) -> Nested:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def _is_single(value: object) -> bool:
    """Whether an entry of an output is one value for the whole batch, such as an auxiliary loss."""
    if isinstance(value, Tensor):
        return value.ndim == 0
    return not hasattr(value, "__len__")


def _by_row(output: Nested) -> list[Nested]:
    if isinstance(output, Mapping):
        return [value for value in output.values() if not _is_single(value)]
    return [output]


def _join(outputs: Sequence[Nested], sizes: list[int]) -> Nested:
    """Outputs of unequal width are padded with zeros."""
    if not isinstance(outputs[0], Mapping):
        return concatenate(outputs)
    joined = _Output()
    for key in outputs[0]:
        values = [cast(Mapping[str, Tensor], output)[key] for output in outputs]
        if not all(map(_is_single, values)):
            joined[key] = concatenate(values)
        elif isinstance(values[0], Tensor):
            weighted = [value * size for value, size in zip(values, sizes, strict=True)]
            joined[key] = torch.stack(weighted).sum() / sum(sizes)
        else:
            joined[key] = values[0]
    return joined


def _join_targets(pieces: list[Piece], loader: BaseDataLoader, epoch: int) -> Nested:
    """Only the loader knows how to pad a target or to number rows across it, so it collates such a one again."""
    targets = [piece.target for piece in pieces]
    widths = {tuple(tensor.shape[1:] for tensor in tensors_in(target)) for target in targets}
    is_plain = len(widths) == 1 and all(has_rows(piece.target, len(piece.indices)) for piece in pieces)
    if is_plain or len(pieces) == 1 or isinstance(loader, PlainLoader):
        return concatenate(targets, IGNORE)
    if not all(piece.has_loaded_target() for piece in pieces):
        return concatenate(targets, IGNORE)
    indices = np.concatenate([piece.indices for piece in pieces])
    return loader.load(indices, epoch).target
