"""Faster versions, on a CPU, of the two layers that have a row for each token: the embeddings and the head.

Their gradient is often the largest tensor of a step. These add to it in place, where autograd would make copies.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from options.fast_paths.onednn import eager_on_cpu, product, suits

SLICE = 512  # of the head's outputs at a time. On AMD processors, MKL takes up to twice as long over all at once.


class Embedding(nn.Embedding):
    """Adds the rows in use to the gradient of a tied head or an earlier micro-batch, and not a whole table of zeros.

    The sparse form never shows: `weight.grad`, hooks and torch.autograd.grad all get a dense gradient.
    """

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        has_options = self.sparse or self.max_norm or self.scale_grad_by_freq
        if has_options or not (eager_on_cpu(weight) and weight.is_leaf and weight.requires_grad):
            return super().forward(input)
        # Hooked on first use, as copying or sharding a model makes new parameters.
        if _densify not in (weight._post_accumulate_grad_hooks or {}).values():
            weight.register_post_accumulate_grad_hook(_densify)
        return _Lookup.apply(weight, input, self.padding_idx)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, weight: Tensor, ids: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        vars(ctx).update(weight=weight, padding_idx=-1 if padding_idx is None else padding_idx)
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors  # type: ignore[attr-defined]
        weight, padding_idx = vars(ctx)["weight"], vars(ctx)["padding_idx"]
        sparse = _goes_only_to_grad(weight)
        return torch.ops.aten.embedding_backward(gradient, ids, len(weight), padding_idx, False, sparse), None, None


class Head(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not (eager_on_cpu(input) and self.weight.is_leaf) or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        logits = _Projection.apply(input.reshape(-1, input.shape[-1]), self.weight, self.bias)
        return logits.view(*input.shape[:-1], len(self.weight))


class _Projection(torch.autograd.Function):
    """[positions, width] -> [positions, vocabulary]"""

    @staticmethod
    def forward(ctx: FunctionCtx, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)  # so that autograd notices a change in place
        vars(ctx).update(weight=weight)  # the parameter itself, which gradient checkpointing would not give back
        if suits(hidden, weight.T):
            return product(hidden, weight.T, bias)
        logits = hidden.new_empty(len(hidden), len(weight))
        for start in range(0, len(weight), SLICE):
            part = slice(start, start + SLICE)
            if bias is None:
                torch.mm(hidden, weight[part].T, out=logits[:, part])
            else:
                torch.addmm(bias[part], hidden, weight[part].T, out=logits[:, part])
        return logits

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        hidden, _ = ctx.saved_tensors  # type: ignore[attr-defined]
        weight = vars(ctx)["weight"]
        for_hidden, for_weight, for_bias = ctx.needs_input_grad  # type: ignore[attr-defined]
        return (
            product(gradient, weight) if for_hidden else None,
            _weight_gradient(weight, gradient, hidden) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _weight_gradient(weight: Tensor, gradient: Tensor, hidden: Tensor) -> Tensor:
    if not _goes_only_to_grad(weight):
        return gradient.T @ hidden
    _densify(weight)
    if suits(gradient.T[:SLICE], hidden):
        _add_with_onednn(weight, gradient, hidden)
    elif weight.grad is None:
        weight.grad = gradient.T @ hidden
    else:
        weight.grad.addmm_(gradient.T, hidden)
    # Nothing is left to add. But with None, autograd would not call the hooks that follow an addition.
    return torch.zeros(weight.shape, dtype=weight.dtype, layout=torch.sparse_coo)


def _add_with_onednn(weight: Tensor, gradient: Tensor, hidden: Tensor) -> None:
    """oneDNN cannot add in place, and copies `gradient` to transpose it. Slices keep both copies small."""
    if weight.grad is None and gradient.numel() < weight.numel():
        weight.grad = product(gradient.T, hidden)
        return
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    for total, part in zip(weight.grad.split(SLICE), gradient.T.split(SLICE), strict=True):
        total += product(part, hidden)


def _goes_only_to_grad(weight: Tensor) -> bool:
    """During a backward pass: whether nothing will see the gradient before it is added to `weight.grad`."""
    first_hook = next(iter((weight._post_accumulate_grad_hooks or {}).values()), _densify)
    if weight._backward_hooks or first_hook is not _densify or torch.is_grad_enabled():
        return False
    if weight.dtype == torch.float16:  # in which torch cannot add sparse tensors
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(weight).node)
    except RuntimeError:  # which is how torch says that this is torch.autograd.grad
        return False


def _densify(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
