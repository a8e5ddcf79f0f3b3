"""Signs that a classifier's labels and texts are not what the user takes them for."""

import re
import unicodedata
from collections import Counter

from data_loader.labels import MULTI_LABEL, LabelLayout
from utils.errors import shorten
from utils.log import log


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
