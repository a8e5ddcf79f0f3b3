"""A description of the data, for the start of a run."""

import numpy as np

from base.base_data_loader import BaseDataLoader
from data_loader.data_loaders import TextClassificationLoader, TextDataset
from options.statistics.terminal import as_text
from utils.errors import shorten
from utils.log import log
from utils.publish.sections import Table

RAREST = 5


def describe_data(**loaders: object) -> None:
    """Log each split's size and, for a classifier, its classes and the share of its texts that are truncated."""
    splits = {split: loader for split, loader in loaders.items() if isinstance(loader, BaseDataLoader)}
    train = splits["train"]
    if not isinstance(train, TextClassificationLoader) or not isinstance(train.dataset, TextDataset):
        log.info("Examples: %s.", ", ".join(f"{loader.n_samples:,} {split}" for split, loader in splits.items()))
        return

    rows = []
    for split, loader in splits.items():
        assert isinstance(loader, TextClassificationLoader)
        counts = _class_counts(loader)
        truncated = f"{loader.dataset.is_truncated[loader.sampler].mean():.1%}"
        rows.append([split, loader.n_samples, None if counts is None else int(np.count_nonzero(counts)), truncated])

    note = ""
    if (counts := _class_counts(train)) is not None:
        rarest = (
            f"{shorten(train.label_names[index])} ({counts[index]:,})" for index in counts.argsort(stable=True)[:RAREST]
        )
        note = f"The rarest classes in training: {', '.join(rarest)}. The commonest has {counts.max():,} rows."
    log.info("%s", as_text(Table("The data", ["split", "rows", "classes", "truncated"], rows, note)))


def _class_counts(loader: TextClassificationLoader) -> np.ndarray | None:
    """Return the rows of each class. None in regression."""
    targets = loader.dataset.targets[loader.sampler]
    if targets.ndim == 2:
        return targets.sum(0).astype(np.int64)
    return np.bincount(targets, minlength=len(loader.label_names)) if targets.dtype.kind == "i" else None
