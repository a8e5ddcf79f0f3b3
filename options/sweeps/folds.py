"""Cross-validation folds, which follow from split_seed alone."""

from dataclasses import dataclass

import numpy as np

from utils.errors import ConfigError
from utils.seeding import generator


@dataclass(frozen=True)
class HeldOutFold:
    number: int  # from 0
    of: int

    def rows(self, clusters: np.ndarray, classes: np.ndarray | None, split_seed: int) -> np.ndarray:
        fold_of_row = assign_folds(clusters, classes, self.of, generator(split_seed, "folds"))
        return np.flatnonzero(fold_of_row == self.number)


def checked_fold(folds: int | None, fold: int | None) -> HeldOutFold | None:
    """Return the fold that the loader's two arguments name, or None if they name none."""
    if folds is None:
        if fold is not None:
            raise ConfigError("data_loader.args.fold needs data_loader.args.folds, the number of folds.")
        return None
    if folds < 2:
        raise ConfigError("data_loader.args.folds must be 2 or more.")
    if (fold or 0) >= folds:
        raise ConfigError(f"data_loader.args.fold: {folds} folds are numbered from 0 to {folds - 1}.")
    return HeldOutFold(fold or 0, folds)


def assign_folds(clusters: np.ndarray, classes: np.ndarray | None, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's fold. Rows that share a number in `clusters` share a fold, and classes are spread evenly."""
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
