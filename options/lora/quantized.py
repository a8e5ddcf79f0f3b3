"""model.args.quantize: frozen linear layers in 4 bits, as in QLoRA (Dettmers et al., 2023).

bitsandbytes packs and unpacks the weights. Its own layer is not used, as that repacks them for some processors when it
is evaluated, after which a resumed run would differ.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor, nn

from model.loading import AutoClass
from options.lora.half_weights import multiply
from utils.errors import ConfigError, require
from utils.pretrained import PretrainedConfig, PretrainedModel
from utils.tensors import release
from utils.types import Json, JsonObject


def _functions() -> ModuleType:
    return require("bitsandbytes.functional", "lora", "A model in 4 bits")


class QuantizedLayer(nn.Module):
    """Mixed into the class of a linear layer, whose `weight` it replaces with `packed` and `scales`."""

    packed: nn.Parameter  # two weights a byte
    scales: nn.Parameter  # one for each block of weights
    layout: JsonObject  # the other arguments of bitsandbytes' QuantState
    bias: nn.Parameter | None
    float_class: type[nn.Module]

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the weights as [outputs, inputs]."""
        state = _functions().QuantState(self.scales.data, dtype=dtype, **self.layout)
        return _functions().dequantize_4bit(self.packed.data, state).view(self.layout["shape"])

    @property
    def weight(self) -> Tensor:
        """For code that reads it, such as peft's."""
        matrix = self.matrix(torch.float32)
        return matrix if isinstance(self, nn.Linear) else matrix.T  # GPT-2 keeps it transposed

    def forward(self, values: Tensor) -> Tensor:
        if torch.is_autocast_enabled(values.device.type):
            values = values.to(torch.get_autocast_dtype(values.device.type))
        output = _Product.apply(values, self)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _Context(Protocol):
    layer: QuantizedLayer


class _Product(torch.autograd.Function):
    """Unpacks the weights anew in each pass. Autograd would keep them all until the backward one."""

    @staticmethod
    def forward(ctx: _Context, values: Tensor, layer: QuantizedLayer) -> Tensor:
        ctx.layer = layer
        return multiply(values, layer.matrix(values.dtype))

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return multiply(gradient, ctx.layer.matrix(gradient.dtype).T), None


@functools.cache
def _quantized_class(float_class: type[nn.Module]) -> type[QuantizedLayer]:
    return type(f"Quantized{float_class.__name__}", (QuantizedLayer, float_class), {"float_class": float_class})


def _install(layer: nn.Module, float_class: type, packed: Tensor, state: Json) -> None:
    scales = state.absmax
    if state.nested:  # the scales are quantised too
        scales = _functions().dequantize_blockwise(scales, state.state2) + state.offset
    del layer._parameters["weight"]
    layer.__class__ = _quantized_class(float_class)
    layer.packed = nn.Parameter(packed.data.view(torch.uint8).cpu(), requires_grad=False)
    layer.scales = nn.Parameter(scales.float().cpu(), requires_grad=False)
    vars(layer)["layout"] = {"shape": state.shape, "blocksize": state.blocksize, "quant_type": state.quant_type}


def float_layers(transformer: PretrainedModel) -> Iterator[tuple[str, nn.Module]]:
    """Yield the linear layers that are not quantised, with their names."""
    from transformers.pytorch_utils import Conv1D

    for name, layer in transformer.named_modules():
        if isinstance(layer, nn.Linear | Conv1D) and not isinstance(layer, QuantizedLayer) and ".lora_" not in name:
            yield name, layer


def quantize(transformer: PretrainedModel, new_parameters: list[str]) -> None:
    """Quantise the linear layers of its body, one at a time. Every layer of a head stays in float."""
    body = set(transformer.base_model.modules()) - {transformer.get_output_embeddings()}
    for name, layer in list(float_layers(transformer)):
        if type(layer).__name__ not in ("Linear", "Conv1D"):  # a subclass may do more than multiply
            continue
        if layer not in body or "pooler" in name or f"{name}.weight" in new_parameters:
            continue
        weight = layer.get_parameter("weight").data
        matrix = weight if isinstance(layer, nn.Linear) else weight.T
        packed, state = _functions().quantize_4bit(matrix.float().contiguous(), blocksize=64, quant_type="nf4")
        _install(layer, type(layer), packed, state)
        release(weight)


def dequantize(model: nn.Module) -> None:
    """Give each layer, in float32, exactly the weights that it has been computing with."""
    for layer in model.modules():
        if isinstance(layer, QuantizedLayer):
            weight = layer.weight.contiguous()
            del layer.packed, layer.scales
            layer.__class__ = layer.float_class  # type: ignore[assignment]
            layer.register_parameter("weight", nn.Parameter(weight))


class Quantizing:
    """Stands for one of transformers' Auto classes. No float copy of the model is made on the way."""

    def __init__(self, auto_class: AutoClass, own_config: PretrainedConfig) -> None:
        self.auto_class = auto_class
        self.__name__ = auto_class.__name__
        self._model_mapping = auto_class._model_mapping
        self.from_config = auto_class.from_config
        self.stored_as = getattr(own_config, "quantization_config", None)

    def from_pretrained(self, config: PretrainedConfig, **options: Json) -> tuple[PretrainedModel, JsonObject]:
        if self.stored_as:
            if not self.stored_as.get("load_in_4bit"):
                raise ConfigError("model.args.name: of quantised models, only bitsandbytes' 4-bit ones can be trained.")
            _functions()
            config.quantization_config = self.stored_as  # which a checkpoint's config lacks
            options["device_map"] = "cpu"
        model, loading = self.auto_class.from_pretrained(config=config, **options)
        if self.stored_as:
            _take_over(model)
        else:
            quantize(model, [*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])])
        return model, loading


def _take_over(model: PretrainedModel) -> None:
    """Replace bitsandbytes' layers, and have transformers and peft take it for a plain model."""
    from transformers.pytorch_utils import Conv1D

    for layer in model.modules():
        if type(layer).__name__ == "Linear4bit":
            float_class: type = Conv1D if vars(layer).get("source_cls") is Conv1D else nn.Linear
            vars(layer).update(nf=layer.out_features, nx=layer.in_features)  # as Conv1D calls them
            _install(layer, float_class, layer.weight, layer.weight.quant_state)
    for name in ("hf_quantizer", "is_quantized", "is_loaded_in_4bit", "is_4bit_serializable", "quantization_method"):
        vars(model).pop(name, None)
    vars(model).pop("hf_device_map", None)
    model._weight_conversions = None  # which saving would try to undo
    del model.config.quantization_config
