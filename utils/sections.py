"""The parts that a loader's or a model's `report` may return. They hold plain values: utils/report.py escapes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""


@dataclass
class Curves:
    title: str
    x_label: str
    series: dict[str, Sequence[tuple[float, float]]]  # the (x, y) points of each named line
    note: str = ""


@dataclass
class Confusion:
    title: str
    labels: Sequence[str]
    counts: Sequence[Sequence[int]]  # [true, predicted]
    note: str = ""


Section = Table | Curves | Confusion
