"""The pretrained weights that a checkpoint names in place of holding them, when only part of a model is trained.

The rule is one: a frozen tensor is left out if its checksum is still that of the base's. So whatever has changed, by
training or in any other way, is saved.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from options.lazy_weights.tensor import block_matrices, defer
from utils.errors import CheckpointError, format_names
from utils.tensors import checksum, release
from utils.types import Checkpoint, JsonObject
from utils.validation import validate

HOW_TO_MOVE = "If it has moved, name its new place with --set model.args.name=FOLDER."


@dataclass
class BaseWeights:
    name: str  # on the Hub, or a folder
    revision: str | None = None  # on the Hub
    folder: str | None = None  # absolute, if it is one
    is_from_checkpoint: bool = False
    keeps_stored_dtype: bool = False  # while loading, so that a float32 copy of a large model is never made
    is_quantized: bool = False  # as it loads
    is_lazy: bool = False  # whether the matrices of its layers stay in their files

    # Known once it is loaded.
    auto_class: str | None = None
    added_rows: range = range(0)  # of the embeddings, for added tokens
    loaded: dict[Tensor, int] = field(default_factory=dict)  # each parameter's checksum, until `name_parameters`
    checksums: dict[str, int] = field(default_factory=dict)
    verified: dict[str, list[int]] = field(default_factory=dict)  # the `_sums` of each, when its checksum last matched

    @property
    def stays_mapped(self) -> bool:
        """Whether it is loaded as its files have it, for `convert` to copy a tensor at a time."""
        return self.is_lazy or self.is_from_checkpoint

    def convert(self, model: nn.Module, in_half: Collection[Tensor] = (), half: torch.dtype = torch.bfloat16) -> None:
        """Give those the type `half`, and the others float32. One that was the base's still counts as that."""
        lazy = block_matrices(model) if self.is_lazy else set()
        for parameter in filter(Tensor.is_floating_point, model.parameters()):
            dtype = half if parameter in in_half else torch.float32
            is_unchanged = parameter.dtype != dtype and self.loaded.get(parameter) == checksum(parameter)
            if parameter in lazy:
                defer(parameter, dtype)
            elif parameter.dtype != dtype or not parameter.untyped_storage().resizable():
                converted = parameter.data.to(dtype, copy=True)
                release(parameter.data)
                parameter.data = converted
            if is_unchanged:
                self.loaded[parameter] = checksum(parameter)

    def name_parameters(self, model: nn.Module) -> None:
        """Call once the model has its adapters, and so its final names."""
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter in self.loaded and not parameter.requires_grad:
                self.checksums[name] = self.loaded[parameter]
        self.loaded = {}

    def unchanged(self, model: nn.Module, state: dict[str, Tensor]) -> dict[str, int]:
        """The checksums of those tensors of `state` that need no saving."""
        found = {}
        for name, expected in self.checksums.items():
            is_frozen = name in state and not model.get_parameter(name).requires_grad
            if not is_frozen:
                continue
            sums = _sums(state[name])
            if self.verified.get(name) == sums or checksum(state[name]) == expected:
                self.verified[name] = sums
                found[name] = expected
        return found

    def record(self, left_out: dict[str, int]) -> JsonObject:
        return {"name": self.name, "revision": self.revision, "folder": self.folder, "checksums": left_out}


def _sums(tensor: Tensor) -> list[int]:
    """Return the sums of its bits in 16 parts. They show a change far faster than a hash, on any device."""
    as_integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    parts = tensor.detach().flatten().view(as_integers).tensor_split(16)
    return torch.stack([part.sum() for part in parts]).tolist()


def base_record(checkpoint: Checkpoint) -> JsonObject | None:
    """Return what the checkpoint, which may be untrusted, says of its base. None if it holds all its weights."""
    if "base_weights" not in checkpoint.get("model", {}):
        return None
    path = "The checkpoint's model.base_weights"
    record = validate(checkpoint["model"]["base_weights"], JsonObject, path)
    hints = {"name": str, "revision": str | None, "folder": str | None, "checksums": dict[str, NonNegativeInt]}
    return {key: validate(record.get(key), hint, f"{path}.{key}") for key, hint in hints.items()}


def with_base_weights(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with all its tensors. Those that it left out are in `model`, which was built on its base."""
    record = base_record(checkpoint)
    if not record:
        return checkpoint
    state = model.state_dict()
    left_out = {name: state[name] for name in record["checksums"] if name in state}
    changed = [name for name, tensor in left_out.items() if checksum(tensor) != record["checksums"][name]]
    if changed:
        raise CheckpointError(
            f"The base model is not the {record['name']} that this checkpoint was trained on: the checksum of "
            f"{format_names(changed, 3)} differs. Name a copy of the right one with --set model.args.name=FOLDER."
        )
    return checkpoint | {"state_dict": left_out | checkpoint["state_dict"]}
