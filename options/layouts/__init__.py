"""Rarer layouts: fastText's lines, class folders, a file for each column, coded labels, a split column."""

from options.layouts.advice import with_advice
from options.layouts.files import read, read_aligned, splits_of
from options.layouts.labels import CodedLabels
from options.layouts.splits import marked_splits, rows_of_split

__all__ = ["CodedLabels", "marked_splits", "read", "read_aligned", "rows_of_split", "splits_of", "with_advice"]
