"""export.py --onnx and --int8, and predicting from the folder that they write."""

from options.onnx.exporting import add_to_export, check_model
from options.onnx.running import find_export, load_model

__all__ = ["add_to_export", "check_model", "find_export", "load_model"]
