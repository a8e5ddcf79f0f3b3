"""Choosing the rows to hold out for validation, and keeping to that choice for the rest of a run.

A checkpoint keeps a hash of each held-out text. Whatever then happens to the file or the settings, only those texts
are scored as held out, so a row that the run has trained on never is.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
import torch

from base.batching import hold_out, interleave_classes
from base.seen_rows import NO_KEYS, is_seen
from base.seen_rows import text_key as text_key  # for loaders
from utils.errors import CheckpointError, ConfigError, DataError, format_names
from utils.log import log
from utils.options import load_option
from utils.run.trust import texts_in
from utils.seeding import generator
from utils.types import Checkpoint, State

SPLIT_SEED = 42
KEEPS_PARENT_SPLIT = "--init: the same rows are held out as in that run, which has trained on the others."
WAY_OUT = "Name a validation file in data_loader.data_files.valid, or give test.py a file with --data."


class RunHistory:
    """What earlier training has done with the data, which decides the rows that may be held out.

    `checkpoint` is the one being resumed or tested, and `init_checkpoint` the one that --init starts from.
    Either may be empty. Only what they say of the data is kept, as a loader is sent to its workers.
    """

    def __init__(self, checkpoint: Checkpoint | None = None, init_checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint = _about_data(checkpoint or {})
        self.init_checkpoint = _about_data(init_checkpoint or {})
        # The keys of the rows that the weights have seen: see base/seen_rows.py.
        self.seen: np.ndarray = np.asarray((checkpoint or init_checkpoint or {}).get("seen", NO_KEYS))
        # A run keeps to the rules that it began under, where newer ones would change what it trains on.
        self.has_old_rules = bool(checkpoint and checkpoint.get("rules_version", 1) < 2)
        # The sha256 of each file that the run has read.
        self.known_files = texts_in([self.checkpoint.get("data_files"), (checkpoint or {}).get("known_files")])


def _about_data(checkpoint: Checkpoint) -> Checkpoint:
    kept = {key: value for key, value in checkpoint.items() if key in ("config", "data_files", "held_out")}
    return cast(Checkpoint, kept)


class Fold(Protocol):
    """The fold to hold out, in cross-validation. See options/sweeps."""

    def rows(self, clusters: np.ndarray, classes: np.ndarray | None, split_seed: int) -> np.ndarray: ...


def fold_of(folds: int | None, fold: int | None) -> Fold | None:
    """Return the fold that a loader's two arguments ask for."""
    if folds is None and fold is None:
        return None
    return load_option("sweeps", "data_loader.args.folds").checked_fold(folds, fold)


@dataclass
class Rows:
    """What a split needs to know of the rows. Each array has an entry for every row."""

    count: int
    classes: np.ndarray | None = None  # for a stratified split
    keys: np.ndarray | None = None  # the text_key of each. Without these, a row is known by its position.
    groups: np.ndarray | None = None  # the text_key of each one's group
    file_digests: Sequence[str] | None = None  # the sha256 of the training files, where there are any
    columns: Sequence[str] = ()  # those that the keys were made from
    row_keys: np.ndarray | None = None  # [rows, 2], of the text and of the tokens: see base/seen_rows.py

    def identities(self) -> np.ndarray:
        return np.arange(self.count) if self.keys is None else self.keys

    def digest(self) -> str:
        return hashlib.sha256(self.identities().astype("<i8").tobytes()).hexdigest()


@dataclass
class Split:
    kept: np.ndarray  # the indices to train on
    held_out: np.ndarray
    record: State  # for the checkpoint


def split_rows(rows: Rows, amount: float, split_seed: int, history: RunHistory, fold: Fold | None = None) -> Split:
    """Hold out the rows that the run did before, or else `fold`, or else `amount`: a fraction or a number."""
    if not history.checkpoint:
        return _new_split(rows, amount, split_seed, history, fold)

    record = remembered(history.checkpoint, rows.file_digests)
    if "format_1" in record:  # it drew single rows, by the run's own seed
        rng = generator(record["format_1"]["seed"], "split")
        _, held_out = hold_out(rows.count, record["format_1"]["amount"] or amount, rng, rows.classes)
        split = _split_of(rows, held_out)
    else:
        split = _split_as_recorded(rows, record)

    if rows.groups is not None:  # a group may have gained a row that is trained on
        split.held_out = split.held_out[~np.isin(rows.groups[split.held_out], rows.groups[split.kept])]
    return split


def _new_split(rows: Rows, amount: float, split_seed: int, history: RunHistory, fold: Fold | None) -> Split:
    # With --init on the same data, keep the earlier run's split: its weights have learnt all the other rows.
    record = history.init_checkpoint.get("held_out") or {}
    is_comparable = (
        not fold and rows.keys is not None and "keys" in record and record.get("columns") == list(rows.columns)
    )
    if is_comparable and 2 * np.isin(record["keys"].numpy(), rows.identities()).sum() > len(record["keys"]):
        log.info(KEEPS_PARENT_SPLIT)
        return _split_as_recorded(rows, record)

    if fold:
        return _split_of(rows, fold.rows(_clusters(rows), rows.classes, split_seed))
    return _split_of(rows, _draw(rows, amount, generator(split_seed, "split"), history.seen))


def _split_as_recorded(rows: Rows, record: State) -> Split:
    if not record.keys() >= ({"keys", "indices"} if record.get("digest") else {"keys"}):
        raise CheckpointError("The checkpoint's record of its held-out rows is damaged.")
    if record.get("digest") != rows.digest():
        return _find_again(rows, record)
    indices = record["indices"].numpy().copy()  # a view would dangle once the tensor is sent to a worker
    if not 0 < len(indices) < rows.count or not np.isin(indices, np.arange(rows.count)).all():
        raise CheckpointError("The checkpoint's record of its held-out rows is damaged.")
    return _split_of(rows, indices)


def remembered(checkpoint: Checkpoint, file_digests: Sequence[str] | None) -> State:
    """The checkpoint's record of what it held out. Raises if no row can be known to be untrained."""
    record = checkpoint.get("held_out")
    if not record:
        raise ConfigError(f"data_loader.args.validation_split: this run has trained on every row. {WAY_OUT}")
    if "format_1" not in record:
        return record

    if changed := record["format_1"].get("changed"):
        raise ConfigError(
            f"data_loader: {format_names(changed)} changed, "
            "and this checkpoint is too old to say which rows it held out. "
            f"Resume once with the earlier settings, which records them. Or: {WAY_OUT}"
        )
    before = list(checkpoint.get("data_files", {}).get("train", {}).values())
    if before and file_digests is not None and before != list(file_digests):
        raise DataError(
            "The training data has changed, and this checkpoint is too old to say which rows it held out. "
            f"Put the earlier file back for one resume, which records them. Or: {WAY_OUT}"
        )
    return record


def check_columns(record: State, columns: Sequence[str]) -> None:
    """A trained row may have, in another column, the very text by which a held-out row is known."""
    before = record.get("columns", [])
    if before != list(columns):
        raise ConfigError(
            f"data_loader.args: this run knows its held-out rows by {format_names(map(repr, before)) or 'position'}, "
            f"and cannot find them by {format_names(map(repr, columns)) or 'position'}. {WAY_OUT}"
        )


def _split_of(rows: Rows, held_out: np.ndarray) -> Split:
    kept = np.delete(np.arange(rows.count), held_out)
    identities = rows.identities()
    record = {
        "digest": rows.digest(),
        "indices": torch.tensor(held_out),
        "columns": list(rows.columns),
        "keys": _only_held_out(identities, kept, held_out),
    }
    if rows.groups is not None:
        record["groups"] = _only_held_out(rows.groups, kept, held_out)
    return Split(kept, held_out, record)


def _only_held_out(values: np.ndarray, kept: np.ndarray, held_out: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.setdiff1d(values[held_out], values[kept]))


def _find_again(rows: Rows, record: State) -> Split:
    """The rows have changed. New ones are trained on, unless they belong with one that is held out."""
    check_columns(record, rows.columns)
    is_held_out = np.isin(rows.identities(), record["keys"].numpy())
    is_kept = ~is_held_out
    if rows.groups is not None and "groups" in record:
        is_kept &= ~np.isin(rows.groups, record["groups"].numpy())  # new rows of a held-out group go to neither side

    if not is_held_out.any() or not is_kept.any():
        raise DataError(f"The training data has lost the rows that this run held out, or all the others. {WAY_OUT}")
    if rows.keys is None:
        raise DataError(
            "The number of training examples has changed, and they are known only by position, so the held-out ones "
            "cannot be found again. Give the data set text_keys for a new run, or put the earlier data back."
        )
    # The keys stay, so a held-out row that is gone for now is still never trained on. The indices go: a row among
    # them whose text was on both sides is trained on from here.
    record = {name: value for name, value in record.items() if name not in ("digest", "indices")}
    return Split(np.flatnonzero(is_kept), np.flatnonzero(is_held_out), record)


def _draw(rows: Rows, amount: float, rng: np.random.Generator, seen: np.ndarray) -> np.ndarray:
    """Copies and groups go together, and no `seen` row goes at all, so the amount is met as nearly as that allows."""
    clusters = _clusters(rows)
    sizes = np.bincount(clusters)
    _, single_rows = hold_out(rows.count, amount, rng, rows.classes)
    seen_clusters = NO_KEYS if rows.row_keys is None else clusters[is_seen(rows.row_keys, seen)]
    if len(sizes) == rows.count and not len(seen_clusters):
        return single_rows

    order = rng.permutation(len(sizes))
    candidates = order[:-1]
    if rows.classes is not None:
        _, first_rows = np.unique(clusters, return_index=True)
        order = interleave_classes(order, rows.classes[first_rows], rng)  # by the class of each one's first row
        candidates = _spare_clusters(order, clusters, rows.classes)
    candidates = candidates[~np.isin(candidates, seen_clusters)]
    if not len(candidates):
        raise ConfigError(
            "data_loader.args.validation_split: no row can be held out. "
            "Copies of a text and the rows of one group_column "
            "stay on one side, each class keeps a training row, "
            "and rows that --init or a teacher has trained on do not "
            f"count, unless score_trained_rows is true. {WAY_OUT}"
        )

    chosen = []
    missing = len(single_rows)
    for cluster in candidates:
        if sizes[cluster] < 2 * missing:  # which brings the total nearer to the amount
            chosen.append(cluster)
            missing -= sizes[cluster]
        if missing <= 0:
            break
    chosen = chosen or [candidates[sizes[candidates].argmin()]]
    return np.flatnonzero(np.isin(clusters, chosen))


def _spare_clusters(order: np.ndarray, clusters: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """`order` without the last cluster that each class occurs in, so that every class keeps a training row."""
    place_of_row = np.argsort(order)[clusters]
    last_place = np.zeros(classes.max() + 1, dtype=np.int64)
    np.maximum.at(last_place, classes, place_of_row)
    return np.delete(order, last_place[np.unique(classes)])


def _clusters(rows: Rows) -> np.ndarray:
    """Return a number for each row, from 0, that it shares with those linked to it by texts and groups."""
    labels = rows.identities()
    if rows.row_keys is not None:  # texts that give the same tokens count as the first of them
        _, first, inverse = np.unique(rows.row_keys[:, -1], return_index=True, return_inverse=True)
        labels = labels[first[inverse]]
    if rows.groups is not None:
        # Union-find over the groups: a text that occurs in two of them joins them.
        parent: dict[int, int] = {}

        def root(group: int) -> int:
            while parent.setdefault(group, group) != group:
                parent[group] = parent[parent[group]]
                group = parent[group]
            return group

        group_of_text: dict[int, int] = {}
        for key, group in zip(labels.tolist(), rows.groups.tolist(), strict=True):
            parent[root(group)] = root(group_of_text.setdefault(key, group))
        labels = np.array(list(map(root, rows.groups.tolist())))
    return np.unique(labels, return_inverse=True)[1]
