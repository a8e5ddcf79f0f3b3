"""trainer.micro_batch_padding: splitting a batch wherever that saves more padding than another pass costs."""

import numpy as np
import torch
from torch import nn

from base import BaseDataLoader
from base.base_model import model_hook

MOST_CPU_TOKENS = 4096


def cost_of_a_pass(model: nn.Module, device: torch.device) -> int | None:
    """Return how many tokens take as long as one more micro-batch. None where splitting is harmful, or no help."""
    if _mixes_rows(model) or model_hook(model, "skips_padding"):
        return None
    return 128 if device.type == "cpu" else 4096


def size_micro_batches(loader: BaseDataLoader, model: nn.Module, device: torch.device) -> None:
    """Also limit them on a CPU, where no limit is set. A GPU that runs out of memory says so, and a CPU dies."""
    loader.micro_padding = cost_of_a_pass(model, device)
    is_settled = any(loader.micro_limits) or loader.evaluating or loader.history.has_old_rules
    if loader.lengths is not None and not is_settled and device.type == "cpu" and not _mixes_rows(model):
        loader.micro_limits = None, MOST_CPU_TOKENS


def _mixes_rows(model: nn.Module) -> bool:
    has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
    return has_batch_norm or model_hook(model, "mixes_rows")


def cut_off_padding(batch: np.ndarray, lengths: np.ndarray | None, least: int | None) -> list[np.ndarray]:
    """Split a batch, longest first, wherever that saves more than `least` tokens of padding."""
    if lengths is None or not least or len(batch) < 2:
        return [batch]
    batch_lengths = lengths[batch].astype(np.int64)
    rows_from_here = np.arange(len(batch), 0, -1)
    savings = (batch_lengths[0] - batch_lengths) * rows_from_here  # of a split before each example
    if savings.max() <= least:
        return [batch]
    longer, shorter = np.split(batch, [savings.argmax()])
    return cut_off_padding(longer, lengths, least) + cut_off_padding(shorter, lengths, least)
