"""Exporting a large model a layer at a time, in transformers' own sharded format."""

import inspect
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn

from base.builder import Builder
from base.inference import Inference, write_model
from base.weights import round_weights
from model.transformer import TransformerModel
from options.lazy_weights.tensor import blocks, materialize
from utils.config.lookup import Modules
from utils.files import write_json
from utils.tensors import tensors_in

LARGE = 2**28  # weights, which is 1 GiB in float32
_EXPORTERS = ("BaseModel", "TransformerModel", "TextClassifier", "TextGenerator", "TextEmbedder")
_WEIGHTS = "model.safetensors"


def suits_export(config: Builder, models: Modules) -> bool:
    """Return whether the model may be large, and is exported by our code. A user's might edit a slice of a weight."""
    kind = config.bind("model", models).target
    if not inspect.isclass(kind) or not issubclass(kind, TransformerModel):
        return False
    is_ours = all(method.__qualname__.partition(".")[0] in _EXPORTERS for method in (kind.prepare_export, kind.export))
    stored = sum(tensor.numel() for tensor in tensors_in(config.stored["state_dict"]))
    return is_ours and (stored >= LARGE or "base_weights" in config.stored.get("model", {}))


def is_large(model: nn.Module) -> bool:
    if not isinstance(model, TransformerModel) or model.export_needs_its_class:
        return False
    # A byte holds two weights in 4 bits.
    return sum(weight.numel() * (2 if weight.dtype == torch.uint8 else 1) for weight in model.parameters()) >= LARGE


def write_by_layers(inference: Inference, folder: Path, dtype: str) -> None:
    """Write each layer of a large model to a file and take it out of the model, and then export what is left."""
    model = inference.model
    files = []
    if isinstance(model, TransformerModel) and is_large(model):
        for name in list(blocks(model.transformer)):
            files.append(folder / f"{name}.safetensors")
            _write_layer(model, name, files[-1], dtype)
    materialize(model)
    write_model(inference, folder, dtype)
    if files:
        _write_index(folder, [*files, *sorted(folder.glob("model.safetensors")), *sorted(folder.glob("model-0*"))])


def make_plain(model: TransformerModel, layer: nn.Module, dtype: str) -> None:
    """Read one of its layers, add what LoRA has learnt, and only then round it."""
    materialize(layer)
    if model.trained_part:
        model.trained_part.merge(layer)
    round_weights(layer, dtype)


def _write_layer(model: TransformerModel, name: str, file: Path, dtype: str) -> None:
    layer = model.transformer.get_submodule(name)
    make_plain(model, layer, dtype)
    with tempfile.TemporaryDirectory(dir=file.parent) as draft:  # transformers knows what files call each weight
        model.transformer.save_pretrained(draft, state_dict=layer.state_dict(prefix=f"{name}."), max_shard_size=2**50)
        Path(draft, _WEIGHTS).rename(file)
    model.transformer.set_submodule(name, nn.Module())
    for parameter in layer.parameters():  # which others may still refer to
        parameter.data = parameter.new_empty(0)


def _write_index(folder: Path, files: list[Path]) -> None:
    places: dict[str, str] = {}
    size = 0
    for number, file in enumerate(files, 1):
        shard = file.rename(folder / f"model-{number:05}-of-{len(files):05}.safetensors")
        size += shard.stat().st_size
        with safe_open(shard, "pt") as tensors:
            places |= dict.fromkeys(tensors.keys(), shard.name)
    write_json(folder / f"{_WEIGHTS}.index.json", {"metadata": {"total_size": size}, "weight_map": places})
