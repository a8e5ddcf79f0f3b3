"""trainer.fast_paths: the same mathematics in less time, mostly on a CPU."""

from typing import Protocol, runtime_checkable

from torch import nn

from base.builder import Builder
from model.transformer import TransformerModel
from options.fast_paths.fills import SkippedFills
from options.fast_paths.kernels import check_can_compile, use_hub_kernels
from options.fast_paths.known_code import is_built_transformer
from options.fast_paths.layers import speed_up_layers, speed_up_linear_layers
from options.fast_paths.long_texts import shorten_text, shorten_texts
from options.fast_paths.mapping import load_mapped
from options.fast_paths.micro_batches import MOST_CPU_TOKENS, cost_of_a_pass, cut_off_padding, size_micro_batches
from options.fast_paths.onednn import linear as onednn_linear
from options.fast_paths.padding_free import allow_padding_free
from options.fast_paths.pages import ReleasingCopies, release_pages
from options.fast_paths.parts import in_parts
from options.fast_paths.passes import FastPasses
from options.fast_paths.pieces import training_pieces
from options.fast_paths.predicting import freeze_for_prediction, run_predictions
from options.fast_paths.projection import allow_narrowing
from options.fast_paths.replay import Replay
from options.fast_paths.tuning import return_large_blocks, tune_for_cpu
from options.fast_paths.workers import keeping_workers, load_steps

__all__ = [
    "MOST_CPU_TOKENS",
    "ReleasingCopies",
    "Replay",
    "SkippedFills",
    "check_can_compile",
    "cost_of_a_pass",
    "cut_off_padding",
    "freeze_for_prediction",
    "in_parts",
    "keeping_workers",
    "load_mapped",
    "load_steps",
    "onednn_linear",
    "release_pages",
    "return_large_blocks",
    "run_predictions",
    "shorten_text",
    "shorten_texts",
    "size_micro_batches",
    "speed_up",
    "speed_up_for_run",
    "training_pieces",
    "tune_for_cpu",
    "use_hub_kernels",
]


@runtime_checkable
class HasPlainLinearLayers(Protocol):
    """A model of its own kind, whose nn.Linear layers may be replaced with faster ones."""

    has_plain_linear_layers: bool


def speed_up(model: nn.Module, skip_padding: bool = True) -> None:
    """Give a model that is fully built, adapters included, the faster layers and passes."""
    for module in model.modules():
        if is_built_transformer(module):
            speed_up_layers(module)
    for module in model.modules():
        if isinstance(module, HasPlainLinearLayers) and module.has_plain_linear_layers:
            speed_up_linear_layers(module.modules())
        if isinstance(module, TransformerModel):
            _speed_up_passes(module, skip_padding)


def speed_up_for_run(model: nn.Module, builder: Builder) -> None:
    """A run that began on padded batches keeps them, as its dropout masks have their shapes."""
    is_resumed = builder.checkpoint and builder.training
    speed_up(model, not is_resumed or builder.stored.get("progress", {}).get("padding_free", False))


def _speed_up_passes(model: TransformerModel, skip_padding: bool) -> None:
    if skip_padding and is_built_transformer(model.transformer):
        allow_padding_free(model.transformer)
    if body := model.head_input():
        allow_narrowing(body)
    model.passes = FastPasses()
