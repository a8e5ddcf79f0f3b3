"""The curves of what one run, or several, have logged."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from base.seen_rows import LEFT_OUT
from utils.publish.sections import Curves, Section
from utils.types import JsonObject

MAX_LINES = 10  # as many as the report has colours


def overlaid_curves(folders: Mapping[str, Path]) -> list[Curves]:
    """A chart for each score, with a line for each of these named runs."""
    charts: dict[str, Curves] = {}
    for run, folder in folders.items():
        for key, points in logged_points(folder).items():
            # Every chart lists every run, as a line's colour goes by its place.
            charts.setdefault(key, Curves(key, "step", dict.fromkeys(folders, ()))).series[run] = points
    return list(charts.values())


def logged_points(folder: Path) -> dict[str, list[tuple[float, float]]]:
    """Return the (step, value) points of each score in a run's metrics.jsonl."""
    points = defaultdict(list)
    for record in read_records(folder):
        for key, value in record.items():
            is_score = key not in ("step", "epoch", "lr", "grad_norm") and not key.endswith(LEFT_OUT)
            if is_score and isinstance(value, int | float | None):
                points[key].append((record["step"], record[key]))
    return points


def training_curves(folder: Path) -> list[Section]:
    """Return a chart for each score, with a line for each split."""
    charts: dict[str, Curves] = {}
    for key, points in logged_points(folder).items():
        split, name = key.split("_", 1) if key.startswith(("val_", "test_")) else ("train", key)
        charts.setdefault(name, Curves(name, "step", dict.fromkeys(["train", "val", "test"], ()))).series[split] = (
            points
        )
    return list(charts.values())


def read_records(folder: Path) -> Iterator[JsonObject]:
    """The lines of a run's metrics.jsonl, which may be missing or cut off."""
    with contextlib.suppress(OSError, ValueError), (folder / "metrics.jsonl").open("rb") as file:
        yield from map(json.loads, file)
