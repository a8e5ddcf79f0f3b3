"""The checkpoint file: one dict of tensors and plain data. docs/checkpoints.md lists its keys."""

import pickle
import zipfile
import zlib
from collections import Counter, OrderedDict
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from utils.errors import CheckpointError, ConfigError, is_out_of_memory, one_line
from utils.files import atomic_write
from utils.run.contents import OddContents, check_archive, check_layout, check_size, check_state
from utils.run.migrations import migrate
from utils.tensors import map_tensors
from utils.types import Checkpoint, Json, State

FORMAT_VERSION = 2
_REQUIRED = {"format_version": int, "step": int, "epoch": int, "config": dict, "state_dict": dict}
_TRAINING_STATE = ("parameters", "optimizer", "lr_scheduler", "scaler", "progress", "logs")
_ARRAY_KEYS = {"numpy_values", "numpy_dtype", "numpy_shape"}  # of a dict that stands for a NumPy array


class DamagedCheckpoint(CheckpointError):
    pass


def plain(value: object) -> Json:
    """`value` as what `torch.load(weights_only=True)` accepts. Raises TypeError if there is no such form."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, float):  # or a kind of float, as a metric may return
        return float(value)
    if isinstance(value, np.ndarray):
        return _store_array(value)
    if isinstance(value, dict) and type(value) in (dict, OrderedDict, Counter):
        return type(value)({plain(key): plain(item) for key, item in value.items()})
    if isinstance(value, list | tuple | set) and type(value) in (list, tuple, set):
        return type(value)(map(plain, value))
    if value is None or type(value) in (bool, int, str, bytes) or isinstance(value, Tensor | torch.dtype):
        return value
    raise TypeError(f"a {type(value).__name__}")


def _store_array(array: np.ndarray) -> State:
    if array.dtype.kind not in "biufcU":  # numbers and text
        raise TypeError(f"a NumPy array of {array.dtype}")
    content = np.frombuffer(bytearray(array.tobytes()), np.uint8)
    return {"numpy_values": torch.from_numpy(content), "numpy_dtype": array.dtype.str, "numpy_shape": array.shape}


def with_arrays(value: Json) -> Json:
    """Undoes what `plain` did to NumPy arrays."""
    if isinstance(value, dict) and value.keys() == _ARRAY_KEYS:
        content = bytearray(value["numpy_values"].numpy())
        return np.frombuffer(content, value["numpy_dtype"]).reshape(value["numpy_shape"])
    if isinstance(value, dict):
        return type(value)({key: with_arrays(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(map(with_arrays, value))
    return value


def checked_plain(value: object, name: str) -> Json:
    try:
        return plain(value)
    except TypeError as error:
        problem = f"The {name} state holds {error}, but a checkpoint takes only tensors, arrays and plain data"
        raise ConfigError(f"{problem}: numbers, text, lists and dicts.") from None


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    copies: dict[tuple[object, ...], Tensor] = {}

    def on_cpu(tensor: Tensor) -> Tensor:
        """So that any machine opens the file. Tied weights stay one tensor."""
        if tensor.device.type == "cpu":
            return tensor
        identity = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if identity not in copies:
            copies[identity] = tensor.cpu()
        return copies[identity]

    contents = {}
    for key, value in checkpoint.items():
        contents[key] = map_tensors(on_cpu, checked_plain(value, key))
    contents["format_version"] = FORMAT_VERSION
    with atomic_write(path) as file:
        torch.save(contents, file)


def load_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint from anyone: sizes and checksums first, then tensors and plain data only."""
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    try:
        _verify_archive(path)
        contents = _unpickle(path)
        version = contents.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, newer than this code reads ({FORMAT_VERSION}). Update the code."
            )
        for key, kind in _REQUIRED.items():
            if not isinstance(contents.get(key), kind):
                raise OddContents(f"it has no {key}")
        check_size(contents, path.stat().st_size)
        check_layout(contents)
        migrate(cast(Checkpoint, contents))
        check_state(contents)
    except OddContents as problem:
        raise CheckpointError(f"{path} is not a checkpoint of this project: {problem}.") from None
    return cast(Checkpoint, contents)


def _verify_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            check_archive(archive, path.stat().st_size)
            if broken := archive.testzip():  # torch.load does not verify the checksums that it wrote
                raise zipfile.BadZipFile(f"bad checksum in {broken}")
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError) as error:
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({one_line(error, 100)}).") from None


def _unpickle(path: Path) -> State:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise OddContents("it holds Python objects, which are unsafe to load") from None
    except Exception as error:  # a pickle can fail in any way
        if is_out_of_memory(error):
            raise
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({one_line(error, 100)}).") from None
    if not isinstance(contents, dict):
        raise OddContents("it has no format_version")
    return contents


def peek(path: Path) -> Checkpoint:
    """A checkpoint in a run's own folder, without reading or checking its tensors. Empty if it does not open."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # it is missing, or damaged in any way
        return {}


def without_training_state(checkpoint: Checkpoint) -> Checkpoint:
    slim = cast(Checkpoint, {key: value for key, value in checkpoint.items() if key not in _TRAINING_STATE})
    # The user's own optimizers go too. Their other parts stay, as a weight average may be wanted for predicting.
    own_parts = checkpoint.get("stateful", {}).items()
    slim["stateful"] = {name: state for name, state in own_parts if "param_groups" not in state}
    return slim


def can_resume(checkpoint: Checkpoint) -> bool:
    return all(key in checkpoint for key in _TRAINING_STATE)
