"""Weights in the blocks that oneDNN multiplies from. It would otherwise copy each matrix into them at every call."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from options.fast_paths.linear_layers import Conv1D, Linear
from options.fast_paths.vocabulary_layers import Head


class _PackedWeight(Tensor):
    """Code that reads a layer's weight, and does not call the layer, gets a plain copy."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    blocks: Tensor  # [outputs, inputs]
    is_transposed: bool

    def __new__(cls, plain: Tensor, is_transposed: bool) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, plain.shape, dtype=plain.dtype)
        matrix = plain.T if is_transposed else plain
        weight.blocks = torch.ops.mkldnn._reorder_linear_weight(matrix.detach().contiguous())
        weight.is_transposed = is_transposed
        return weight

    def plain(self) -> Tensor:
        matrix = self.blocks.to_dense()
        return matrix.T if self.is_transposed else matrix

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        plain_args, plain_kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return operator(*plain_args, **plain_kwargs)


class _PackedLinear(nn.Module):
    weight: _PackedWeight
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or torch.is_autocast_enabled("cpu"):
            return F.linear(input, self.weight.blocks.to_dense(), self.bias)
        return torch.ops.mkldnn._linear_pointwise(input, self.weight.blocks, self.bias, "none", [], "")


def pack_weights(model: nn.Module) -> None:
    """After this, the model can neither train nor be saved. A tied weight is left, as it would be held twice."""
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        if type(layer) in (Linear, Conv1D, Head) and owners[id(layer.weight)] == 1:
            weight = _PackedWeight(layer.get_parameter("weight"), is_transposed=type(layer) is Conv1D)
            del layer.weight
            vars(layer)["weight"] = weight
            layer.__class__ = _PackedLinear
