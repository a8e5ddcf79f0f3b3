"""Making a model train only a part of itself, and saving and exporting that part."""

from dataclasses import asdict
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import nn

from base.base_model import model_hook
from model.transformer import TransformerModel
from options.lazy_weights.tensor import materialize
from options.lora.adapters import Adapter, freeze, merge_layers
from options.lora.base_weights import BaseWeights
from options.lora.half_weights import allow_half_weights
from options.lora.quantized import QuantizedLayer, dequantize, quantize
from options.lora.settings import PeftSettings
from utils.errors import ConfigError, UserError
from utils.types import Checkpoint


@runtime_checkable
class TrainsPart(Protocol):
    """A model that is no TransformerModel, and applies the settings in its own way."""

    def train_part(self, part: PeftSettings) -> None: ...


@runtime_checkable
class ExportsAdapter(Protocol):
    def export_adapter(self, folder: Path) -> str:
        """Write the adapter, and return the code that loads it, for the model card."""


@runtime_checkable
class HasUntrainedTokens(Protocol):
    def untrained_tokens(self) -> list[int]:
        """Return the tokens that the model needs and its base never learnt. LoRA trains their rows too."""


class PartlyTrained:
    """Applies model.args.lora, freeze and dtype to a model that has been built, and stays on it as `trained_part`."""

    def __init__(self, model: TransformerModel, part: PeftSettings) -> None:
        self.model = model
        self.part = part
        self.adapter: Adapter | None = None
        model.trained_part = self

        base = part.base or BaseWeights("")
        transformer = model.transformer
        if part.quantize and not any(isinstance(layer, QuantizedLayer) for layer in transformer.modules()):
            quantize(transformer, getattr(transformer, "new_parameters", []))  # as it was not, while it loaded
        if part.lora:
            part.tokens = sorted({*part.tokens, *base.added_rows})
            self.adapter = Adapter(transformer, part.lora, part)
        freeze(model, part.freeze)
        if (
            part.is_new
            and base.added_rows
            and not (part.lora or transformer.get_input_embeddings().weight.requires_grad)
        ):
            raise ConfigError("model.args.freeze covers the embeddings, so the added tokens could not be learnt.")
        if part.dtype != "float32":
            in_half = allow_half_weights(transformer, with_vocabulary=not (part.lora and part.tokens))
            base.convert(model, in_half, getattr(torch, part.dtype))
        elif part.quantize:
            base.convert(model)
        base.name_parameters(model)

    def merge(self, layer: nn.Module | None = None) -> None:
        """Make the model a plain one in float32, or only that layer of it."""
        module = self.model if layer is None else layer
        materialize(module)
        module.float()
        dequantize(module)
        if module is not self.model:
            merge_layers(module)
            return
        if self.adapter:
            self.adapter.merge()
        self.model.requires_grad_(True)
        self.model.trained_part = None

    def leave_out_base(self, checkpoint: Checkpoint) -> None:
        part = self.part
        settings = {"lora": part.lora and asdict(part.lora), "freeze": part.freeze, "dtype": part.dtype}
        if part.quantize:
            settings["quantize"] = part.quantize
        found = {"tokens": part.tokens, "experts": part.experts or []}
        description = checkpoint["model"] | {"trained_part": settings | found}
        state = checkpoint["state_dict"]
        if part.base and (left_out := part.base.unchanged(self.model, state)):
            description["base_weights"] = part.base.record(left_out)
            checkpoint["state_dict"] = {name: tensor for name, tensor in state.items() if name not in left_out}
        checkpoint["model"] = description


def train_part(model: nn.Module, part: PeftSettings) -> None:
    """Apply the settings, in place of any earlier ones."""
    if isinstance(model, TrainsPart):
        model.train_part(part)
        return
    if not isinstance(model, TransformerModel):
        raise ConfigError(f"model.type: {type(model).__name__} cannot take the weights of a lora or freeze run.")
    if model.trained_part:
        model.trained_part.merge()
    if part:
        PartlyTrained(model, part)


def export_adapter(model: nn.Module, folder: Path) -> str:
    """Write the adapter for export.py --adapter, and return the code for the model card."""
    if isinstance(model, ExportsAdapter):
        return model.export_adapter(folder)
    peft = model_hook(model, "trained_part")
    if not isinstance(peft, PartlyTrained) or not peft.adapter:
        raise UserError("--adapter is for a run with model.args.lora.")
    base = peft.part.base
    if not base:
        raise UserError(
            "--adapter needs a base to name, and a run that began from changed weights has none. Export it merged."
        )

    unchanged = base.unchanged(model, model.state_dict())
    names = [name for name, _ in peft.model.transformer.named_parameters()]
    peft.adapter.export(folder, base, changed=[name for name in names if f"transformer.{name}" not in unchanged])
    return peft.adapter.usage(base)
