"""Data files from http:// and https:// addresses."""

from options.downloads.web import from_web

__all__ = ["from_web"]
