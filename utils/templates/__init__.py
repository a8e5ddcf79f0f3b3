"""The wording and layout of the report, the model card and the end of a run, as jinja2 templates."""

from collections.abc import Callable
from pathlib import Path

import jinja2


def template(name: str, **filters: Callable[..., object]) -> jinja2.Template:
    """Return a template from this folder. In one of HTML, every value is escaped."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=".html" in name, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= filters
    return environment.get_template(name)
