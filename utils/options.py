"""Finding the folders under options/, any of which a project may lack."""

import importlib
from pathlib import Path
from types import ModuleType

from utils.errors import UserError


def has_option(name: str) -> bool:
    return (Path(__file__).parents[1] / "options" / name / "__init__.py").is_file()


def load_option(name: str, needed_by: str = "This") -> ModuleType:
    """Import options/NAME, or raise an error that gives the command which adds it."""
    if not has_option(name):
        raise UserError(
            f"{needed_by} needs options/{name}, which this project lacks. Add it with: "
            f"firelighter update --with {name}\n"
            f"(or, from the template's folder: python new_project.py DIR --update --with {name})"
        )
    return importlib.import_module(f"options.{name}")
