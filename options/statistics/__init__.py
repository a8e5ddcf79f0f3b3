"""Intervals, scores by column, calibration, and comparing runs."""

from options.statistics.compare import main as compare_runs
from options.statistics.fitting import apply_calibration
from options.statistics.testing import Statistics

__all__ = ["Statistics", "apply_calibration", "compare_runs"]
