"""report.html: one page with no scripts and nothing to fetch. Its layout is in utils/templates."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from utils.errors import shorten
from utils.publish.outputs import write_output_lines
from utils.publish.sections import Curves, Section, is_number_column, number_text
from utils.run.logs import read_records
from utils.templates import template

MOST_POINTS = 300  # of a curve. More are averaged.


def write_report(
    path: Path,
    title: str,
    about: str,
    scores: dict[str, float],
    sections: Sequence[Section],
    intervals: Mapping[str, tuple[float, float]] | None = None,
) -> None:
    page = template("report.html.jinja", text=_text, points=_points, ticks=_ticks, is_number_column=is_number_column)
    html = page.render(title=title, about=about, scores=scores, sections=sections, intervals=intervals or {})
    write_output_lines(path, [html])


def logged_points(folder: Path) -> dict[str, list[tuple[float, float]]]:
    """Return the (step, value) points of each score in a run's metrics.jsonl."""
    points = defaultdict(list)
    for record in read_records(folder):
        for key, value in record.items():
            if key not in ("step", "epoch", "lr", "grad_norm") and isinstance(value, int | float | None):
                points[key].append((record["step"], record[key]))
    return points


def training_curves(folder: Path) -> list[Section]:
    """Return a chart for each score, with a line for each split."""
    charts: dict[str, Curves] = {}
    for key, points in logged_points(folder).items():
        split, name = key.split("_", 1) if key.startswith(("val_", "test_")) else ("train", key)
        charts.setdefault(name, Curves(name, "step", {})).series[split] = points
    return list(charts.values())


def _text(value: object, most: int = 500) -> str:
    """Return any value as a text of at most `most` characters. A list gets a line for each of its first items."""
    if isinstance(value, list | tuple):
        items = value if len(value) <= 5 else [*value[:4], f"and {len(value) - 4} more"]
        return "\n".join(_text(item, most) for item in items)
    if isinstance(value, float):
        return number_text(value)
    return "" if value is None else shorten(str(value), most)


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
