import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self, TypeVar, cast

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from base import batching
from base.batching import MicroBatch, Plan
from base.contracts import Batch, Dataset
from base.folds import Fold, checked_fold, training_subset
from base.holding_out import SPLIT_SEED, Rows, split_rows
from base.workers import in_workers
from utils.building import checkpoint_in_use, is_for_inference
from utils.compat import keeps_old_names
from utils.config.arguments import Amount, Count, Positive, StepsOrShare, conform
from utils.errors import ConfigError, DataError, shorten
from utils.hardware.processes import rank, world_size
from utils.publish.sections import Section, examples
from utils.seeding import derive_seed, generator, preserve_cpu_generators, seed_cpu
from utils.tensors import IGNORE, count_rows, has_rows, map_tensors, on_host, split_by_rows, take_rows, tensors_in
from utils.text_files import TextFile
from utils.types import Checkpoint, JsonObject, Nested, State

Input = TypeVar("Input")  # one thing to predict on, as `read_inputs` gives it
Output = TypeVar("Output")  # what the model's `predict` returns for a batch

EVAL_BATCH_SIZE = 128  # the most, unless the config says otherwise


@keeps_old_names
class BaseDataLoader(Generic[Input, Output]):
    """Batches of (data, target) whose content depends on the seed, the epoch and the step, and on nothing else."""

    held_out_record: State | None = None  # which rows are held out, for the checkpoint
    fold: Fold | None = None  # the one to hold out, in cross-validation
    inputs_before = 0  # when a file is predicted in parts, how many inputs the earlier ones had
    follows_checkpoint = False  # whether they are those of a run that is being resumed or tested

    def __init__(
        self,
        dataset: Dataset,
        batch_size: Positive | None = None,
        shuffle: bool = True,
        validation_split: Amount | None = 0.0,
        num_workers: Count | None = 0,
        collate_fn: Callable[..., object] | None = None,
        *,
        max_tokens: Positive | None = None,
        group_by_length: bool = True,
        drop_last: bool = False,
        eval_batch_size: Positive | None = None,
        eval_max_tokens: Positive | None = None,
        seed: int | None = None,
        split_seed: Count = SPLIT_SEED,
        folds: Positive | None = None,
        fold: Count | None = None,
        train_size: StepsOrShare | None = None,
    ) -> None:
        # A subclass with no annotations passes its arguments on unchecked.
        self.batch_size = conform(batch_size, Positive | None, "data_loader.args.batch_size")
        self.num_workers = conform(num_workers, Count | None, "data_loader.args.num_workers") or 0
        validation_split = conform(validation_split, Amount | None, "data_loader.args.validation_split")
        self.dataset = dataset
        self.collate_fn = collate_fn or default_collate
        self.shuffle = shuffle
        self.max_tokens = max_tokens
        self.group_by_length = group_by_length
        self.drop_last = drop_last
        self.eval_batch_size = eval_batch_size
        self.eval_max_tokens = eval_max_tokens
        self.seed = torch.initial_seed() if seed is None else seed  # ConfigParser sets that to the config's
        self._check_settings()

        # The trainer sets these, to suit the hardware.
        self.micro_limits: tuple[int | None, int | None] = (None, None)  # examples and tokens in one pass
        self.micro_padding: int | None = None
        self.pad_micro_batches = False  # whether every process must run the same number of them
        self.pin_memory = False

        self.evaluating = False
        self._passes = 0
        self.sampler: range | np.ndarray = range(len(dataset))  # the indices of this split
        self.held_out: np.ndarray | None = None
        self._validation_split = validation_split
        self._split_seed = split_seed
        self._train_size = None
        if not is_for_inference():
            self._train_size = train_size
            if folds or fold is not None:
                self.fold = checked_fold(folds, fold)
        if (validation_split or (folds and self.fold)) and len(dataset):
            self.hold_out_rows(checkpoint_in_use())
        self.limit_training_rows()

    def hold_out_rows(self, checkpoint: Checkpoint | None) -> None:
        """Set validation_split of the rows aside: those that the run of `checkpoint` did, if there is one."""
        rows = Rows(len(self.dataset), self._array("strata"), self._array("text_keys"), self._array("group_keys"))
        if files := self.fingerprints().get("train"):
            rows.file_digests = list(files.values())
        split = split_rows(rows, self._validation_split, self._split_seed, checkpoint, self.fold)
        self.sampler = split.kept
        self.held_out = split.held_out
        self.held_out_record = split.record
        self.follows_checkpoint = checkpoint is not None

    def limit_training_rows(self) -> None:
        """Keep train_size of those that are not held out."""
        if self._train_size and self.n_samples:
            indices = np.asarray(self.sampler)
            self.sampler = training_subset(indices, self._train_size, self._array("strata"), self._split_seed)

    def _check_settings(self) -> None:
        if not self.batch_size and not self.max_tokens:
            raise ConfigError("data_loader.args needs batch_size or max_tokens.")
        if (self.max_tokens or self.eval_max_tokens) and self.lengths is None:
            raise ConfigError("data_loader.args: a token budget needs a data set with `lengths`.")
        is_balanced = self._array("sampling_weights") is not None
        if self.max_tokens and self.shuffle and (is_balanced or not self.group_by_length):
            raise ConfigError("data_loader.args.max_tokens needs group_by_length, and no balanced sampling.")
        if self.drop_last and self.max_tokens:
            raise ConfigError("data_loader.args.drop_last needs batches of one size, so set max_tokens to null.")

    @property
    def n_samples(self) -> int:
        return len(self.sampler)

    @property
    def lengths(self) -> np.ndarray | None:
        return self._array("lengths")

    def _array(self, name: str) -> np.ndarray | None:
        """One of the data set's optional arrays. Anything else under that name is its own business."""
        value = getattr(self.dataset, name, None)
        if isinstance(value, np.ndarray) and value.shape == (len(self.dataset),):
            return value
        return None

    def split_validation(self) -> Self | None:
        if self.held_out is None:
            return None
        return self.for_evaluation(self.dataset, self.held_out)

    def for_evaluation(self, dataset: Dataset | None = None, indices: np.ndarray | None = None) -> Self:
        """This loader over `dataset` (by default its own split): each example once, the same way every time."""
        loader = copy.copy(self)
        loader.evaluating = True
        loader.held_out = None
        if dataset is not None:
            loader.dataset = dataset
            loader.sampler = range(len(dataset)) if indices is None else indices
        return loader

    # Which examples form each batch

    def plan(self, epoch: int) -> Plan:
        """The indices of each step's batch, over all devices together."""
        if isinstance(self.sampler, range):  # 4 bytes an example is all that a large corpus costs
            order = np.arange(self.n_samples, dtype=np.uint32)
        else:
            order = np.array(self.sampler)
        if self.evaluating:
            return self._evaluation_plan(order)

        rng = generator(self.seed, "order", epoch)
        weights = self._array("sampling_weights")
        if weights is not None:
            order = rng.choice(order, len(order), p=weights[order] / weights[order].sum())
        elif self.shuffle:
            rng.shuffle(order)
        if self.drop_last:  # before grouping, so that the dropped examples are random ones and not the shortest
            order = order[: len(order) - len(order) % self.batch_size]
        lengths = self.lengths
        if self.shuffle and self.group_by_length and lengths is not None:
            return batching.group_by_length(order, lengths, self.batch_size, self.max_tokens, rng)
        return batching.cut(order, lengths, self.batch_size, self.max_tokens)

    def random_batch(self) -> np.ndarray:
        """The indices of a batch that is neither sorted nor grouped, to try things on."""
        count = min(self.n_samples, self.batch_size or EVAL_BATCH_SIZE)
        places = generator(self.seed, "random batch").choice(self.n_samples, count, replace=False)
        order = np.array([self.sampler[place] for place in places])
        return batching.cut(order, self.lengths, self.batch_size, self.max_tokens)[0]

    def _evaluation_plan(self, order: np.ndarray) -> Plan:
        size = self.eval_batch_size
        tokens = self.eval_max_tokens
        if not size and not tokens:  # one process takes a whole batch, so stay within what fits in training
            micro_size, micro_tokens = self.micro_limits
            size = min(micro_size or EVAL_BATCH_SIZE, self.batch_size or EVAL_BATCH_SIZE)
            tokens = micro_tokens or self.max_tokens
        return batching.cut(self.evaluation_order(order), self.lengths, size, tokens)

    def evaluation_order(self, indices: np.ndarray) -> np.ndarray:
        return batching.longest_first(indices, self.lengths)

    def __len__(self) -> int:
        """Steps in an epoch."""
        return len(self.plan(1))

    # Loading them

    def __iter__(self) -> Iterator[Batch]:
        """Whole batches, for a loop of your own. Each pass is the next epoch."""
        self._passes += 1
        for indices in self.plan(self._passes):
            batch = self.load(indices, self._passes)
            yield batch.data, batch.target

    def steps(self, epoch: int, start: int = 0) -> Iterator[list[MicroBatch]]:
        """This process's micro-batches for each step from `start` on. In evaluation, whole batches in turn."""
        plan = self.plan(epoch)
        numbers = range(start, len(plan))
        if self.evaluating:
            numbers = numbers[rank() :: world_size()]
        tasks = (_Task(plan[number], epoch, rank(), world_size()) for number in numbers)
        workers = min(self.num_workers, len(plan))
        return in_workers(self, self._load_step, tasks, workers if numbers else 0, self.pin_memory)

    def _load_step(self, task: "_Task") -> list[MicroBatch]:
        if self.evaluating:
            return [self.load(task.batch, task.epoch)]
        return self.micro_batches(task.batch, task.epoch, task.rank, task.world_size)

    def _shards(self, batch: np.ndarray, processes: int) -> list[list[np.ndarray]]:
        """The indices of each process's micro-batches."""
        size, tokens = self.micro_limits
        return batching.shard_batch(batch, self.lengths, processes, size, tokens, self.micro_padding)

    def micro_batches(self, batch: np.ndarray, epoch: int, rank: int, processes: int) -> list[MicroBatch]:
        """One process's part of a step's batch."""
        shards = self._shards(batch, processes)
        micro_batches = [self.load(indices, epoch) for indices in shards[rank]]

        # Every process must take part in the step's last backward pass, and under FSDP in every one.
        needed = 1
        if self.pad_micro_batches:
            needed = max(map(len, shards))
        while len(micro_batches) < needed:
            micro_batches.append(self.load(batch[-1:], epoch, weight=0.0))
        return micro_batches

    def load(self, indices: np.ndarray, epoch: int, weight: float = 1.0) -> MicroBatch:
        """Read and collate these examples. Each has a seed of its own, so the rest of the batch cannot change it."""
        if self.evaluating:
            epoch = 0
        with preserve_cpu_generators():
            rows = []
            for index in indices.tolist():
                seed_cpu(derive_seed(self.seed, "example", epoch, index))
                rows.append(self.dataset[index])
            batch = self.collate_fn(rows)
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise ConfigError("data_loader: a batch must be a pair, (data, target), each a tensor or a dict.")
        tokens = 0
        if self.lengths is not None and weight:
            tokens = int(self.lengths[indices].sum())
        return MicroBatch(batch[0], batch[1], indices.tolist(), tokens, weight)

    # Hooks for checkpoints and the scripts. The defaults suit rows of numbers.

    def describe(self) -> JsonObject:
        """What was learnt from the data, as JSON data. Kept in checkpoints, and given to constructors that name it."""
        return {}

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """The sha256 of each file of each split, to notice a change on resume."""
        return {}

    def read_inputs(self, path: str) -> Sequence[Input | str]:
        """The inputs in an unlabelled file."""
        lines = (line.strip() for _, line in TextFile(Path(path), remedy="").lines())
        return [line for line in lines if line]

    def stream_inputs(self, path: str) -> Iterator[tuple[Input | str, JsonObject]]:
        """Each of those, with the other columns of its row. Override it too, for files that are too large to hold."""
        for item in self.read_inputs(path):
            yield item, {}

    def other_columns(self, index: int) -> JsonObject:
        """What else the file says of an example, such as its id. test.py copies that into its prediction."""
        return {}

    def by_example(self, output: Nested, batch: MicroBatch) -> Sequence[tuple[Nested, Nested]]:
        """The (output, target) of each example, as a batch of one. Intervals need that. Empty if it is not known."""
        ones = [1] * len(batch.indices)
        if not has_rows(batch.target, len(ones)):
            return []
        sizes = ones
        labels = batch.target.get("labels") if isinstance(batch.target, Mapping) else batch.target
        if isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point():
            chosen = (on_host(labels) != IGNORE).sum(1).tolist()
            if isinstance(output, torch.Tensor) and output.shape[:-1] == (sum(chosen),):  # a row for each chosen token
                sizes = chosen
        if not has_rows(output, sum(sizes)) and not any(has_rows(tensor, sum(sizes)) for tensor in tensors_in(output)):
            return []
        return list(zip(split_by_rows(output, sizes), split_by_rows(batch.target, ones), strict=True))

    def in_input_order(self, predictions: Iterator[JsonObject]) -> Iterator[JsonObject]:
        """For a loader whose `stream_inputs` gathers rows from all over the file."""
        return predictions

    def for_inputs(self, inputs: Sequence[Input | str]) -> Self:
        """A loader over strings from the command line, or over what `read_inputs` gave."""
        try:
            rows = [(torch.tensor(json.loads(str(text)), dtype=torch.float32), 0) for text in inputs]
        except (ValueError, TypeError, RuntimeError):
            raise DataError(
                f"{type(self).__name__} takes JSON lists of numbers, not {shorten(str(inputs))}. "
                "Give it a for_inputs method to predict on anything else."
            ) from None
        loader = self.for_evaluation(rows)
        loader.collate_fn = default_collate
        return loader

    def readable(self, output: Output, batch: MicroBatch) -> Sequence[JsonObject | None]:
        """One JSON object per example, with its result under "prediction". None leaves an example out."""
        values = cast(Nested, output)
        if isinstance(values, Mapping):  # without entries for the batch as a whole, such as an auxiliary loss
            values = {key: value for key, value in values.items() if has_rows(value, len(batch.indices))} or values
        rows = [take_rows(values, [row]) for row in range(count_rows(values))]
        return [{"prediction": map_tensors(lambda tensor: tensor[0].tolist(), row)} for row in rows]

    def report(self, predictions: list[JsonObject]) -> list[Section]:
        """This recipe's part of report.html, from the rows that `readable` gave."""
        return [examples(predictions)]

    def usage(self, model: nn.Module) -> str:
        """For the model card: Python code that loads the exported model NAME, and defines `predict`."""
        return ""

    # Hooks for trainer.teacher: see docs/distillation.md.

    takes_pseudo_targets = False  # whether it has `with_targets`

    def for_unlabelled(self) -> Self:
        """A loader over data_files.unlabelled. Any targets will do, so long as they mark what is predicted."""
        raise ConfigError(f"data_loader.data_files.unlabelled: {type(self).__name__} has no for_unlabelled method.")

    def inputs_at(self, index: int) -> Sequence[Input | str]:
        """What `for_inputs` takes to make that example's input again: one thing, or two texts. Empty if unknown."""
        return ()

    def opening_at(self, index: int) -> Sequence[object]:
        """An unlabelled row that has this in common with a validation or test example is left out."""
        return self.inputs_at(index)

    def with_targets(self, inputs: Sequence[Input], targets: Sequence[str], source: str) -> Self:
        """A loader with an example to train on for each input. `source` is what warnings call them."""
        raise NotImplementedError


@dataclass
class _Task:
    """One step, with all that a spawned worker cannot ask for."""

    batch: np.ndarray
    epoch: int
    rank: int
    world_size: int
