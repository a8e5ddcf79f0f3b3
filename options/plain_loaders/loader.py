"""A BaseDataLoader around a plain torch DataLoader."""

from collections.abc import Iterable, Iterator, Sized

import numpy as np

from base.base_data_loader import BaseDataLoader
from base.batching import MicroBatch
from base.contracts import Batch
from options.fast_paths.shielding import iterate_shielded
from utils.errors import ConfigError, DataError
from utils.hardware.processes import world_size
from utils.seeding import derive_seed, preserve_cpu_generators, seed_cpu
from utils.tensors import count_rows
from utils.types import Json


class PlainLoader(BaseDataLoader):
    """One process and no micro-batches. It resumes by replaying the epoch from its start."""

    loads_by_index = False

    def __init__(self, loader: Iterable[Batch], seed: int) -> None:
        if world_size() > 1:
            raise ConfigError("A plain DataLoader cannot be shared among processes. Subclass BaseDataLoader.")
        super().__init__(np.empty(0), batch_size=1, seed=seed)
        self.loader = loader

    def __len__(self) -> int:
        try:
            if isinstance(self.loader, Sized):
                return len(self.loader)
        except TypeError:  # a DataLoader's length is that of its data set, which may have none
            pass
        raise ConfigError("The data loader needs a length, to know where an epoch ends.")

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.loader)

    def split_validation(self) -> Json:
        """A copy of victoresque's BaseDataLoader has this method too."""
        return getattr(self.loader, "split_validation", super().split_validation)()

    def steps(self, epoch: int, start: int = 0) -> Iterator[list[MicroBatch]]:
        if any(self.micro_limits) and not self.evaluating:
            raise ConfigError("A plain DataLoader cannot be cut into micro-batches. Subclass BaseDataLoader.")
        if start >= len(self):
            return
        step = 0
        rows = 0
        for step, (data, target) in enumerate(self._seeded_batches(epoch), 1):
            indices = list(range(rows, rows + count_rows(target)))
            rows += len(indices)
            if step > start:
                yield [MicroBatch(data, target, indices)]
        if not self.evaluating and step < len(self):
            raise DataError(f"The data loader gave {step} batches, but its length is {len(self)}.")

    def _seeded_batches(self, epoch: int) -> Iterator[Batch]:
        """Each batch is read under a seed of its own, so that its transforms do not depend on the last dropout."""
        epoch_seed = derive_seed(self.seed, "order", 0 if self.evaluating else epoch)
        for owner in (self.loader, getattr(self.loader, "sampler", None)):
            if own_generator := getattr(owner, "generator", None):
                own_generator.manual_seed(epoch_seed)
        batches = iterate_shielded(self.loader)
        seed = epoch_seed
        step = 0
        while True:
            with preserve_cpu_generators():
                seed_cpu(seed)
                batch = next(batches, None)
            if batch is None:
                return
            yield batch
            step += 1
            seed = derive_seed(epoch_seed, step)
