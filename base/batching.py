"""Which examples form each step's batch, and how a batch is cut up for processes and memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import nn

from utils.errors import ConfigError
from utils.tensors import map_tensors

POOL = 50  # batches sorted together: enough to remove most padding, and few enough to stay random


Data = TypeVar("Data")
Target = TypeVar("Target")


@dataclass
class MicroBatch(Generic[Data, Target]):
    """Unpacks as (data, target)."""

    data: Data
    target: Target
    indices: list[int]  # of its examples in the data set
    tokens: int = 0  # unpadded; 0 where the loader knows no lengths
    weight: float = 1.0  # 0 for a filler, run only to keep the processes in step

    def __iter__(self) -> Iterator[Any]:
        return iter((self.data, self.target))

    def pin_memory(self) -> "MicroBatch":
        self.data, self.target = map_tensors(lambda tensor: tensor.pin_memory(), (self.data, self.target))
        return self


@dataclass
class Plan:
    """An epoch's batches, as slices of one array, since there may be millions."""

    order: np.ndarray
    bounds: np.ndarray  # [batches + 1]
    sequence: np.ndarray | None = None  # the order in which the slices are taken

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, step: int) -> np.ndarray:
        at = step if self.sequence is None else self.sequence[step]
        return self.order[self.bounds[at] : self.bounds[at + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[step] for step in range(len(self)))


def cut(order: np.ndarray, lengths: np.ndarray | None, size: int | None, tokens: int | None) -> Plan:
    """Cut `order` into batches of at most `size` examples and `tokens` tokens, padding included."""
    size = size or max(len(order), 1)
    if not tokens or lengths is None:
        return Plan(order, np.append(np.arange(0, len(order), size), len(order)))
    bounds, longest = [0], 0
    for position, length in enumerate(map(int, lengths[order])):
        rows = position - bounds[-1]
        if rows and (rows == size or (rows + 1) * max(longest, length) > tokens):
            bounds.append(position)
            longest = 0
        longest = max(longest, length)
    return Plan(order, np.array([*bounds, len(order)] if len(order) else bounds))


def longest_first(order: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    return order if lengths is None else order[np.argsort(-lengths[order].astype(np.int64), kind="stable")]


def group_by_length(
    order: np.ndarray, lengths: np.ndarray, size: int | None, tokens: int | None, rng: np.random.Generator
) -> Plan:
    """Batches of similar length, in random order, from a shuffled `order` that is sorted in place."""
    # A token budget sorts the whole epoch, which gives every epoch the same number of steps.
    pool = POOL * size if size and not tokens else max(len(order), 1)
    for start in range(0, len(order), pool):
        order[start : start + pool] = longest_first(order[start : start + pool], lengths)
    plan = cut(order, lengths, size, tokens)
    plan.sequence = rng.permutation(len(plan))
    return plan


def cost_of_a_pass(model: nn.Module, device: torch.device) -> int | None:
    """One more micro-batch takes about as long as this many tokens. None where a cut would change the result."""
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        return None
    return 128 if device.type == "cpu" else 4096


def cut_off_padding(batch: np.ndarray, lengths: np.ndarray | None, least: int | None) -> list[np.ndarray]:
    """Cut a batch, longest first, wherever that saves more than `least` tokens of padding."""
    if lengths is None or not least or len(batch) < 2:
        return [batch]
    found = lengths[batch].astype(np.int64)
    saved = (found[0] - found) * np.arange(len(batch), 0, -1)  # by a cut before each example
    if saved.max() <= least:
        return [batch]
    return [part for side in np.split(batch, [saved.argmax()]) for part in cut_off_padding(side, lengths, least)]


def share_out(
    batch: np.ndarray,
    lengths: np.ndarray | None,
    processes: int,
    size: int | None,
    tokens: int | None,
    padding: int | None = None,
) -> list[list[np.ndarray]]:
    """Each process's micro-batches. Dealing by length evens out the load and keeps padding low."""
    batch = longest_first(batch, lengths)
    shares = (cut_off_padding(batch[rank::processes], lengths, padding) for rank in range(processes))
    return [[piece for part in share for piece in cut(part, lengths, size, tokens)] for share in shares]


def hold_out(
    count: int, amount: float, rng: np.random.Generator, classes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split range(count) into (kept, held out). With `classes`, each gives its share but keeps an example."""
    held = max(1, round(count * amount)) if amount < 1 else int(amount)
    order = rng.permutation(count)
    if classes is not None:
        by_class = order[np.argsort(classes[order], kind="stable")]
        sizes = np.bincount(classes)
        place = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        size = np.repeat(sizes, sizes)
        # Taking examples in order of how far into their class they are is a proportional allocation.
        turn = np.where(place == size - 1, 2.0, (place + 0.5) / size)
        order = by_class[np.lexsort((rng.random(count), turn))]
        held = min(held, int((turn < 2).sum()))
    if not 0 < held < count or (amount > 1 and amount % 1):
        raise ConfigError(
            f"data_loader.args.validation_split: cannot hold out {amount} of {count} examples. "
            "Give a fraction, or a number of examples, that leaves some of each class for training."
        )
    return np.sort(order[held:]), np.sort(order[:held])
