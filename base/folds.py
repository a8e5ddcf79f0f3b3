"""Cross-validation folds, and the nested training sets of a learning curve. Both follow from split_seed alone."""

from dataclasses import dataclass

import numpy as np

from base.batching import interleave_classes
from utils.config.validation import is_fraction
from utils.errors import ConfigError
from utils.log import log
from utils.seeding import generator


@dataclass(frozen=True)
class Fold:
    number: int  # from 0
    of: int


def checked_fold(folds: int | None, fold: int | None) -> Fold | None:
    """From the loader's two arguments."""
    if folds is None:
        if fold is not None:
            raise ConfigError("data_loader.args.fold needs data_loader.args.folds, the number of folds.")
        return None
    if folds < 2:
        raise ConfigError("data_loader.args.folds must be 2 or more.")
    if (fold or 0) >= folds:
        raise ConfigError(f"data_loader.args.fold: {folds} folds are numbered from 0 to {folds - 1}.")
    return Fold(fold or 0, folds)


def assign_folds(clusters: np.ndarray, classes: np.ndarray | None, folds: int, rng: np.random.Generator) -> np.ndarray:
    """The fold of each row. Rows that share a number in `clusters` share a fold, and classes are spread evenly."""
    sizes = np.bincount(clusters)
    if len(sizes) < folds:
        raise ConfigError(f"data_loader.args.folds: {len(sizes)} different texts or groups cannot fill {folds} folds.")
    if classes is None:
        classes = np.zeros_like(clusters)
    rows_of_cluster = np.split(np.argsort(clusters, kind="stable"), np.cumsum(sizes)[:-1])

    # The largest first, each to the fold that has the fewest rows of its classes, and then the fewest in all.
    shuffled = rng.permutation(len(sizes))
    largest_first = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    class_counts = np.zeros((folds, classes.max() + 1), dtype=np.int64)
    fold_sizes = np.zeros(folds, dtype=np.int64)
    fold_of_row = np.zeros_like(clusters)
    for cluster in largest_first:
        rows = rows_of_cluster[cluster]
        rows_alike = class_counts[:, classes[rows]].sum(1)
        fold = np.lexsort((fold_sizes, rows_alike))[0]
        fold_of_row[rows] = fold
        fold_sizes[fold] += len(rows)
        np.add.at(class_counts[fold], classes[rows], 1)
    return fold_of_row


def training_subset(indices: np.ndarray, size: float, classes: np.ndarray | None, split_seed: int) -> np.ndarray:
    """`size` of them, or that fraction. They are the start of one order, so a smaller set lies within a larger."""
    count = int(size)
    if is_fraction(size):
        count = max(1, round(size * len(indices)))
    elif count == 1:
        log.warning("data_loader.args.train_size is 1, which is one example. For all of them, write 1.0.")
    if count > len(indices):
        log.warning("data_loader.args.train_size is %d, but there are only %d training examples.", count, len(indices))
    rng = generator(split_seed, "train size")
    order = rng.permutation(len(indices))
    if classes is not None:  # one of each class, and then all in proportion
        order = interleave_classes(order, classes[indices], rng)[::-1]
    return np.sort(indices[order[:count]])
