"""Leaving fp16, which `auto` picks on a GPU with no bf16, for a model whose activations are too large for it."""

import torch
from torch import nn

from base import BaseDataLoader
from base.evaluation import eval_mode
from utils.hardware.devices import autocast, leave_fp16, precision_of
from utils.hardware.processes import all_reduce_max
from utils.seeding import preserve_generators
from utils.tensors import call, tensors_in


def overflows(model: nn.Module, loader: BaseDataLoader, device: torch.device, context: torch.autocast) -> bool:
    """Whether the longest examples give outputs that are finite in float32, and not under `context`."""
    if not loader.loads_by_index:
        return False
    loader = loader.for_evaluation()
    data = loader.load(loader.plan(0)[0], epoch=0).to(device).data

    def count_not_finite() -> int:
        return sum(int((~output.isfinite()).sum()) for output in tensors_in(call(model, data)))

    with torch.no_grad(), eval_mode([model]), preserve_generators():
        with context:
            in_half = count_not_finite()
        found = in_half > 0 and count_not_finite() < in_half
    return bool(all_reduce_max(found)[0])


def scoring_autocast(
    model: nn.Module, loader: BaseDataLoader, device: torch.device, precision: str, left_fp16: bool
) -> torch.autocast:
    """For test.py and predict.py. `left_fp16` says that the model's run has found it to overflow."""
    context = autocast(device, precision)
    if precision != "auto" or precision_of(context) != "fp16":
        return context
    if left_fp16 or overflows(model, loader, device, context):
        return leave_fp16(device)
    return context
