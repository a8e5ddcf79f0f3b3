"""A table of predictions for the report."""

from collections.abc import Sequence

from utils.publish.sections import Table
from utils.types import JsonObject


def examples(predictions: Sequence[JsonObject], most: int = 50) -> Table:
    """Rows spread evenly through the data, with those of their fields that fit in a cell."""
    count = min(most, len(predictions))
    rows = [predictions[index * len(predictions) // count] for index in range(count)]
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if all(_fits_a_cell(row.get(key)) for row in rows)]
    note = f"{count} of {len(predictions):,}. All are in predictions.jsonl."
    return Table("Examples", columns, [[row.get(key) for key in columns] for row in rows], note)


def _fits_a_cell(value: object) -> bool:
    """A plain value does, and so does a list of them."""
    return not any(isinstance(item, dict | list) for item in (value if isinstance(value, list) else [value]))
