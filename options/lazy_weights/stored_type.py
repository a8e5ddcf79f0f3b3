"""Loading a pretrained model in the type that its files have, so that its weights can stay in them."""

import copy
import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn

from model.loading import AutoClass
from utils.pretrained import PretrainedModel, from_hub
from utils.seeding import preserve_generators

_HALF_TYPES = {frozenset(["BF16"]): torch.bfloat16, frozenset(["F16"]): torch.float16}


def stored_dtype(name: str, revision: str | None = None) -> torch.dtype:
    """Return the half-precision type of all its floating tensors, or else float32. Its config may say another."""
    from transformers.utils import cached_file

    with from_hub(name, "model.args.name") as source:

        def find(file: str) -> str | None:
            errors = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
            return cached_file(source["pretrained_model_name_or_path"], file, revision=revision, **errors)

        files = [find("model.safetensors")]
        if not files[0] and (index := find("model.safetensors.index.json")):
            files = list(map(find, set(json.loads(Path(index).read_bytes())["weight_map"].values())))
        types: set[str] = set()
        for file in filter(None, files):
            with safe_open(file, "pt") as tensors:
                types.update(tensors.get_slice(key).get_dtype() for key in list(tensors.keys()))
    return _HALF_TYPES.get(frozenset(kind for kind in types if "F" in kind), torch.float32)


def restore_buffers(model: PretrainedModel, auto_class: AutoClass) -> None:
    """Compute again, in float32, the buffers that no file holds. Loading in half precision has rounded them."""
    saved = model.state_dict().keys()
    rounded = [
        name for name, buffer in model.named_buffers() if name not in saved and buffer.dtype in _HALF_TYPES.values()
    ]
    if not rounded:
        return

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(parameter.data.to("meta"), parameter.requires_grad)

    register = nn.modules.module.register_module_parameter_registration_hook
    with preserve_generators(), register(on_meta):  # type: ignore[arg-type]
        exact = auto_class.from_config(copy.deepcopy(model.config), dtype=torch.float32, trust_remote_code=False)
    for name in rounded:
        model.get_buffer(name).data = exact.get_buffer(name).data
