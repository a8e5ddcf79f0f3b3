"""Labels that are unlikely to be meant as classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from data_loader.labels import MULTI_LABEL, LabelLayout, sort_labels
from utils.errors import DataError, shorten


def check_classes(layout: LabelLayout, counts: Counter[str]) -> None:
    """Refuse labels that are unlikely to be meant as classes. `counts` holds the number of rows of each."""
    for problem in _doubts(layout, counts):
        raise DataError(
            f"{layout.column!r}: {problem}\nIf these are the classes that you want, "
            "list them in data_loader.args.label_names."
        )


def _doubts(layout: LabelLayout, counts: Counter[str]) -> Iterator[str]:
    # -1 and - belong to a scale that has its other end too.
    is_scale = "+" in counts or f"-{sort_labels(counts)[-1]}" in counts
    spellings: dict[str, str] = {}
    for label in sorted(counts):
        shown = f"the label {shorten(label)!r}, of {counts[label]} rows,"
        if layout.ignored is None and layout.advice_on(label) and not (is_scale and label in ("-", "--", "-1")):
            yield f"{shown} may not be a class. {layout.advice_on(label)}"

        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().removesuffix("."), label)
        if first != label:
            yield f"{shown} differs from {shorten(first)!r} only in case, width or a full stop. Mend the file."

        listed, worded = re.split(r"[,;|](?=\S)", label), re.split("[ ,;|/]+", label)
        is_joined = (listed[1:] and counts.keys() & listed) or (worded[1:] and counts.keys() >= set(worded))
        if not layout.separator and (is_joined or re.fullmatch(r"\[.*,.*]", label)):
            yield f"{shown} looks like several. For several labels to a row, add {MULTI_LABEL}"

    if len(counts) > max(20, counts.total() / 2):
        yield (
            f"it has {len(counts)} labels in {counts.total()} rows. Check data_loader.args.label_column, "
            'or for a number to predict, set data_loader.type to "TextRegressionLoader".'
        )
