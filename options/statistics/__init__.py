"""Intervals, scores by column, calibration, charts, and comparing runs."""

from options.statistics.batches import split_by_rows
from options.statistics.charts import draw_chart
from options.statistics.compare import main as compare_runs
from options.statistics.description import describe_data
from options.statistics.example_rows import examples
from options.statistics.fitting import apply_calibration
from options.statistics.label_report import classifier_report
from options.statistics.metrics import matthews, pearson, roc_auc, spearman
from options.statistics.subsets import training_subset
from options.statistics.testing import Statistics

__all__ = [
    "Statistics",
    "apply_calibration",
    "classifier_report",
    "compare_runs",
    "describe_data",
    "draw_chart",
    "examples",
    "matthews",
    "pearson",
    "roc_auc",
    "spearman",
    "split_by_rows",
    "training_subset",
]
