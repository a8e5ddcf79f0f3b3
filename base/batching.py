"""Which examples form each step's batch, and how a batch is cut up for processes and memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch

from utils.errors import ConfigError
from utils.options import load_option
from utils.tensors import to_device
from utils.types import Nested

POOL = 50  # batches sorted together: enough to remove most padding, and few enough to stay random


Data = TypeVar("Data")
Target = TypeVar("Target")


class Unlabelled(NamedTuple):
    """The target of rows that learn from a teacher alone. The config's loss passes them over."""

    placeholder: Nested  # in the form of a target, to tell which positions are predicted


@dataclass
class MicroBatch(Generic[Data, Target]):
    """The part of a step's batch that one process takes in one pass. It unpacks as (data, target)."""

    data: Data
    target: Target
    indices: list[int]  # of its examples in the data set
    tokens: int = 0  # unpadded; 0 where the loader knows no lengths
    weight: float = 1.0  # 0 for a filler, run only to keep the processes in step

    def __iter__(self) -> Iterator[Data | Target]:
        yield self.data
        yield self.target

    def to(self, device: torch.device) -> Self:
        return replace(self, data=to_device(self.data, device), target=to_device(self.target, device))


@dataclass
class Plan:
    """An epoch's batches, as slices of one array, since there may be millions."""

    order: np.ndarray
    bounds: np.ndarray  # [batches + 1]
    sequence: np.ndarray | None = None  # the order in which the slices are taken

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, step: int) -> np.ndarray:
        if self.sequence is not None:
            step = self.sequence[step]
        return self.order[self.bounds[step] : self.bounds[step + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[step] for step in range(len(self)))


def cut(order: np.ndarray, lengths: np.ndarray | None, size: int | None, tokens: int | None) -> Plan:
    """Cut `order` into batches of at most `size` examples and `tokens` tokens, padding included."""
    size = size or max(len(order), 1)
    if not tokens or lengths is None or not len(order):
        starts = np.arange(0, len(order), size)
        return Plan(order, np.append(starts, len(order)))
    bounds = [0]
    longest = 0
    for position, length in enumerate(map(int, lengths[order])):
        rows = position - bounds[-1]
        padded_size = (rows + 1) * max(longest, length)  # if this example joined the batch
        if rows and (rows == size or padded_size > tokens):
            bounds.append(position)
            longest = 0
        longest = max(longest, length)
    return Plan(order, np.array([*bounds, len(order)]))


def longest_first(order: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    if lengths is None:
        return order
    signed_lengths = lengths[order].astype(np.int64)
    return order[np.argsort(-signed_lengths, kind="stable")]


def group_by_length(
    order: np.ndarray, lengths: np.ndarray, size: int | None, tokens: int | None, rng: np.random.Generator
) -> Plan:
    """Batches of similar length, in random order, from a shuffled `order` that is sorted in place."""
    # A token budget sorts the whole epoch, which gives every epoch the same number of steps.
    pool = max(len(order), 1)
    if size and not tokens:
        pool = POOL * size
    for start in range(0, len(order), pool):
        order[start : start + pool] = longest_first(order[start : start + pool], lengths)
    plan = cut(order, lengths, size, tokens)
    plan.sequence = rng.permutation(len(plan))
    return plan


def shard_batch(
    batch: np.ndarray,
    lengths: np.ndarray | None,
    processes: int,
    size: int | None,
    tokens: int | None,
    padding: int | None = None,
) -> list[list[np.ndarray]]:
    """Each process's micro-batches. Dealing the examples out by length evens the load and keeps padding low."""
    batch = longest_first(batch, lengths)
    shards = []
    for rank in range(processes):
        parts = [batch[rank::processes]]
        if padding:
            parts = load_option("fast_paths", "trainer.micro_batch_padding").cut_off_padding(parts[0], lengths, padding)
        shards.append([micro_batch for part in parts for micro_batch in cut(part, lengths, size, tokens)])
    return shards


def hold_out(
    count: int, amount: float, rng: np.random.Generator, classes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split range(count) into (kept, held out). With `classes`, each gives its share but keeps an example."""
    held = int(amount)
    if amount < 1:
        held = max(1, round(count * amount))
    order = rng.permutation(count)
    if classes is not None:
        order = interleave_classes(order, classes, rng)
        held = min(held, count - len(np.unique(classes)))
    if not 0 < held < count or (amount > 1 and amount % 1):
        raise ConfigError(
            f"data_loader.args.validation_split: cannot hold out {amount} of {count} examples. "
            "Give a fraction, or a number of examples, that leaves some of each class for training."
        )
    return np.sort(order[held:]), np.sort(order[:held])


def interleave_classes(order: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An order in which every prefix holds the classes in proportion. One example of each comes at the very end."""
    by_class = order[np.argsort(classes[order], kind="stable")]
    sizes = np.bincount(classes)
    class_start = np.repeat(np.cumsum(sizes) - sizes, sizes)
    class_size = np.repeat(sizes, sizes)
    place = np.arange(len(order)) - class_start
    depth = (place + 0.5) / class_size  # how far into its class each example is
    depth[place == class_size - 1] = 2.0
    tie_breaks = rng.random(len(order))
    return by_class[np.lexsort((tie_breaks, depth))]
