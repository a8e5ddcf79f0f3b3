"""sweep.py: grids, seeds, cross-validation and search."""

from options.sweeps.command import main
from options.sweeps.folds import checked_fold

__all__ = ["checked_fold", "main"]
