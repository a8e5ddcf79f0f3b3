"""The checkpoint file: one dict of tensors and plain data. docs/checkpoints.md lists its keys."""

import pickle
import zipfile
import zlib
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from utils.errors import CheckpointError, ConfigError, listing, one_line, shorten
from utils.files import atomic_write
from utils.log import log
from utils.tensors import map_tensors

Checkpoint = dict[str, Any]

FORMAT_VERSION = 1
_REQUIRED = {"format_version": int, "step": int, "epoch": int, "config": dict, "state_dict": dict}
_TRAINING_STATE = ("optimizer", "lr_scheduler", "scaler", "progress", "logs")


class DamagedCheckpoint(CheckpointError):
    pass


def plain(value: Any) -> Any:
    """`value` with NumPy numbers as Python's. Raises TypeError for what `weights_only` would refuse to load."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (dict, OrderedDict, Counter):
        return type(value)({plain(key): plain(item) for key, item in value.items()})
    if type(value) in (list, tuple, set):
        return type(value)(map(plain, value))
    if value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, Tensor | torch.dtype):
        return value
    raise TypeError(f"a {type(value).__name__}")


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    copies: dict[tuple[Any, ...], Tensor] = {}

    def on_cpu(tensor: Tensor) -> Tensor:  # so that any machine opens it; tied weights stay one tensor
        if tensor.device.type == "cpu":
            return tensor
        return copies.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), tensor.cpu())

    moved: Checkpoint = {
        key: map_tensors(on_cpu, checkpoint[key]) for key in ("state_dict", "optimizer") if key in checkpoint
    }
    whole = checkpoint | moved | {"format_version": FORMAT_VERSION}
    for key, value in whole.items():
        try:
            whole[key] = plain(value)
        except TypeError as error:
            raise ConfigError(
                f"The {key} state holds {error}, but a checkpoint takes only tensors and plain data."
            ) from None
    with atomic_write(path) as file:
        torch.save(whole, file)


def load_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint from anyone: checksums first, then tensors and plain data only."""
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums that it wrote
            if broken := archive.testzip():
                raise zipfile.BadZipFile(f"bad checksum in {broken}")
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError) as error:
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({error}).") from None
    foreign = f"{path} is not a checkpoint of this project"
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(f"{foreign}: it holds Python objects, which are unsafe to load.") from None
    except (RuntimeError, EOFError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({shorten(str(error))}).") from None
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, newer than this code reads ({FORMAT_VERSION}). Update the code."
        )
    for key, kind in _REQUIRED.items():
        if version is None or not isinstance(checkpoint.get(key), kind):
            raise CheckpointError(f"{foreign}: it has no {key}.")
    return checkpoint


def without_training_state(checkpoint: Checkpoint) -> Checkpoint:
    return {key: value for key, value in checkpoint.items() if key not in _TRAINING_STATE}


def can_resume(checkpoint: Checkpoint) -> bool:
    return all(key in checkpoint for key in _TRAINING_STATE)


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        problem = one_line(error, 400)
        raise CheckpointError(f"The checkpoint does not fit the model. --init takes what fits. {problem}") from None


def carry_over_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """For --init: load the tensors that match by name and shape, and report the rest."""
    ours, theirs = model.state_dict(), checkpoint["state_dict"]
    fitting = {name: value for name, value in theirs.items() if name in ours and value.shape == ours[name].shape}
    if not fitting:
        raise CheckpointError("--init: none of the checkpoint's tensors fits this model.")
    model.load_state_dict(fitting, strict=False)
    getattr(model, "adapt_weights", lambda: None)()
    log.info("--init: %d of the model's %d tensors come from the checkpoint.", len(fitting), len(ours))
    for title, names in {
        "Newly initialised, as their shape differs": [n for n in ours if n in theirs and n not in fitting],
        "Newly initialised, as the checkpoint lacks them": [name for name in ours if name not in theirs],
        "Not used from the checkpoint": [name for name in theirs if name not in ours],
    }.items():
        if names:
            log.warning("%s: %s.", title, listing(names, 20))
