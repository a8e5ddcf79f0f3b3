"""Excel workbooks, Parquet files and folders from `datasets`, as data and as predictions."""

from options.tables.reading import read, splits_of
from options.tables.writing import writer_for

__all__ = ["read", "splits_of", "writer_for"]
