"""A recipe joins the resume, micro-batch and two-process trials by having the file tests/tiny.py in its folder.

That file defines `configs(folder)`, which writes a little data into `folder` and returns {name: config}.
Each config is tiny, has no dropout, validates, and runs for at least six steps.
"""

import importlib
from pathlib import Path

_FILES = sorted(Path(__file__).parents[1].glob("recipes/*/tests/tiny.py"))
MODULES = {"classification": "tiny_classifier"} | {
    file.parts[-3]: f"recipes.{file.parts[-3]}.tests.tiny" for file in _FILES
}
NAMES = list(MODULES)


def configs_of(recipe, folder):
    return importlib.import_module(MODULES[recipe]).configs(folder / recipe)
