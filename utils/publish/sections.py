"""The parts that a loader's or a model's `report` may return. They hold plain values, which report.py escapes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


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
