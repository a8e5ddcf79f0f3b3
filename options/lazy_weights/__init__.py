"""Loading, saving and exporting a model that is too large to hold, a layer at a time."""

from pathlib import Path

from base.inference import Inference
from options.lazy_weights.building import construct
from options.lazy_weights.exporting import suits_export, write_by_layers
from options.lazy_weights.precision import choose_dtype
from options.lazy_weights.saving import save

__all__ = ["construct", "save", "suits_export", "write_model"]


def write_model(inference: Inference, folder: Path, dtype: str | None) -> str:
    """As in base/inference.py, for a model whose weights are lazy."""
    dtype = dtype or choose_dtype(inference)
    write_by_layers(inference, folder, dtype)
    return dtype
