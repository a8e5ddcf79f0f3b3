"""The sections of report.html as HTML and SVG. All text goes through `escaped`."""

import html
import math
from collections.abc import Sequence

import numpy as np

from utils.errors import shorten
from utils.publish.sections import Confusion, Curves, Section, Table, is_number_column, number_text

COLOURS = ("#1d64c2", "#d9580d", "#1c8a4d", "#8a42b8", "#6b7280", "#c2255c", "#0b9bb0", "#a68300", "#5c3d1e", "#111827")
MOST_POINTS = 300  # of a curve. More are averaged.
LEFT, RIGHT, TOP, BOTTOM = 52, 350, 10, 170  # the edges of a chart's plot, in pixels


def escaped(value: object, most: int = 500) -> str:
    """Any value as HTML text of at most `most` characters. A list gets a line for each of its first items."""
    if isinstance(value, list | tuple):
        items = list(value)
        if len(items) > 5:
            items = [*items[:4], f"and {len(items) - 4} more"]
        return "\n".join(escaped(item, most) for item in items)
    if value is None:
        return ""
    if isinstance(value, float):
        return number_text(value)
    return html.escape(shorten(str(value), most))


def draw(section: Section) -> str:
    if isinstance(section, Table):
        return _table(section)
    if isinstance(section, Curves):
        return _curves(section)
    return _confusion(section)


def _table(table: Table) -> str:
    attributes = []
    for column in range(len(table.columns)):
        if is_number_column(table, column):
            attributes.append('class="number"')
        else:
            attributes.append('dir="auto"')

    def line(tag: str, cells: Sequence[object]) -> str:
        pairs = zip(attributes, cells, strict=True)
        return "<tr>" + "".join(f"<{tag} {attribute}>{escaped(cell)}</{tag}>" for attribute, cell in pairs)

    body = "".join(line("td", row) for row in table.rows)
    return f"<table>{line('th', table.columns)}{body}</table>"


def _ticks(values: np.ndarray) -> np.ndarray:
    """About five round numbers that span the values."""
    low, high = values.min(), values.max()
    if high - low <= 1e-9 * abs(high):  # a flat line still needs a range
        low -= abs(low) / 10 or 1
        high += abs(high) / 10 or 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * size for size in (1, 2, 5, 10) if (high - low) / (power * size) <= 5)
    return np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step


def _drawable(curves: Curves) -> dict[str, np.ndarray]:
    """The finite points of each line that has any, as [points, 2]."""
    series = {}
    for name, given in curves.series.items():
        points = np.array(given, dtype=float).reshape(-1, 2)
        if curves.log_x:
            points[:, 0] = np.log10(points[:, 0])
        points = points[np.isfinite(points).all(1)]
        if len(points) and name in curves.scattered:
            series[name] = points[:: math.ceil(len(points) / MOST_POINTS)]
        elif len(points):
            runs = np.array_split(points, min(len(points), MOST_POINTS))
            series[name] = np.array([run.mean(0) for run in runs])
    return series


def _x_axis(curves: Curves, values: np.ndarray) -> tuple[np.ndarray, dict[float, object]]:
    """Its two ends, and the label at each tick."""
    if curves.x_names:
        room = max(4, 48 // len(curves.x_names))  # in characters
        labels = [shorten(name, room) for name in curves.x_names]
        return np.array([-0.5, len(labels) - 0.5]), dict(enumerate(labels))
    if curves.log_x:
        ticks = np.unique(values)
        if len(ticks) > 6:
            ticks = np.linspace(ticks[0], ticks[-1], 5)
        return ticks[[0, -1]] + [-0.05, 0.05], {x: float(10**x) for x in ticks}
    ticks = _ticks(values)
    return ticks[[0, -1]], {x: x for x in ticks}


def _curves(curves: Curves) -> str:
    series = _drawable(curves)
    if not series:
        return "<p>There are no finite values.</p>"
    all_points = np.concatenate(list(series.values()))
    x_ends, x_labels = _x_axis(curves, all_points[:, 0])
    y_ticks = _ticks(all_points[:, 1])

    def pixel_x(x: float) -> float:
        return round(np.interp(x, x_ends, [LEFT, RIGHT]), 1)

    def pixel_y(y: float) -> float:
        return round(np.interp(y, y_ticks[[0, -1]], [BOTTOM, TOP]), 1)

    # The axes
    parts = [f'<text x="201" y="204" text-anchor="middle">{escaped(curves.x_label)}</text>']
    for x, label in x_labels.items():
        parts.append(f'<text x="{pixel_x(x)}" y="187" text-anchor="middle">{escaped(label)}</text>')
    for y in y_ticks:
        parts.append(f'<path d="M{LEFT} {pixel_y(y)}H{RIGHT}" stroke="#e3e6ec"/>')
        parts.append(f'<text x="46" y="{pixel_y(y) + 4}" text-anchor="end">{escaped(y)}</text>')

    # The lines, with their points marked where there are few
    legend = []
    for number, (name, points) in enumerate(series.items()):
        colour = COLOURS[number % len(COLOURS)]
        pixels = [(pixel_x(x), pixel_y(y)) for x, y in points]
        path = " ".join(f"{x},{y}" for x, y in pixels)
        if name not in curves.scattered:
            parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>')
        if len(pixels) <= 30 or name in curves.scattered:
            parts += [f'<circle cx="{x}" cy="{y}" r="2.6" fill="{colour}"/>' for x, y in pixels]
        legend.append(f'<span class="key" style="color: {colour}">● {escaped(name)}</span>')
    return f'<svg viewBox="0 0 375 210" width="375" role="img">{"".join(parts)}</svg><div>{"".join(legend)}</div>'


def _pixel_width(text: str) -> int:
    wide_letters = sum(ord(letter) > 0x2E7F for letter in text)  # Chinese, Japanese and Korean
    return 7 * len(text) + 5 * wide_letters


def _confusion(matrix: Confusion) -> str:
    """Right answers are blue and wrong ones orange, darker for a larger share of the row."""
    size = len(matrix.labels)
    cell = min(44, max(12, 880 // size))
    names = [escaped(label, 36) for label in matrix.labels]
    margin = 12 + max(_pixel_width(shorten(label, 36)) for label in matrix.labels)
    parts = []
    for row, (name, counts) in enumerate(zip(names, matrix.counts, strict=True)):
        # The class's name and grid line, on both axes
        y = margin + row * cell
        middle = y + cell / 2 + 4
        parts.append(f'<text x="{margin - 6}" y="{middle}" text-anchor="end">{name}</text>')
        parts.append(f'<text transform="translate({middle} {margin - 6}) rotate(-90)">{name}</text>')
        parts.append(f'<path d="M{margin} {y}h{size * cell}M{y} {margin}v{size * cell}"/>')

        for column in np.flatnonzero(counts).tolist():
            x = margin + column * cell
            count = counts[column]
            colour = COLOURS[row != column]
            opacity = 0.15 + 0.45 * math.sqrt(count / sum(counts))
            parts.append(f"<g><title>{name} taken for {names[column]}: {count}</title>")
            square = f'x="{x}" y="{y}" width="{cell}" height="{cell}"'
            parts.append(f'<rect {square} fill="{colour}" opacity="{opacity:.2f}"/>')
            if 6 * len(str(count)) <= cell:
                parts.append(f'<text x="{x + cell / 2}" y="{middle}" text-anchor="middle">{count}</text>')
            parts.append("</g>")
    side = margin + size * cell + 1
    grid = "<style>.matrix path { stroke: #eceef2 }</style>"
    return f'<svg class="matrix" viewBox="0 0 {side} {side}" width="{side}" role="img">{grid}{"".join(parts)}</svg>'
