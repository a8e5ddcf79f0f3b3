"""report.html: one page with no scripts and nothing to fetch. Its layout is in utils/templates."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from utils.errors import shorten
from utils.options import has_option, load_option
from utils.publish.outputs import write_output_lines
from utils.publish.sections import Section, is_number_column, number_text
from utils.templates import template


def write_report(
    path: Path,
    title: str,
    about: str,
    scores: dict[str, float],
    sections: Sequence[Section],
    intervals: Mapping[str, tuple[float, float]] | None = None,
) -> None:
    draw = load_option("statistics").draw_chart if has_option("statistics") else None
    page = template("report.html.jinja", text=as_text, is_number_column=is_number_column)
    html = page.render(title=title, about=about, scores=scores, sections=sections, intervals=intervals, draw=draw)
    write_output_lines(path, [html])


def as_text(value: object, most: int = 500) -> str:
    """Return any value as a text of at most `most` characters. A list gets a line for each of its first items."""
    if isinstance(value, list | tuple):
        items = value if len(value) <= 5 else [*value[:4], f"and {len(value) - 4} more"]
        return "\n".join(as_text(item, most) for item in items)
    if isinstance(value, float):
        return number_text(value)
    return "" if value is None else shorten(str(value), most)
