"""Loading, saving and exporting a model that is too large to hold, a layer at a time."""

from options.lazy_weights.building import construct
from options.lazy_weights.exporting import writing_layers
from options.lazy_weights.precision import choose_dtype
from options.lazy_weights.saving import save

__all__ = ["choose_dtype", "construct", "save", "writing_layers"]
