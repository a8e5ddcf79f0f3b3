"""Released functions that the project itself no longer calls."""

import os
import pkgutil
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn

from utils.config.arguments import Signature
from utils.config.optimizer import GroupRules
from utils.run import logs
from utils.run.progress import print_result
from utils.types import Built, JsonObject, Nested


def loss_sums(loss: Built, output: Nested, target: Nested) -> dict[str, Tensor]:
    losses = pkgutil.resolve_name("trainer.losses")
    counts = losses.loss_counts(loss, target)
    means = losses.mean_losses(loss, output, target)
    return {name: (mean * (counts[name] or 1)).float() for name, mean in means.items()}


def parameter_groups(model: nn.Module, spec: JsonObject, signature: Signature) -> list[JsonObject]:
    return GroupRules(spec, signature).trainable_groups(model)


def print_summary(trainer: Built, already: bool = False) -> None:
    print_result(trainer.timetable, trainer.monitor.name, trainer.config.run, trainer.config.resume, already)


def rewind_logs(folder: Path, home: Path | None, sizes: dict[str, int]) -> None:
    if home:
        logs.rewind_logs(folder, home, sizes)


def set_deterministic(on: bool) -> None:
    if on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(on)


def try_lock(file: IO[bytes]) -> bool:
    """Lock an open file until it is closed or this process dies."""
    from filelock import lock_descriptor

    try:
        return lock_descriptor(file.fileno(), blocking=False)
    except OSError:  # a file system with no locks
        return True
