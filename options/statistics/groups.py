"""The groups of the scored examples. Rows of one author or document go together, so intervals resample whole groups."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from base import BaseDataLoader
from base.evaluation import Evaluation
from data_loader.readers import Record, is_empty
from data_loader.text_loader import TextLoader, group_of
from options.statistics.tested_rows import column_values
from utils.config.paths import args_of
from utils.errors import UserError
from utils.text.records import fold
from utils.types import Config, Json


class _Sentence(Protocol):
    record: Record


@runtime_checkable
class KeepsSentences(Protocol):
    """A tagger's data set. In a CoNLL file, a sentence's group is in no column, and only its record has it."""

    sentences: Sequence[_Sentence]


def group_column(config: Config) -> str | None:
    return args_of(config, "data_loader").get("group_column")


def groups_of(loader: BaseDataLoader, result: Evaluation, config: Config) -> np.ndarray | None:
    """Return each example's group, numbered from 0 as they first occur, so that two runs number them alike.

    An example with no group is one of its own. None means that there are groups, and that the loader cannot tell them.
    """
    column = group_column(config)
    if not column:
        return np.arange(loader.n_samples)
    if (keys := getattr(loader.dataset, "group_keys", None)) is not None:
        values = keys[np.sort(loader.sampler)].tolist()
    else:
        values = column_values(column, loader, result, config)
    if all(value is None for value in values) and isinstance(loader.dataset, KeepsSentences):
        values = [loader.dataset.sentences[index].record.get(fold(column)) for index in np.sort(loader.sampler)]
    if all(value is None for value in values) and _has_groups(loader, column):
        return None
    numbers: dict[str | int, int] = {}
    names = (_name(value) or place for place, value in enumerate(values))
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def _name(value: Json) -> str:
    if isinstance(value, list) and value:  # of each word, in a file with a word to a row
        value = value[0]
    return "" if is_empty(value) else group_of(Record({"group": str(value).strip()}, "", 0), "group")


def _has_groups(loader: BaseDataLoader, column: str) -> bool:
    """Return whether its rows were held out by their groups, or come from a file with that column."""
    if loader.held_out_record:
        return True
    for files in list(loader.fingerprints().values())[-1:]:  # the scored split comes after any training one
        with contextlib.suppress(UserError):
            if isinstance(loader, TextLoader):
                return any(next(loader.files.records(Path(name), [column]), None) for name in files)
    return False
