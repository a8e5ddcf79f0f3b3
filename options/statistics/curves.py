"""The curves of several runs in one chart."""

from collections.abc import Mapping
from pathlib import Path

from utils.publish.report import logged_points
from utils.publish.sections import Curves

MAX_LINES = 10  # as many as the report has colours


def overlaid_curves(folders: Mapping[str, Path]) -> list[Curves]:
    """A chart for each score, with a line for each of these named runs."""
    charts: dict[str, Curves] = {}
    for run, folder in folders.items():
        for key, points in logged_points(folder).items():
            charts.setdefault(key, Curves(key, "step", {})).series[run] = points
    return list(charts.values())
