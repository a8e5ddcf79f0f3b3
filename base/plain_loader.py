"""Lets a plain torch DataLoader stand in for a BaseDataLoader."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from base.base_data_loader import BaseDataLoader
from base.batching import MicroBatch
from utils.errors import ConfigError, DataError
from utils.hardware.processes import world_size
from utils.run.signals import iterate_shielded
from utils.seeding import derive_seed, seed_cpu
from utils.tensors import count_rows


class PlainLoader(BaseDataLoader):
    """One process and no micro-batches. It resumes by replaying the epoch from its start."""

    def __init__(self, loader: Any, seed: int) -> None:
        if world_size() > 1:
            raise ConfigError("A plain DataLoader cannot be shared among processes. Subclass BaseDataLoader.")
        super().__init__(np.empty(0), batch_size=1, seed=seed)
        self.loader = loader

    def __len__(self) -> int:
        try:
            return len(self.loader)
        except TypeError:
            raise ConfigError("The data loader needs a length, to know where an epoch ends.") from None

    def steps(self, epoch: int, start: int = 0) -> Iterator[list[MicroBatch]]:
        if any(self.micro_limits) and not self.evaluating:
            raise ConfigError("A plain DataLoader cannot be cut into micro-batches. Subclass BaseDataLoader.")
        seed = derive_seed(self.seed, "order", 0 if self.evaluating else epoch)
        for owner in (self.loader, getattr(self.loader, "sampler", None)):
            if own_generator := getattr(owner, "generator", None):
                own_generator.manual_seed(seed)
        seed_cpu(seed)
        step = rows = 0
        for step, (data, target) in enumerate(iterate_shielded(self.loader), 1):
            indices = list(range(rows, rows := rows + count_rows(target)))
            if step > start:
                yield [MicroBatch(data, target, indices)]
            seed_cpu(derive_seed(seed, step))  # the next batch's transforms must not depend on this step's dropout
        if not self.evaluating and step < len(self):
            raise DataError(f"The data loader gave {step} batches, but its length is {len(self)}.")


def as_loader(loader: Any, seed: int) -> BaseDataLoader:
    return loader if isinstance(loader, BaseDataLoader) else PlainLoader(loader, seed)
