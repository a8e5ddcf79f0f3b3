"""Drawing the report's charts. Their layout is in charts.html.jinja."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from utils.publish.report import as_text
from utils.publish.sections import Confusion, Curves
from utils.templates import template

MOST_POINTS = 300  # of a curve. More are averaged.


def draw_chart(section: Curves | Confusion) -> str:
    """Return its HTML."""
    chart = template(Path(__file__).with_name("charts.html.jinja"), text=as_text, points=_points, ticks=_ticks)
    return chart.render(section=section)


def _points(curves: Curves) -> dict[str, list[list[float]]]:
    """Return the finite points of each line that has any, where they are to be drawn."""
    series = {}
    for name, given in curves.series.items():
        points = np.array(given, dtype=float).reshape(-1, 2)
        if curves.log_x:
            points[:, 0] = np.log10(points[:, 0])
        points = points[np.isfinite(points).all(1)]
        if len(points):
            runs = np.array_split(points, min(len(points), MOST_POINTS))
            series[name] = [(run[0] if name in curves.scattered else run.mean(0)).tolist() for run in runs]
    return series


def _ticks(values: Sequence[float]) -> list[float]:
    """Return about five round numbers that span the values."""
    low, high = min(values), max(values)
    if high - low <= 1e-9 * abs(high):  # a flat line still needs a range
        low -= abs(low) / 10 or 1
        high += abs(high) / 10 or 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * size for size in (1, 2, 5, 10) if (high - low) / (power * size) <= 5)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
