"""Keeping data_files.unlabelled apart from the rows that a run is scored on, whose answers it would be taught."""

from collections.abc import Mapping, Sequence

import numpy as np

from base import BaseDataLoader
from base.experiment import Experiment
from base.seen_rows import row_keys, text_key
from data_loader.readers import Record
from data_loader.text_loader import TextLoader, group_of
from options.distillation.quiet import silenced
from utils.config.lookup import Modules
from utils.errors import DataError, UserError
from utils.log import log
from utils.tensors import tensors_in
from utils.text.records import clean, fold


def unlabelled_rows(loader: BaseDataLoader, config: Experiment, loaders: Modules) -> BaseDataLoader | None:
    """Return a loader over data_files.unlabelled, without the rows that belong with validation or test rows."""
    if not (config["data_loader"].get("data_files") or {}).get("unlabelled"):
        return None
    unlabelled = loader.for_unlabelled()
    scored = [each for each in (loader.split_validation(), _test_loader(config, loaders)) if each is not None]
    is_strict = not (loader.score_trained_rows or loader.history.has_old_rules)

    left_out = unlabelled.rows_left_out
    if unlabelled.inputs_at(0):
        if is_strict:
            scored += _held_out_groups(loader)
        left_out += _leave_out(unlabelled, scored)
    if is_strict and scored:
        unlabelled.rows_left_out = 0
        unlabelled = _without_copies(unlabelled, np.concatenate([keys_of(each).ravel() for each in scored]))
        left_out += unlabelled.rows_left_out

    if not unlabelled.n_samples:
        raise DataError("data_loader.data_files.unlabelled: every row is empty, or is a validation or test input.")
    if left_out:
        log.info(f"{left_out:,} unlabelled rows are validation or test inputs, or of their groups, and are left out.")
    return unlabelled


def _test_loader(config: Experiment, loaders: Modules) -> BaseDataLoader | None:
    try:
        with silenced():
            return config.init_test_loader(loaders)
    except UserError as error:
        reason = "The test data is read now, to keep its inputs out of data_files.unlabelled"
        raise DataError(f"{error}\n{reason}. Fix it, or set data_loader.data_files.test to null.") from None


def _held_out_groups(loader: BaseDataLoader) -> list[BaseDataLoader]:
    """Return a loader over the unlabelled rows whose group is held out, if there are any."""
    groups = (loader.held_out_record or {}).get("groups")
    if groups is None or not isinstance(loader, TextLoader) or not loader.group_column:
        return []
    held_out = set(groups.tolist())
    column = fold(loader.group_column)
    inputs = []
    for path in loader.files.paths("unlabelled"):
        for number, (item, others) in enumerate(loader.stream_inputs(str(path)), 1):
            values = others | (item if isinstance(item, Record) else {})
            row = Record({fold(name): value for name, value in values.items()}, path, number, "row")
            if column not in row:
                raise DataError(
                    f"{row.place}: data_loader.args.group_column needs the column {loader.group_column!r} here too, "
                    "so that no held-out group is taught. Where a row is of none of your groups, any new name will do."
                )
            if text_key(clean(group_of(row, column))) in held_out:
                inputs.append(item)
    with silenced():
        return [loader.for_inputs(inputs)] if inputs else []


def _opening(loader: BaseDataLoader, index: int) -> str:
    """Without spaces, as a text may come both whole and split into words."""
    return "".join(repr(loader.opening_at(index)).split())


def _leave_out(unlabelled: BaseDataLoader, scored: Sequence[BaseDataLoader]) -> int:
    """Drop the rows that are empty, and those that open as a scored one does. Return the number of the latter."""
    held_out = {_opening(loader, index) for loader in scored for index in loader.sampler}
    filled = [index for index in unlabelled.sampler if any(unlabelled.inputs_at(index))]
    unlabelled.sampler = np.array([index for index in filled if _opening(unlabelled, index) not in held_out], int)
    return len(filled) - unlabelled.n_samples


def _without_copies(unlabelled: BaseDataLoader, keys: np.ndarray) -> BaseDataLoader:
    """Return it without the rows that have one of `keys`, such as copies that the tokenizer cannot tell apart."""
    if not unlabelled.n_samples or not unlabelled.inputs_at(0):
        return unlabelled.without_seen(keys)
    is_copy = np.isin(keys_of(unlabelled), keys).any(1)
    unlabelled.sampler = np.asarray(unlabelled.sampler)[~is_copy]
    unlabelled.rows_left_out = int(is_copy.sum())
    return unlabelled


def keys_of(loader: BaseDataLoader) -> np.ndarray:
    """Return the keys of its rows: see base/seen_rows.py. Inputs to predict on may have none yet."""
    if (keys := loader.row_keys()) is not None:
        return keys[loader.sampler]
    if not loader.n_samples or not loader.inputs_at(0):  # an example is no row
        return loader.trained_keys()
    texts = (text_key(*map(str, loader.opening_at(index))) for index in loader.sampler)
    return row_keys(texts, (tokens_at(loader, index) for index in loader.sampler))


def tokens_at(loader: BaseDataLoader, index: int) -> np.ndarray:
    """Return what the model reads of an example, without padding."""
    data = loader.load(np.array([index]), epoch=0).data
    if not isinstance(data, Mapping) or "input_ids" not in data:
        return np.concatenate([tensor.flatten().numpy() for tensor in tensors_in(data)])
    if "attention_mask" in data:
        return data["input_ids"][data["attention_mask"].bool()].numpy()
    return data["input_ids"].flatten().numpy()
