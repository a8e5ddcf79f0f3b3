"""report.html: one page with no scripts and nothing to fetch. All text is escaped here, and nowhere else."""

import contextlib
import html
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from utils.errors import shorten
from utils.files import write_lines
from utils.publish.sections import Confusion, Curves, Section, Table

COLOURS = ("#1d64c2", "#d9580d", "#1c8a4d", "#8a42b8", "#6b7280")
MOST_POINTS = 300
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2430; max-width: 1180px; margin: 2em auto; padding: 0 1em }
h1 { margin: 0 } h2 { font-size: 1.1em; margin: 1.6em 0 .3em } p { color: #586070; margin: .2em 0 .5em }
section { overflow-x: auto }
section.curves { display: inline-block; vertical-align: top; width: 380px; max-width: 100% }
table { border-collapse: collapse } th { text-align: left; font-weight: 600 }
td, th { padding: .25em .8em .25em 0; border-bottom: 1px solid #e3e6ec; vertical-align: top }
td { white-space: pre-wrap; word-break: keep-all; overflow-wrap: anywhere; min-width: 5em }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.scores b { font-size: 1.7em; display: block; color: #1f2430 }
.scores span { display: inline-block; margin: .8em 2em 0 0 }
svg { max-width: 100%; height: auto } svg text { font-size: 11px; fill: #414857 } .key { margin-right: 1em }
"""


def _text(value: Any, most: int = 500) -> str:
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - 4} more"] if len(value) > 5 else []
        return "\n".join(_text(item, most) for item in ([*value[:4], *more] if more else value))
    if isinstance(value, float):
        value = f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    return html.escape(shorten("" if value is None else str(value), most))


def _table(table: Table) -> str:
    numeric = [all(isinstance(row[i], int | float | None) for row in table.rows) for i in range(len(table.columns))]
    styles = [' class="number"' if number else ' dir="auto"' for number in numeric]

    def line(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}{s}>{_text(cell)}</{tag}>" for s, cell in zip(styles, cells, strict=True))

    return f"<table>{line('th', table.columns)}{''.join(line('td', row) for row in table.rows)}</table>"


def _ticks(low: float, high: float) -> np.ndarray:
    """About five round numbers that span the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * size for size in (1, 2, 5, 10) if (high - low) / (power * size) <= 5)
    return np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step


def _curves(curves: Curves) -> str:
    series = {}
    for name, given in curves.series.items():
        points = np.array(given, dtype=float).reshape(-1, 2)
        if len(points := points[np.isfinite(points).all(1)]):
            series[name] = np.array([part.mean(0) for part in np.array_split(points, min(len(points), MOST_POINTS))])
    if not series:
        return "<p>There are no finite values.</p>"
    xs, ys = (_ticks(values.min(), values.max()) for values in np.concatenate(list(series.values())).T)

    def place(x: float, y: float) -> tuple[float, float]:
        return round(np.interp(x, xs[[0, -1]], [52, 350]), 1), round(np.interp(y, ys[[0, -1]], [170, 10]), 1)

    parts = [f'<text x="201" y="204" text-anchor="middle">{_text(curves.x_label)}</text>']
    parts += [f'<text x="{place(x, 0)[0]}" y="187" text-anchor="middle">{_text(x)}</text>' for x in xs]
    for y, (_, at) in ((y, place(0, y)) for y in ys):
        parts.append(
            f'<path d="M52 {at}H350" stroke="#e3e6ec"/><text x="46" y="{at + 4}" text-anchor="end">{_text(y)}</text>'
        )
    keys = []
    for number, (name, points) in enumerate(series.items()):
        colour, places = COLOURS[number % len(COLOURS)], [place(*point) for point in points]
        path = " ".join(f"{x},{y}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.6" fill="{colour}"/>' for x, y in places if len(places) <= 30]
        keys.append(f'<span class="key" style="color: {colour}">● {_text(name)}</span>')
    return f'<svg viewBox="0 0 375 210" width="375" role="img">{"".join(parts)}</svg><div>{"".join(keys)}</div>'


def _confusion(matrix: Confusion) -> str:
    """Right answers are blue and wrong ones orange, darker for a larger share of the row."""
    size = len(matrix.labels)
    cell = min(44, max(12, 880 // size))
    names = [_text(label, 36) for label in matrix.labels]
    widths = (sum(12 if ord(letter) > 0x2E7F else 7 for letter in shorten(label, 36)) for label in matrix.labels)
    edge, parts = max(widths) + 12, []
    for row, (name, counts) in enumerate(zip(names, matrix.counts, strict=True)):
        middle = edge + (row + 0.5) * cell + 4
        parts.append(f'<text x="{edge - 6}" y="{middle}" text-anchor="end">{name}</text>')
        parts.append(f'<text transform="translate({middle} {edge - 6}) rotate(-90)">{name}</text>')
        parts.append(f'<path d="M{edge} {edge + row * cell}h{size * cell}M{edge + row * cell} {edge}v{size * cell}"/>')
        for column in np.flatnonzero(counts).tolist():
            x, y, count = edge + column * cell, edge + row * cell, counts[column]
            number = f'<text x="{x + cell / 2}" y="{middle}" text-anchor="middle">{count}</text>'
            parts.append(
                f"<g><title>{name} taken for {names[column]}: {count}</title>"
                f'<rect x="{x}" y="{y}" width="{cell}" height="{cell}" fill="{COLOURS[row != column]}" '
                f'opacity="{0.15 + 0.45 * math.sqrt(count / sum(counts)):.2f}"/>'
                f"{number if 6 * len(str(count)) <= cell else ''}</g>"
            )
    side = edge + size * cell + 1
    grid = "<style>.matrix path { stroke: #eceef2 }</style>"
    return f'<svg class="matrix" viewBox="0 0 {side} {side}" width="{side}" role="img">{grid}{"".join(parts)}</svg>'


def training_curves(folder: Path) -> list[Curves]:
    """From a run's metrics.jsonl: a chart for each score, with a line for each split."""
    charts: dict[str, dict[str, Any]] = {}
    with contextlib.suppress(OSError, ValueError), (folder / "metrics.jsonl").open("rb") as file:  # it may be cut off
        for record in map(json.loads, file):
            for key, value in record.items():
                split, _, name = key.partition("_") if key.startswith(("val_", "test_")) else ("train", "", key)
                if name not in ("step", "epoch", "lr", "grad_norm"):
                    charts.setdefault(name, {}).setdefault(split, []).append((record["step"], value))
    return [Curves(name, "step", series) for name, series in charts.items()]


def write_report(path: Path, title: str, about: str, scores: dict[str, float], sections: Sequence[Section]) -> None:
    draw: dict[type, Any] = {Table: _table, Curves: _curves, Confusion: _confusion}
    page = [
        '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>{_text(title)}</title><style>{STYLE}</style><h1>{_text(title)}</h1><p>{_text(about)}</p>",
        '<p class="scores">',
        *(f"<span><b>{_text(value)}</b>{_text(name)}</span>" for name, value in scores.items()),
        "</p>",
    ]
    for section in sections:
        note = f"<p>{_text(section.note)}</p>" if section.note else ""
        body = f"<h2>{_text(section.title)}</h2>{note}{draw[type(section)](section)}"
        page.append(f'<section class="{type(section).__name__.lower()}">{body}</section>')
    write_lines(path, page)
