"""Keeping frozen matrices in half precision. Only their storage changes: the arithmetic is in the run's precision."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from utils.errors import ConfigError
from utils.options import has_option, load_option
from utils.pretrained import PretrainedModel

# The fast paths cannot replace these layers, so their product is used here. It is F.linear wherever that is as fast.
multiply: Callable[..., Tensor] = load_option("fast_paths").onednn_linear if has_option("fast_paths") else F.linear


class _AutogradContext(Protocol):
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def allow_half_weights(transformer: PretrainedModel, with_vocabulary: bool) -> set[Tensor]:
    """Returns the frozen weights that may now have any floating type: those of linear layers and of the embeddings."""
    embeddings = transformer.get_input_embeddings().weight
    float32_only = set(getattr(transformer, "_keep_in_fp32_modules", None) or ())  # such as T5's wo
    kept: set[Tensor] = set()
    for table in (transformer.get_input_embeddings(), transformer.get_output_embeddings()):
        # Gemma would scale its embeddings in their own type.
        if table is not None and (not with_vocabulary or hasattr(table, "embed_scale")):
            kept.update(table.parameters())

    allowed = set()
    for name, module in transformer.named_modules():
        weight = module._parameters.get("weight")
        if weight is None or weight.requires_grad or weight in kept or float32_only & set(name.split(".")):
            continue
        if type(module) is nn.Linear:
            module.__class__ = _Linear
        elif type(module).__name__ == "Conv1D":
            module.__class__ = _transposed_class()
        elif isinstance(module, nn.Embedding) and weight is embeddings:
            module.register_forward_hook(_to_float32)
        else:
            kept.add(weight)
        allowed.add(weight)
    return allowed - kept


def _to_float32(embeddings: nn.Embedding, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    _check_is_frozen(embeddings.weight)
    return output.float()


def _check_is_frozen(weight: Tensor) -> None:
    if weight.requires_grad and weight.dtype != torch.float32:
        raise ConfigError("model.args.dtype: a weight in half precision cannot be unfrozen. Leave dtype out.")


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_is_frozen(weight)
    if weight.dtype == torch.float32 or torch.is_autocast_enabled(values.device.type):
        return multiply(values, weight, bias)
    output = _Float32Product.apply(values.float(), weight)
    if bias is None:
        return output
    return output + bias


class _Float32Product(torch.autograd.Function):
    """Makes the float32 weights anew in each pass. Autograd would keep them all until the backward one."""

    @staticmethod
    def forward(ctx: _AutogradContext, values: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return multiply(values, weight.float())

    @staticmethod
    def backward(ctx: _AutogradContext, gradient: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return multiply(gradient, weight.float().T), None


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


def _transposed_class() -> type[nn.Module]:
    """GPT-2's linear layer. It is defined here as importing transformers takes seconds."""
    from transformers.pytorch_utils import Conv1D

    class Transposed(Conv1D):
        def forward(self, x: Tensor) -> Tensor:
            return _linear(x, self.weight.T, self.bias)

    return Transposed
