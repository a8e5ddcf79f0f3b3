"""Choosing the rows to hold out for validation, and keeping to that choice for the rest of a run.

A checkpoint keeps a hash of each held-out text. Whatever then happens to the file or the settings, only those texts
are scored as held out, so a row that the run has trained on never is.
"""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from base.batching import hold_out, interleave_classes
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.seeding import generator
from utils.types import Checkpoint, State

SPLIT_SEED = 42
_WAY_OUT = "Name a validation file in data_loader.data_files.valid, or give test.py a file with --data."


def text_key(*texts: str) -> int:
    """A signed 64-bit hash, the same on every machine."""
    encoded = "\0".join(texts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "little", signed=True)


@dataclass
class Rows:
    """What a split needs to know of the rows. Each array has an entry for every row."""

    count: int
    classes: np.ndarray | None = None  # for a stratified split
    keys: np.ndarray | None = None  # the text_key of each. Without these, a row is known by its position.
    groups: np.ndarray | None = None  # the text_key of each one's group
    file_digests: Sequence[str] | None = None  # the sha256 of the training files, where there are any

    def identities(self) -> np.ndarray:
        if self.keys is None:
            return np.arange(self.count)
        return self.keys

    def digest(self) -> str:
        return hashlib.sha256(self.identities().astype("<i8").tobytes()).hexdigest()


@dataclass
class Split:
    kept: np.ndarray  # the indices to train on
    held_out: np.ndarray
    record: State  # for the checkpoint


def split_rows(rows: Rows, amount: float, split_seed: int, checkpoint: Checkpoint | None) -> Split:
    """Hold out `amount` (a fraction, or a number of rows), or else the rows that the run of `checkpoint` held out."""
    if checkpoint is None:
        return _split_of(rows, _draw(rows, amount, generator(split_seed, "split")))
    record = remembered(checkpoint, rows.file_digests)
    if "format_1" in record:  # it drew single rows, by the run's own seed
        rng = generator(record["format_1"]["seed"], "split")
        _, held_out = hold_out(rows.count, record["format_1"]["amount"] or amount, rng, rows.classes)
        return _split_of(rows, held_out)
    if record.get("digest") == rows.digest():
        return _split_of(rows, record["indices"].numpy())
    return _find_again(rows, record)


def remembered(checkpoint: Checkpoint, file_digests: Sequence[str] | None) -> State:
    """The checkpoint's record of what it held out. Raises if no row can be known to be untrained."""
    record = checkpoint.get("held_out")
    if not record:
        raise ConfigError(f"data_loader.args.validation_split: this run has trained on every row. {_WAY_OUT}")
    if "format_1" in record and file_digests is not None:
        before = list(checkpoint.get("data_files", {}).get("train", {}).values())
        if before and before != list(file_digests):
            raise DataError(
                "The training data has changed, and this checkpoint is too old to say which rows it held out. "
                f"Put the earlier file back for one resume, which records them. Or: {_WAY_OUT}"
            )
    return record


def _split_of(rows: Rows, held_out: np.ndarray) -> Split:
    kept = np.setdiff1d(np.arange(rows.count), held_out)
    identities = rows.identities()
    untrained = np.setdiff1d(identities[held_out], identities[kept])
    record = {"digest": rows.digest(), "indices": torch.tensor(held_out), "keys": torch.tensor(untrained)}
    return Split(kept, held_out, record)


def _find_again(rows: Rows, record: State) -> Split:
    """The rows have changed. New ones are trained on, unless they belong with one that is held out."""
    is_held_out = np.isin(rows.identities(), record["keys"].numpy())
    if is_held_out.all() or not is_held_out.any():
        raise DataError(f"The training data no longer has the rows that this run held out beside others. {_WAY_OUT}")
    if rows.keys is None:
        log.warning(
            "The number of training examples has changed. The same positions are held out as before, "
            "which keeps trained examples out of validation only if the new ones were added at the end."
        )
    is_kept = ~is_held_out
    if rows.groups is not None:
        joins_held_out = is_kept & np.isin(rows.groups, rows.groups[is_held_out])
        if joins_held_out.any():
            log.warning("%d new rows are left out, as their group is held out for validation.", joins_held_out.sum())
        is_kept &= ~joins_held_out
    # The record stays as it is, so a held-out row that is gone for now is still never trained on.
    return Split(np.flatnonzero(is_kept), np.flatnonzero(is_held_out), record)


def _draw(rows: Rows, amount: float, rng: np.random.Generator) -> np.ndarray:
    """Rows with the same text or the same group go together, so the amount is met as nearly as that allows."""
    clusters = _clusters(rows)
    sizes = np.bincount(clusters)
    _, single_rows = hold_out(rows.count, amount, rng, rows.classes)
    if len(sizes) == rows.count:
        return single_rows

    order = rng.permutation(len(sizes))
    available = len(sizes) - 1
    if rows.classes is not None:  # a cluster counts as of its first row's class, and each class keeps a cluster
        _, first_rows = np.unique(clusters, return_index=True)
        classes = rows.classes[first_rows]
        order = interleave_classes(order, classes, rng)
        available = len(sizes) - len(np.unique(classes))
    if not available and rows.groups is None:  # so few different texts that some must be on both sides
        return single_rows
    if len(sizes) == 1:
        raise ConfigError("data_loader.args.group_column: all the rows are in one group, or linked by equal texts.")

    candidates = order[: available or len(sizes) - 1]
    chosen = []
    missing = len(single_rows)
    for cluster in candidates:
        if sizes[cluster] < 2 * missing:  # which brings the total nearer to the amount
            chosen.append(cluster)
            missing -= sizes[cluster]
    if not chosen:
        chosen = [candidates[sizes[candidates].argmin()]]
    return np.flatnonzero(np.isin(clusters, chosen))


def _clusters(rows: Rows) -> np.ndarray:
    """A number for each row, from 0, that it shares with those linked to it by texts and groups."""
    labels = rows.identities()
    if rows.groups is not None:
        # Union-find over the groups: a text that occurs in two of them joins them.
        parent: dict[Hashable, Hashable] = {}

        def root(group: Hashable) -> Hashable:
            while parent.setdefault(group, group) != group:
                parent[group] = parent[parent[group]]
                group = parent[group]
            return group

        group_of_text: dict[int, int] = {}
        for key, group in zip(labels.tolist(), rows.groups.tolist(), strict=True):
            parent[root(group)] = root(group_of_text.setdefault(key, group))
        labels = np.array([root(group) for group in rows.groups.tolist()])
    return np.unique(labels, return_inverse=True)[1]
