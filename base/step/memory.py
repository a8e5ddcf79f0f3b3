"""Fitting micro-batches to the hardware, and making them smaller when memory runs out."""

import math

from base.base_data_loader import BaseDataLoader
from utils.config.schema import Limits
from utils.errors import ConfigError
from utils.hardware.parallel import Parallel
from utils.hardware.processes import world_size
from utils.options import has_option, load_option


def fit_to_hardware(loader: BaseDataLoader, parallel: Parallel, limits: Limits, whole_batch: bool) -> None:
    if limits[1] and loader.lengths is None and not loader.evaluating:
        raise ConfigError("trainer.micro_batch_tokens needs a data set with `lengths`. Use micro_batch_size.")
    loader.micro_limits = limits
    loader.pin_memory = parallel.device.type == "cuda"
    loader.pad_micro_batches = parallel.needs_equal_micro_batches
    if parallel.settings.micro_batch_padding != "auto":
        loader.micro_padding = parallel.settings.micro_batch_padding
    elif loader.pad_micro_batches or whole_batch or not has_option("fast_paths"):
        loader.micro_padding = None  # FSDP communicates in each pass, and a whole-batch loss repeats each
    else:
        load_option("fast_paths").size_micro_batches(loader, parallel.model, parallel.device)


def halved_limits(loader: BaseDataLoader) -> Limits | None:
    """None if its micro-batches can be no smaller."""
    if not loader.loads_by_index:
        return None
    size, tokens = loader.micro_limits
    if loader.batch_size:
        size = min(size or loader.batch_size, math.ceil(loader.batch_size / world_size()))
    if loader.max_tokens:
        tokens = min(tokens or loader.max_tokens, math.ceil(loader.max_tokens / world_size()))
    if size == 1 or (tokens and loader.lengths is not None and tokens < 2 * loader.lengths.min()):
        return None
    return _half(size), _half(tokens)


def halve_eval_batches(loader: BaseDataLoader) -> bool:
    """Halve the sizes that the config sets, and return whether there were any. Others follow the micro-batches."""
    before = loader.eval_batch_size, loader.eval_max_tokens
    loader.eval_batch_size, loader.eval_max_tokens = map(_half, before)
    return before != (loader.eval_batch_size, loader.eval_max_tokens)


def _half(limit: int | None) -> int | None:
    return limit and math.ceil(limit / 2)


def as_settings(limits: Limits) -> str:
    names = ("micro_batch_size", "micro_batch_tokens")
    return " and ".join(f"trainer.{name}={limit}" for name, limit in zip(names, limits, strict=True) if limit)
