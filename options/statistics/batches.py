"""Splitting a batch's output and target into those of its examples."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar, cast, runtime_checkable

from torch import Tensor

from base.base_data_loader import BaseDataLoader
from base.batching import MicroBatch
from utils.tensors import IGNORE, columns_like, has_rows, is_columns, on_host, tensors_in
from utils.types import Nested

T = TypeVar("T")

Example = tuple[Nested, Nested]  # the output and the target of one example, as a batch of one


@runtime_checkable
class SplitsBatches(Protocol):
    """A loader whose batches do not have a row for each example."""

    def by_example(self, output: Nested, batch: MicroBatch) -> Sequence[Example]:
        """Return the (output, target) of each example, as a batch of one."""


def split_by_example(loader: BaseDataLoader, output: Nested, batch: MicroBatch) -> Sequence[Example]:
    """Return each example of the batch, or none if it is not known which rows are whose."""
    if isinstance(loader, SplitsBatches):
        return loader.by_example(output, batch)
    ones = [1] * len(batch.indices)
    if not has_rows(batch.target, len(ones)):
        return []
    sizes = ones
    labels = batch.target.get("labels") if isinstance(batch.target, Mapping) else batch.target
    if isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point():
        chosen = (on_host(labels) != IGNORE).sum(1).tolist()
        if isinstance(output, Tensor) and output.shape[:-1] == (sum(chosen),):  # a row for each chosen token
            sizes = chosen
    if not has_rows(output, sum(sizes)) and not any(has_rows(tensor, sum(sizes)) for tensor in tensors_in(output)):
        return []
    return list(zip(split_by_rows(output, sizes), split_by_rows(batch.target, ones), strict=True))


def split_by_rows(value: T, sizes: list[int]) -> list[T]:
    """Split a tensor, or a dict or list of them, into parts of `sizes` rows.

    What has another number of rows, such as a value for the whole batch, goes whole into each part.
    """
    parts: Sequence[object]
    if isinstance(value, Mapping):
        columns = {key: split_by_rows(item, sizes) for key, item in value.items()}
        parts = [{key: column[number] for key, column in columns.items()} for number in range(len(sizes))]
    elif is_columns(value):
        parts = [
            columns_like(value, list(part))
            for part in zip(*(split_by_rows(item, sizes) for item in value), strict=True)
        ]
    elif not has_rows(value, sum(sizes)):
        parts = [value] * len(sizes)
    elif isinstance(value, Tensor):
        parts = value.split(sizes)
    else:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        parts = [cast(Sequence[object], value)[start:end] for start, end in bounds]
    return cast(list[T], list(parts))
