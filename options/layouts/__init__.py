"""Rarer layouts: fastText's lines, class folders, a file for each column, coded labels, a split column."""

from options.layouts.advice import with_advice
from options.layouts.files import files_in_archive, is_line_aligned, read, read_aligned, splits_of
from options.layouts.labels import CodedLabels
from options.layouts.splits import rows_of_split, split_in, splits_in

__all__ = [
    "CodedLabels",
    "files_in_archive",
    "is_line_aligned",
    "read",
    "read_aligned",
    "rows_of_split",
    "split_in",
    "splits_in",
    "splits_of",
    "with_advice",
]
