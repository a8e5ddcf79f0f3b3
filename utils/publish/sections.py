"""The parts that a loader's or a model's `report` may return. They hold plain values, which report.py escapes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from utils.types import JsonObject


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""


@dataclass
class Curves:
    title: str
    x_label: str
    series: dict[str, Sequence[tuple[float, float]]]  # the (x, y) points of each named line
    note: str = ""
    log_x: bool = False
    x_names: Sequence[str] = ()  # what to call x = 0, 1 and so on, where it stands for choices
    scattered: Collection[str] = ()  # the series whose points are not joined


@dataclass
class Confusion:
    title: str
    labels: Sequence[str]
    counts: Sequence[Sequence[int]]  # [true, predicted]
    note: str = ""


Section = Table | Curves | Confusion


def number_text(value: float) -> str:
    if abs(value) >= 1e4:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def is_number_column(table: Table, column: int) -> bool:
    return all(isinstance(row[column], int | float | None) for row in table.rows)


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
    if isinstance(value, list):
        return not any(isinstance(item, dict | list) for item in value)
    return not isinstance(value, dict)
