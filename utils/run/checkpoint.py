"""The checkpoint file: one dict of tensors and plain data. utils/types.py lists its keys."""

import pickle
import zipfile
from collections import Counter, OrderedDict, deque
from pathlib import Path
from types import NoneType
from typing import cast

import numpy as np
import torch
from torch import Tensor

from utils.errors import CheckpointError, ConfigError, is_out_of_memory, one_line
from utils.files import atomic_write
from utils.options import has_option, load_option
from utils.run.contents import OddContents, check_archive, vetted
from utils.tensors import map_tensors
from utils.types import Checkpoint, Json
from utils.untrusted import Untrusted

FORMAT_VERSION = 2
_TRAINING_STATE = ("parameters", "optimizer", "lr_scheduler", "scaler", "progress", "logs")


class DamagedCheckpoint(CheckpointError):
    pass


def to_serializable(value: Json) -> Json:
    """Return `value` as what `torch.load(weights_only=True)` accepts. Raises TypeError if there is no such form."""
    kind = type(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, float):  # or a kind of float, as a metric may return
        return float(value)
    if isinstance(value, Untrusted):
        return "".join(value)
    if kind is np.ndarray and value.dtype.kind in "biufcU":  # numbers and text
        content = torch.tensor(np.frombuffer(value.tobytes(), np.uint8))
        return {"numpy_values": content, "numpy_dtype": value.dtype.str, "numpy_shape": value.shape}
    if kind is deque:
        return {"deque_items": to_serializable(list(value)), "deque_maxlen": value.maxlen}
    if kind in (dict, OrderedDict, Counter):
        return kind(dict(map(to_serializable, value.items())))
    if kind in (list, tuple, set):
        return kind(map(to_serializable, value))
    if kind in (bool, int, str, bytes, NoneType, torch.dtype) or isinstance(value, Tensor):
        return value
    raise TypeError(f"a {kind.__name__}")


def from_serializable(value: Json) -> Json:
    """Undo what `to_serializable` did to NumPy arrays and deques."""
    if isinstance(value, list | tuple):
        return type(value)(map(from_serializable, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"numpy_values", "numpy_dtype", "numpy_shape"}:
        content = bytearray(value["numpy_values"].numpy())
        return np.frombuffer(content, value["numpy_dtype"]).reshape(value["numpy_shape"])
    if value.keys() == {"deque_items", "deque_maxlen"}:
        return deque(from_serializable(value["deque_items"]), value["deque_maxlen"])
    return type(value)({key: from_serializable(item) for key, item in value.items()})


def checked_serializable(value: object, name: str) -> Json:
    try:
        return to_serializable(value)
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
        contents[key] = map_tensors(on_cpu, checked_serializable(value, key))
    contents["format_version"] = FORMAT_VERSION
    save = load_option("lazy_weights").save if has_option("lazy_weights") else torch.save
    with atomic_write(path) as file:
        save(contents, file)


def load_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint from anyone: sizes and checksums first, then tensors and plain data only, then their layout."""
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    try:
        contents = _read(path)
        version = contents.get("format_version") if isinstance(contents, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, newer than this code reads ({FORMAT_VERSION}). Update the code."
            )
        return vetted(contents, path.stat().st_size)
    except OddContents as problem:
        raise CheckpointError(f"{path} is not a checkpoint of this project: {problem}.") from None


def _read(path: Path) -> Json:
    try:
        with zipfile.ZipFile(path) as archive:
            check_archive(archive, path.stat().st_size)
            if broken := archive.testzip():  # torch.load does not verify the checksums that it wrote
                raise zipfile.BadZipFile(f"bad checksum in {broken}")
            if has_option("fast_paths"):
                return load_option("fast_paths").load_mapped(path, archive)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise OddContents("it holds Python objects, which are unsafe to load") from None
    except (OddContents, PermissionError):
        raise
    except Exception as error:  # an archive or a pickle can fail in any way
        if is_out_of_memory(error):
            raise
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({one_line(error, 100)}).") from None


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
