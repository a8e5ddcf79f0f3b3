"""Uploading a model to the Hugging Face Hub, and reading data files from it. Loading a model needs none of this."""

from options.hub.datasets import fetch_data_files
from options.hub.upload import check_can_push, check_settings, export_flags, push_export

__all__ = ["check_can_push", "check_settings", "export_flags", "fetch_data_files", "push_export"]
