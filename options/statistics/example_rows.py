"""A table of predictions for the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from utils.publish.sections import Table
from utils.types import JsonObject

MOST_WORDS = 200  # of a text that is compared with its reference


def examples(predictions: Sequence[JsonObject], most: int = 50) -> Table:
    """Rows spread evenly through the data, with those of their fields that fit in a cell."""
    count = min(most, len(predictions))
    rows = [predictions[index * len(predictions) // count] for index in range(count)]
    rows = list(map(_with_difference, rows))
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if all(_fits_a_cell(row.get(key)) for row in rows)]
    note = f"{count} of {len(predictions):,}. All are in predictions.jsonl."
    return Table("Examples", columns, [[row.get(key) for key in columns] for row in rows], note)


def _fits_a_cell(value: object) -> bool:
    """A plain value does, and so does a list of them."""
    return not any(isinstance(item, dict | list) for item in (value if isinstance(value, list) else [value]))


@dataclass
class Difference:
    """A cell of (tag, words), where the tag is "del", "ins" or "span"."""

    marked: list[tuple[str, str]]


def _with_difference(row: JsonObject) -> JsonObject:
    """Add, for a generated text, what would turn the nearest of its references into it."""
    references, prediction = row.get("references"), row.get("prediction")
    if not isinstance(prediction, str) or not references or not isinstance(references, list):
        return row
    words = prediction.split()[:MOST_WORDS]
    matchers = [SequenceMatcher(None, str(text).split()[:MOST_WORDS], words, autojunk=False) for text in references]
    nearest = max(matchers, key=SequenceMatcher.ratio)
    reference = str(references[matchers.index(nearest)]).split()

    marked = []
    for kind, start, end, new_start, new_end in nearest.get_opcodes():
        if kind in ("delete", "replace"):
            marked.append(("del", " ".join(reference[start:end])))
        if kind != "delete":
            marked.append(("span" if kind == "equal" else "ins", " ".join(words[new_start:new_end])))
    return row | {"difference": Difference(marked)}
