"""A recipe joins the resume, micro-batch and two-process trials by adding a file here.

The file defines `configs(folder)`, which writes a little data into `folder` and returns {name: config}.
Each config is tiny, has no dropout, validates, and runs for at least six steps.
"""

import importlib
import pkgutil

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def configs_of(recipe, folder):
    return importlib.import_module(f"recipes.{recipe}").configs(folder / recipe)
