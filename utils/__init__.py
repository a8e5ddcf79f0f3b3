"""Support for the loop. Nothing here knows of a recipe, a loader or the trainer."""

from utils import compat

compat.install()
__getattr__ = compat.old_names_of(__name__)
