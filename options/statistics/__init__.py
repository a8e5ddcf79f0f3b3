"""Whether a run can be trusted: checks before it, and baselines, intervals, charts and comparisons after."""

from options.statistics.batches import split_by_rows
from options.statistics.charts import draw_chart
from options.statistics.checks.drivers import check_gpu
from options.statistics.checks.keys import check_checksum_names, check_own_keys, check_passed_on
from options.statistics.checks.labels import check_classes
from options.statistics.checks.memory import check_memory
from options.statistics.checks.overrides import watch_subclass
from options.statistics.checks.settings import check_trainer
from options.statistics.checks.tokens import check_readable
from options.statistics.checks.trial import try_training
from options.statistics.compare import main as compare_runs
from options.statistics.description import describe_data
from options.statistics.example_rows import examples
from options.statistics.fitting import apply_calibration
from options.statistics.label_report import classifier_report
from options.statistics.metrics import matthews, pearson, roc_auc, spearman
from options.statistics.subsets import subset_of
from options.statistics.testing import Statistics

__all__ = [
    "Statistics",
    "apply_calibration",
    "check_checksum_names",
    "check_classes",
    "check_gpu",
    "check_memory",
    "check_own_keys",
    "check_passed_on",
    "check_readable",
    "check_trainer",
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
    "subset_of",
    "try_training",
    "watch_subclass",
]
