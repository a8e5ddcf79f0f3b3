"""sweep.py: grids, seeds, cross-validation and search."""

from options.sweeps.command import main

__all__ = ["main"]
