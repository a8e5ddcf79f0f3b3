"""Support for the loop. Nothing here knows of a recipe, a loader or the trainer."""

import pkgutil


def __getattr__(name: str) -> object:
    """Provide `from utils import prepare_device` lazily, so that train.py --help need not import torch."""
    if name != "prepare_device":
        raise AttributeError(f"module 'utils' has no attribute {name!r}")
    return pkgutil.resolve_name("utils.hardware.devices:prepare_device")
