"""data_loader.args.train_size: training on a part of the rows, to see what more data would bring."""

import numpy as np

from base import BaseDataLoader
from base.batching import interleave_classes
from utils.errors import ConfigError
from utils.seeding import generator
from utils.validation import is_fraction


def subset_of(loader: BaseDataLoader, size: float) -> np.ndarray:
    is_resumed = bool(loader.history.checkpoint)
    return training_subset(np.asarray(loader.sampler), size, loader.array("strata"), loader.split_seed, is_resumed)


def training_subset(
    indices: np.ndarray, size: float, classes: np.ndarray | None, split_seed: int, is_resumed: bool = False
) -> np.ndarray:
    """Return `size` of them, or that fraction. A smaller set lies within a larger."""
    count = max(1, round(size * len(indices))) if is_fraction(size) else int(size)
    if not is_resumed and not is_fraction(size) and not 1 < count <= len(indices):
        raise ConfigError(
            f"data_loader.args.train_size asks for {count} of {len(indices)} examples. "
            "Give a number from 2 to that, or a fraction. For all, write 1.0."
        )
    rng = generator(split_seed, "train size")
    order = rng.permutation(len(indices))
    if classes is not None:  # one of each class, and then all in proportion
        order = interleave_classes(order, classes[indices], rng)[::-1]
    return np.sort(indices[order[:count]])
