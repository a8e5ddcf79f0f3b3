"""Faster stand-ins for a few layers of a transformers model. Weights, their names and the mathematics stay the same.

Delete the call in model/transformer.py to train the layers as they come.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def speed_up(transformer: nn.Module) -> None:
    from transformers import AttentionInterface
    from transformers.activations import NewGELUActivation

    AttentionInterface.register("sdpa", _attention)
    faster = {nn.Dropout: _Dropout, nn.Embedding: _Embedding, NewGELUActivation: _TanhGELU}
    for module in transformer.modules():
        module.__class__ = faster.get(type(module), type(module))


def _eager_on_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def dropout(values: Tensor, p: float) -> Tensor:
    """On a CPU, torch draws 64 random bits for each element, on one thread. 16 give the rate to within 1e-5."""
    dropped = round(p * 2**16)
    if not _eager_on_cpu(values) or not 0 < dropped < 2**16:
        return F.dropout(values, p)
    seed = int(torch.randint(2**62, ()))  # from torch, whose generator gradient checkpointing rewinds
    draws = np.random.SFC64(seed).random_raw(values.numel() // 4 + 1).view(np.uint16)[: values.numel()]
    kept = torch.from_numpy((draws >= dropped).view(np.uint8)).view(values.shape)
    return torch.addcmul(values.new_zeros(()), values, kept, value=2**16 / (2**16 - dropped))


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """The CPU's fused attention has no dropout, so the plain cases are written out here, with the dropout above."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask, p = args[0] if args else options.get("attention_mask"), options.get("dropout")
    causal = options["is_causal"] if options.get("is_causal") is not None else getattr(module, "is_causal", True)
    plain = key.shape[1] == query.shape[1] and (mask.dtype == torch.bool if mask is not None else not causal)
    if not (p and plain and _eager_on_cpu(query)) or options.get("softcap") or options.get("s_aux") is not None:
        return sdpa_attention_forward(module, query, key, value, *args, **options)
    scores = (query * (options.get("scaling") or query.shape[-1] ** -0.5)) @ key.transpose(2, 3)
    if options.get("position_bias") is not None:
        scores = scores + options["position_bias"]
    if mask is not None:
        scores = scores.masked_fill_(~mask, torch.finfo(scores.dtype).min)
    return (dropout(scores.softmax(-1), p) @ value).transpose(1, 2).contiguous(), None


class _TanhGELU(nn.Module):
    """GPT-2's activation as one operator, where transformers has eight."""

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate="tanh")


class _Embedding(nn.Embedding):
    """Adds the rows in use to the gradient of a tied head or an earlier micro-batch, and not a whole table of zeros.

    `weight.grad` is dense as ever, but torch.autograd.grad may return a sparse tensor.
    """

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        usual = not (self.sparse or self.max_norm or self.scale_grad_by_freq)
        if not (usual and _eager_on_cpu(weight) and weight.is_leaf and weight.requires_grad):
            return super().forward(input)
        # Hooked on first use, as copying or sharding a model makes new parameters.
        if _densify not in (weight._post_accumulate_grad_hooks or {}).values():
            weight.register_post_accumulate_grad_hook(_densify)
        return F.embedding(input, weight, self.padding_idx, sparse=True)


def _densify(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
