"""The wording and layout of the report, the model card and the end of a run, as jinja2 templates."""

from collections.abc import Callable
from pathlib import Path

import jinja2


def template(name: str | Path, **filters: Callable[..., object]) -> jinja2.Template:
    """Return a template from this folder, or from an absolute path. In one of HTML, every value is escaped."""
    path = Path(__file__).parent / name
    environment = jinja2.Environment(autoescape=".html" in path.name, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= filters
    return environment.from_string(path.read_text(encoding="utf-8"))
