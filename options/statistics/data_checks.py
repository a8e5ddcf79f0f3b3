"""Signs that a classifier's labels and texts are not what the user takes them for."""

import itertools
import re
import unicodedata
from collections import Counter

import numpy as np

from data_loader.data_loaders import TextClassificationLoader, TextDataset
from data_loader.labels import MULTI_LABEL, LabelLayout
from data_loader.readers import Record
from data_loader.text_loader import warn_about_overlap, warn_about_tokens
from utils.errors import shorten
from utils.log import log
from utils.pretrained import unknown_token_id


def warn_about_odd_labels(layout: LabelLayout, counts: Counter[str]) -> None:
    """`counts` holds the number of rows of each label."""
    spellings: dict[str, str] = {}
    for label, count in sorted(counts.items()):
        if layout.ignored is None and layout.advice_on(label):
            log.warning("The label %r of %d rows is trained as a class. %s", label, count, layout.advice_on(label))
        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().removesuffix("."), label)
        if first != label:
            problem = "These labels differ only in case, width or a full stop, and are separate classes"
            log.warning(
                "%s: %r (%d rows), %r (%d rows).", problem, shorten(first), counts[first], shorten(label), count
            )

    joined = [
        label
        for label in counts
        if re.fullmatch(r"\[.*,.*]", label)
        or (len(parts := re.split(" *[,;|] *", label)) > 1 and counts.keys() >= set(parts))
    ]
    if joined and not layout.separator:
        log.warning(
            f"{len(joined)} labels look like several joined, such as {shorten(joined[0])!r}, and each is trained "
            f"as a class of its own. For several labels to a row, add {MULTI_LABEL}"
        )
    if len(counts) > max(20, counts.total() / 2):
        log.warning(
            f"{layout.column!r} has {len(counts)} labels in {counts.total()} rows. Is it the right column? "
            'For a number to predict, set data_loader.type to "TextRegressionLoader".'
        )


def warn_about_shared_texts(loader: TextClassificationLoader, rows: dict[str, list[Record]]) -> None:
    splits = dict(rows)
    if loader.held_out is not None:
        splits["train"] = [rows["train"][index] for index in loader.sampler]
        splits["valid"] = [rows["train"][index] for index in loader.held_out]
    warn_about_overlap(
        {split: [(loader._texts(row), row.place) for row in records] for split, records in splits.items()}
    )


def warn_about_texts(loader: TextClassificationLoader, dataset: TextDataset, source: str) -> None:
    # A text that fills max_length was truncated only if it grows when it is given room for one more token.
    full = list(itertools.compress(dataset.records, dataset.lengths == loader.max_length))
    cut = sum(
        len(example["input_ids"]) > loader.max_length for example in loader._tokenize(full, loader.max_length + 1)
    )

    ids = np.concatenate([example["input_ids"] for example in dataset.inputs])
    text_tokens = len(ids) - len(dataset) * loader._special_tokens
    unknown = np.sum(ids == unknown_token_id(loader.tokenizer))
    warn_about_tokens(source, len(dataset), cut, text_tokens, unknown, f"max_length ({loader.max_length})")
