import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, Self, TypeVar, cast

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import nn
from torch.utils.data import default_collate

from base import batching
from base.batching import MicroBatch, Plan
from base.contracts import Batch, Dataset
from base.holding_out import SPLIT_SEED, Fold, Rows, RunHistory, Split, fold_of, split_rows
from base.seen_rows import NO_KEYS, is_seen
from utils.errors import ConfigError, DataError, shorten
from utils.hardware.processes import rank, world_size
from utils.log import log
from utils.options import has_option, load_option
from utils.pretrained import Tokenizer
from utils.publish.sections import Section
from utils.seeding import derive_seed, generator, preserve_cpu_generators, seed_cpu
from utils.tensors import count_rows, has_rows, map_tensors, take_rows
from utils.text.files import read_lines
from utils.types import Json, JsonObject, Nested, State
from utils.validation import StepsOrFraction, validate

Input = TypeVar("Input")  # one thing to predict on, as `read_inputs` gives it
Output = TypeVar("Output")  # what the model's `predict` returns for a batch
OutputsOn = Callable[["BaseDataLoader"], Iterator[tuple[MicroBatch, Nested]]]  # see Evaluator.outputs_on

EVAL_BATCH_SIZE = 128  # the most, unless the config says otherwise


class BaseDataLoader(Generic[Input, Output]):
    """Batches of (data, target) whose content depends on the seed, the epoch and the step, and on nothing else."""

    # What a subclass may declare.
    tokenizer: Tokenizer = None
    decides: Sequence[str] = ()  # names from `describe` that the config may not set again for the model or the loss
    fixed_by_weights: Sequence[str] = ()  # arguments that --set may not change for a checkpoint
    input_types: type | tuple[type, ...] = str  # what `predict` takes, if there is a tokenizer
    loads_by_index = True  # false if batches come only in turn, so that reading one to try it would use it up

    run_history: RunHistory | None = None
    held_out_record: State | None = None  # which rows are held out, for the checkpoint
    fold: Fold | None = None  # the one to hold out, in cross-validation
    score_trained_rows = False
    rows_left_out = 0  # of the scores, as the weights have seen them
    inputs_before = 0  # when a file is predicted in parts, how many inputs the earlier ones had

    def __init__(
        self,
        dataset: Dataset,
        batch_size: PositiveInt | None = None,
        shuffle: bool = True,
        validation_split: NonNegativeFloat | None = 0.0,
        num_workers: NonNegativeInt | None = 0,
        collate_fn: Callable[..., object] | None = None,
        *,
        max_tokens: PositiveInt | None = None,
        group_by_length: bool = True,
        drop_last: bool = False,
        eval_batch_size: PositiveInt | None = None,
        eval_max_tokens: PositiveInt | None = None,
        seed: int | None = None,
        split_seed: NonNegativeInt = SPLIT_SEED,
        folds: PositiveInt | None = None,
        fold: NonNegativeInt | None = None,
        train_size: StepsOrFraction | None = None,
        score_trained_rows: bool = False,
        run_history: RunHistory | None = None,
    ) -> None:
        # A subclass with no annotations passes its arguments on unchecked.
        self.batch_size = validate(batch_size, PositiveInt | None, "data_loader.args.batch_size")
        self.num_workers = validate(num_workers, NonNegativeInt | None, "data_loader.args.num_workers") or 0
        validation_split = validate(validation_split, NonNegativeFloat | None, "data_loader.args.validation_split")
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
        self.is_held_out = False  # true for the loader of those rows
        self.validation_split = validation_split or 0.0
        self.split_seed = split_seed
        self.train_size = train_size
        self.score_trained_rows = score_trained_rows
        self.fold = fold_of(folds, fold)
        self.run_history = run_history
        self._choose_rows()

    # Holding out rows

    @property
    def history(self) -> RunHistory:
        return self.run_history or RunHistory()

    def _choose_rows(self) -> None:
        """Set the validation rows aside, and keep train_size of the others."""
        self.sampler = range(len(self.dataset))
        if (self.validation_split or self.fold) and self.n_samples:
            rows = Rows(self.n_samples, self.array("strata"), self.array("text_keys"), self.array("group_keys"))
            rows.row_keys = self.row_keys()
            split = self.split_training_rows(rows, self.validation_split)
            self.sampler = split.kept
            self.held_out = split.held_out
        if self.train_size and self.n_samples:
            self.sampler = load_option("statistics", "data_loader.args.train_size").subset_of(self, self.train_size)

    def split_training_rows(self, rows: Rows, amount: float) -> Split:
        """Choose the rows to hold out, and note them in `held_out_record`."""
        if files := self.fingerprints().get("train"):
            rows.file_digests = list(files.values())
        history = copy.copy(self.history)
        if self.score_trained_rows:
            history.seen = NO_KEYS
        split = split_rows(rows, amount, self.split_seed, history, self.fold)
        self.held_out_record = split.record
        return split

    def follow(self, history: RunHistory) -> None:
        """Hold out the rows that earlier training did, if the constructor was not given `run_history` to do so."""
        if self.run_history or not (history.checkpoint or history.init_checkpoint):
            return
        self.run_history = history
        if self.held_out is not None:
            self._choose_rows()
        elif (
            self.held_out_record
            and history.checkpoint
            and repr(self.held_out_record) != repr(history.checkpoint.get("held_out"))
        ):
            raise ConfigError(
                f"{type(self).__name__} has held out other rows than this run did. "
                "Have its constructor take **options, and pass them on to its parent's."
            )

    def row_keys(self) -> np.ndarray | None:
        """Return [examples, keys], by which the rows of the data set are known."""
        keys = self.array("text_keys")
        return getattr(self.dataset, "row_keys", None if keys is None else keys[:, None])

    def trained_keys(self) -> np.ndarray:
        """Return the keys of the rows that this loader trains on. Override it where an example is not a row."""
        keys = self.row_keys()
        return NO_KEYS if keys is None else keys[self.sampler]

    def without_seen(self, seen: np.ndarray) -> Self:
        """Return this loader for scoring, less the rows that have a key in `seen`. Override it with `trained_keys`."""
        keys = self.row_keys()
        if keys is None or self.score_trained_rows:
            return self
        indices = np.asarray(self.sampler)
        loader = copy.copy(self)
        loader.sampler = indices[~is_seen(keys[indices], seen)]
        loader.rows_left_out = self.n_samples - loader.n_samples
        return loader

    def _check_settings(self) -> None:
        if not self.batch_size and not self.max_tokens:
            raise ConfigError("data_loader.args needs batch_size or max_tokens.")
        if (self.max_tokens or self.eval_max_tokens) and self.lengths is None:
            raise ConfigError("data_loader.args: a token budget needs a data set with `lengths`.")
        is_balanced = self.array("sampling_weights") is not None
        if self.max_tokens and self.shuffle and (is_balanced or not self.group_by_length):
            raise ConfigError("data_loader.args.max_tokens needs group_by_length, and no balanced sampling.")
        if self.drop_last and self.max_tokens:
            raise ConfigError("data_loader.args.drop_last needs batches of one size, so set max_tokens to null.")

    @property
    def n_samples(self) -> int:
        return len(self.sampler)

    @property
    def lengths(self) -> np.ndarray | None:
        return self.array("lengths")

    def array(self, name: str) -> np.ndarray | None:
        """One of the data set's optional arrays. Anything else under that name is its own business."""
        value = getattr(self.dataset, name, None)
        if isinstance(value, np.ndarray) and value.shape == (len(self.dataset),):
            return value
        return None

    def split_validation(self) -> Self | None:
        if self.held_out is None:
            return None
        loader = self.for_evaluation(self.dataset, self.held_out)
        loader.is_held_out = True
        return loader

    def for_evaluation(self, dataset: Dataset | None = None, indices: np.ndarray | None = None) -> Self:
        """This loader over `dataset` (by default its own split): each example once, the same way every time."""
        loader = copy.copy(self)
        loader.evaluating = True
        loader.held_out = None
        if dataset is not None:
            loader.dataset = dataset
            loader.is_held_out = False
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
        weights = self.array("sampling_weights")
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
        tasks = ((plan[number], epoch, rank(), world_size()) for number in numbers)  # a spawned worker has no rank
        if numbers and has_option("fast_paths"):  # whose workers give the same batches, sooner
            return load_option("fast_paths").load_steps(self, self._load_step, tasks, min(self.num_workers, len(plan)))
        return map(self._load_step, tasks)

    def _load_step(self, task: tuple[np.ndarray, int, int, int]) -> list[MicroBatch]:
        return [self.load(*task[:2])] if self.evaluating else self.micro_batches(*task)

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

    def show_example(self) -> str:
        """Return a text for --debug to print."""
        return ""

    def converse(self, model: Json, device: torch.device) -> None:
        """What predict.py does at a terminal, when it is given no input."""
        raise NotImplementedError

    def input_columns(self) -> Sequence[str | list[str]]:
        """Return the columns that the model reads. A TextLoader that names them has its files streamed."""
        return ()

    def read_inputs(self, path: str) -> Sequence[Input | str]:
        """The inputs in an unlabelled file."""
        lines = (line.strip() for _, line in read_lines(Path(path)))
        return [line for line in lines if line]

    def stream_inputs(self, path: str) -> Iterator[tuple[Input | str, JsonObject]]:
        """Each of those, with the other columns of its row. Override it too, for files that are too large to hold."""
        for item in self.read_inputs(path):
            yield item, {}

    def other_columns(self, index: int) -> JsonObject:
        """What else the file says of an example, such as its id. test.py copies that into its prediction."""
        return {}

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

    def prepare_scoring(self, evaluator: Json, config: Json) -> None:
        """Gets the Evaluator and the ConfigParser of test.py or predict.py, for targets that take them to work out."""

    def for_metrics(self, output: Nested, target: Nested, outputs_on: OutputsOn) -> tuple[Nested, Nested]:
        """Return what the whole-set metrics get. Every process calls it, and may run the model on other data."""
        return output, target

    def report(self, predictions: list[JsonObject]) -> list[Section]:
        """This recipe's part of report.html, from the rows that `readable` gave."""
        return [load_option("statistics").examples(predictions)] if has_option("statistics") else []

    def usage(self, model: nn.Module) -> str:
        """For the model card: Python code that loads the exported model NAME, and defines `predict`."""
        return ""

    # Hooks for trainer.teacher: see options/distillation/README.md.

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


def as_loader(loader: Iterable[Batch], seed: int) -> BaseDataLoader:
    if isinstance(loader, BaseDataLoader):
        return loader
    return load_option("plain_loaders", "A loader that is not a BaseDataLoader").PlainLoader(loader, seed)


def held_out_part(loader: BaseDataLoader, seen: np.ndarray, name: str) -> BaseDataLoader:
    """Return a loader without the rows that the weights have seen, or raise if it is left with none."""
    loader = loader.without_seen(seen)
    advice = "To score them anyway, add --set data_loader.args.score_trained_rows=true"
    if not len(loader):
        cause = f" that the weights have not been trained on. {advice}" if loader.rows_left_out else "."
        raise DataError(f"The {name} data has no examples{cause}")
    if loader.rows_left_out:
        log.info(f"{loader.rows_left_out:,} {name} rows are not scored, as the weights are trained on them. {advice}")
    return loader


def files_of(loader: BaseDataLoader) -> dict[str, str]:
    """Return the sha256 of each file that it reads."""
    return {name: digest for files in loader.fingerprints().values() for name, digest in files.items()}
