"""The rows that a teacher adds to the training data: unlabelled ones, or ones with targets that it wrote."""

import copy
from dataclasses import replace

import numpy as np

from base import BaseDataLoader
from base.batching import MicroBatch, Unlabelled
from base.contracts import Dataset
from base.seen_rows import NO_KEYS
from utils.errors import ConfigError
from utils.types import Built, JsonObject

DEBUG_ROWS = 64  # of each kind, that --debug has the teacher work on


def training_rows(loader: BaseDataLoader, debug: bool) -> np.ndarray:
    rows = np.asarray(loader.sampler)
    if debug:
        return rows[: max(DEBUG_ROWS, loader.batch_size or 0)]
    return rows


class _Joined:
    """The student's data set, and after it each version of the added rows."""

    def __init__(self, own: Dataset, versions: list[BaseDataLoader]) -> None:
        self.own = own
        self.versions = [(version.dataset, np.asarray(version.sampler)) for version in versions]
        self.added = versions[0].n_samples if versions else 0  # rows in each version
        self.lengths: np.ndarray | None = None
        self.sampling_weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.own) + len(self.versions) * self.added

    def __getitem__(self, index: int) -> object:
        if index < len(self.own):
            return self.own[index]
        version, row = divmod(index - len(self.own), self.added)
        dataset, indices = self.versions[version]
        return dataset[int(indices[row])]


class TaughtLoader(BaseDataLoader):
    """Shuffles the added rows in with `rows` of the student's loader. Each epoch takes their next version."""

    dataset: _Joined
    distillation: object = None  # the Distillation that made it
    unlabelled_keys = NO_KEYS  # of the rows of data_files.unlabelled, which the student is taught too

    def __init__(
        self, loader: BaseDataLoader, rows: np.ndarray, versions: list[BaseDataLoader], has_targets: bool
    ) -> None:
        self.own = loader
        self.versions = versions
        self.first_added = len(loader.dataset)
        self.has_unlabelled = bool(versions) and not has_targets
        super().__init__(
            self._join(rows),
            loader.batch_size,
            loader.shuffle,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            max_tokens=loader.max_tokens,
            group_by_length=loader.group_by_length,
            drop_last=loader.drop_last,
            seed=loader.seed,
            score_trained_rows=loader.score_trained_rows,
            run_history=loader.history,
        )
        self.tokenizer = loader.tokenizer
        self.labelled = rows
        self.sampler = np.concatenate([rows, self.first_added + np.arange(self.dataset.added)])
        self.held_out_record = loader.held_out_record

    def __getstate__(self) -> dict[str, object]:
        """Leave out the teacher and the trainer, as the loader is pickled for spawned workers."""
        return vars(self) | {"distillation": None}

    def _join(self, rows: np.ndarray) -> _Joined:
        joined = _Joined(self.own.dataset, self.versions)
        if self.own.lengths is not None:
            # A row counts as its longest version, so that every epoch has the same number of steps.
            lengths = [version.lengths[version.sampler] for version in self.versions if version.lengths is not None]
            longest = [np.max(lengths, axis=0) for _ in lengths]
            joined.lengths = np.concatenate([self.own.lengths, *longest])
        weights = self.own.array("sampling_weights")
        if weights is not None:  # an added row is drawn as often as the average labelled one
            added_weights = np.full(len(joined) - self.first_added, weights[rows].mean())
            joined.sampling_weights = np.concatenate([weights, added_weights])
        return joined

    def added_row(self, index: int) -> int:
        """Which of the added rows it is, in whichever version."""
        return (index - self.first_added) % self.dataset.added

    def trained_keys(self) -> np.ndarray:
        return np.union1d(self.own.trained_keys(), self.unlabelled_keys)

    def random_batch(self) -> np.ndarray:
        labelled = copy.copy(self)
        labelled.sampler = self.labelled
        return BaseDataLoader.random_batch(labelled)

    def _shards(self, batch: np.ndarray, processes: int) -> list[list[np.ndarray]]:
        """Unlabelled rows get micro-batches of their own, which the recipe's loss never sees."""
        if not self.has_unlabelled:
            return super()._shards(batch, processes)
        labelled = super()._shards(batch[batch < self.first_added], processes)
        unlabelled = super()._shards(batch[batch >= self.first_added], processes)
        return [own + added for own, added in zip(labelled, reversed(unlabelled), strict=True)]

    def load(self, indices: np.ndarray, epoch: int, weight: float = 1.0) -> MicroBatch:
        is_added = indices >= self.first_added
        if not is_added.any():
            return self.own.load(indices, epoch, weight)
        if self.has_unlabelled and not is_added.all():
            raise ConfigError("With data_files.unlabelled, take batches from `steps`, which keeps those rows apart.")
        version = (epoch - 1) % len(self.versions)
        in_version = self.first_added + version * self.dataset.added + (indices - self.first_added) % self.dataset.added
        batch = super().load(np.where(is_added, in_version, indices), epoch, weight)
        if self.has_unlabelled:
            return replace(batch, target=Unlabelled(batch.target))
        return batch

    # The rest is the student's loader's to answer.

    def describe(self) -> JsonObject:
        return self.own.describe()

    def fingerprints(self) -> dict[str, dict[str, str]]:
        return self.own.fingerprints()

    def __getattr__(self, name: str) -> Built:
        if name == "own" or name.startswith("__"):  # while it is being copied or unpickled
            raise AttributeError(name)
        return getattr(self.own, name)
