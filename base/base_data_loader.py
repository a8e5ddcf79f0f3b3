import copy
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from base import batching
from base.batching import MicroBatch, Plan
from utils.config.arguments import Amount, Count, Positive, conform
from utils.errors import ConfigError, DataError, shorten
from utils.hardware.processes import rank, world_size
from utils.publish.sections import Section, examples
from utils.run.signals import exit_with_parent, iterate_shielded
from utils.seeding import derive_seed, generator, seed_cpu
from utils.tensors import count_rows, map_tensors, take_rows
from utils.text_files import TextFile

Input = TypeVar("Input")  # one thing to predict on, as `read_inputs` gives it
Output = TypeVar("Output")  # what the model's `predict` returns for a batch


class BaseDataLoader(Generic[Input, Output]):
    """Batches of (data, target) whose content depends on the seed, the epoch and the step, and on nothing else.

    A data set needs `__len__` and `__getitem__`. It may also have these arrays, with one entry per example:
    `lengths` (tokens; for grouping and token budgets), `strata` (class numbers, for a stratified split) and
    `sampling_weights` (for sampling with replacement).
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: Positive | None = None,
        shuffle: bool = True,
        validation_split: Amount | None = 0.0,
        num_workers: Count | None = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        *,
        max_tokens: Positive | None = None,
        group_by_length: bool = True,
        eval_batch_size: Positive | None = None,
        eval_max_tokens: Positive | None = None,
        seed: int | None = None,
    ) -> None:
        # A subclass with no annotations passes these on unchecked.
        batch_size = conform(batch_size, Positive | None, "data_loader.args.batch_size")
        num_workers = conform(num_workers, Count | None, "data_loader.args.num_workers")
        validation_split = conform(validation_split, Amount | None, "data_loader.args.validation_split")
        self.dataset, self.collate_fn = dataset, collate_fn or default_collate
        self.batch_size, self.max_tokens = batch_size, max_tokens
        self.eval_batch_size, self.eval_max_tokens = eval_batch_size, eval_max_tokens
        self.shuffle, self.group_by_length, self.num_workers = shuffle, group_by_length, num_workers or 0
        self.seed = torch.initial_seed() if seed is None else seed  # ConfigParser sets that to the config's
        self.evaluating, self._passes = False, 0
        self.micro_limits: tuple[int | None, int | None] = (None, None)
        self.micro_padding: int | None = None
        self.fill_up = self.pin_memory = False
        if not batch_size and not max_tokens:
            raise ConfigError("data_loader.args needs batch_size or max_tokens.")
        if (max_tokens or eval_max_tokens) and self.lengths is None:
            raise ConfigError("data_loader.args: a token budget needs a data set with `lengths`.")
        if max_tokens and shuffle and (not group_by_length or self._array("sampling_weights") is not None):
            raise ConfigError("data_loader.args.max_tokens needs group_by_length, and no balanced sampling.")

        self.sampler: Any = range(len(dataset))  # the indices of this split
        self.held_out: np.ndarray | None = None
        if validation_split and len(dataset):
            rng, classes = generator(self.seed, "split"), self._array("strata")
            self.sampler, self.held_out = batching.hold_out(len(dataset), validation_split, rng, classes)

    @property
    def n_samples(self) -> int:
        return len(self.sampler)

    @property
    def lengths(self) -> np.ndarray | None:
        return self._array("lengths")

    def _array(self, name: str) -> np.ndarray | None:
        """Anything else under that name is the data set's own business."""
        value = getattr(self.dataset, name, None)
        return value if isinstance(value, np.ndarray) and value.shape == (len(self.dataset),) else None

    def split_validation(self) -> Self | None:
        return None if self.held_out is None else self.for_evaluation(self.dataset, self.held_out)

    def for_evaluation(self, dataset: Any = None, indices: np.ndarray | None = None) -> Self:
        """This loader over `dataset` (by default its own split): each example once, the same way every time."""
        loader = copy.copy(self)
        loader.evaluating, loader.held_out = True, None
        if dataset is not None:
            loader.dataset, loader.sampler = dataset, range(len(dataset)) if indices is None else indices
        return loader

    def plan(self, epoch: int) -> Plan:
        """The indices of each step's batch, over all devices together."""
        whole = isinstance(self.sampler, range)  # then 4 bytes an example is all that a large corpus costs
        order = np.arange(self.n_samples, dtype=np.uint32) if whole else np.array(self.sampler)
        lengths = self.lengths
        if self.evaluating:
            size, tokens = self.eval_batch_size, self.eval_max_tokens
            if not size and not tokens:  # one process takes a whole batch, so stay within what fits in training
                size = min(self.micro_limits[0] or 128, self.batch_size or 128)
                tokens = self.micro_limits[1] or self.max_tokens
            return batching.cut(self.evaluation_order(order), lengths, size, tokens)
        rng = generator(self.seed, "order", epoch)
        if (weights := self._array("sampling_weights")) is not None:
            order = rng.choice(order, len(order), p=weights[order] / weights[order].sum())
        elif self.shuffle:
            rng.shuffle(order)
        if self.shuffle and self.group_by_length and lengths is not None:
            return batching.group_by_length(order, lengths, self.batch_size, self.max_tokens, rng)
        return batching.cut(order, lengths, self.batch_size, self.max_tokens)

    def evaluation_order(self, indices: np.ndarray) -> np.ndarray:
        return batching.longest_first(indices, self.lengths)

    def __len__(self) -> int:
        """Steps in an epoch."""
        return len(self.plan(1))

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        """Whole batches, for a loop of your own. Each pass is the next epoch."""
        self._passes += 1
        for indices in self.plan(self._passes):
            batch = self.load(indices, self._passes)
            yield batch.data, batch.target

    def steps(self, epoch: int, start: int = 0) -> Iterator[list[MicroBatch]]:
        """This process's micro-batches for each step from `start` on. In evaluation, whole batches in turn."""
        steps = _Steps(self, epoch)
        first, stride = (start + rank(), world_size()) if self.evaluating else (start, 1)
        numbers = range(first, len(steps.plan), stride)
        loader: DataLoader[Any] = DataLoader(
            steps,  # type: ignore[arg-type]
            batch_size=None,
            sampler=numbers,
            collate_fn=list,
            num_workers=min(self.num_workers, len(numbers)),
            worker_init_fn=exit_with_parent,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # or starting it would draw from the global one
        )
        return iterate_shielded(loader)

    def load(self, indices: np.ndarray, epoch: int, weight: float = 1.0) -> MicroBatch:
        rows = []
        for index in indices.tolist():
            seed_cpu(derive_seed(self.seed, "example", 0 if self.evaluating else epoch, index))
            rows.append(self.dataset[index])
        batch, lengths = self.collate_fn(rows), self.lengths
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise ConfigError("data_loader: a batch must be a pair, (data, target), each a tensor or a dict.")
        tokens = int(lengths[indices].sum()) if lengths is not None and weight else 0
        return MicroBatch(batch[0], batch[1], indices.tolist(), tokens, weight)

    # Hooks for checkpoints and the scripts. The defaults suit rows of numbers.

    def describe(self) -> dict[str, Any]:
        """What was learnt from the data, as JSON data. Kept in checkpoints, and given to constructors that name it."""
        return {}

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """The sha256 of each file of each split, to notice a change on resume."""
        return {}

    def read_inputs(self, path: str) -> Sequence[Input | str]:
        """The inputs in an unlabelled file."""
        return [line.strip() for _, line in TextFile(Path(path), remedy="").lines() if line.strip()]

    def for_inputs(self, inputs: Sequence[Input | str]) -> Self:
        """A loader over strings from the command line, or over what `read_inputs` gave."""
        try:
            rows = [(torch.tensor(json.loads(text), dtype=torch.float32), 0) for text in inputs]
        except (ValueError, TypeError, RuntimeError):
            raise DataError(
                f"{type(self).__name__} takes JSON lists of numbers, not {shorten(str(inputs))}. "
                "Give it a for_inputs method to predict on anything else."
            ) from None
        loader = self.for_evaluation(rows)
        loader.collate_fn = default_collate
        return loader

    def readable(self, output: Output, batch: MicroBatch) -> Sequence[dict[str, Any] | None]:
        """One JSON object per example, with its result under "prediction". None leaves an example out."""
        rows = (take_rows(output, [row]) for row in range(count_rows(output)))
        return [{"prediction": map_tensors(lambda tensor: tensor[0].tolist(), row)} for row in rows]

    def report(self, predictions: list[dict[str, Any]]) -> list[Section]:
        """This recipe's part of report.html, from the rows that `readable` gave."""
        return [examples(predictions)]

    def usage(self, model: Any) -> str:
        """For the model card: Python code that loads the exported model NAME, and defines `predict`."""
        return ""


class _Steps:
    """A data set whose items are whole steps, so that a worker prepares one in a single call."""

    def __init__(self, loader: BaseDataLoader, epoch: int) -> None:
        self.loader, self.epoch, self.plan = loader, epoch, loader.plan(epoch)
        self.rank, self.processes = rank(), world_size()  # a spawned worker cannot ask

    def __getitem__(self, step: int) -> list[MicroBatch]:
        loader, batch = self.loader, self.plan[step]
        if loader.evaluating:
            return [loader.load(batch, self.epoch)]
        shares = batching.share_out(batch, loader.lengths, self.processes, *loader.micro_limits, loader.micro_padding)
        mine = [loader.load(indices, self.epoch) for indices in shares[self.rank]]
        # Every process must take part in the step's last backward pass, and under FSDP in every one.
        missing = (max(map(len, shares)) if loader.fill_up else 1) - len(mine)
        return mine + [loader.load(batch[-1:], self.epoch, weight=0.0) for _ in range(missing)]
