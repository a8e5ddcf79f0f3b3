"""Noticing likely mistakes in a config, in labels and in edits to the loop."""

from options.checks.keys import check_own_keys
from options.checks.labels import check_classes
from options.checks.trainer import check_added_terms, refuse_unused_overrides, try_scheduler
from options.checks.unsaved import UnsavedStateCheck

__all__ = [
    "UnsavedStateCheck",
    "check_added_terms",
    "check_classes",
    "check_own_keys",
    "refuse_unused_overrides",
    "try_scheduler",
]
