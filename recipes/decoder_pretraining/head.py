"""The log-probabilities of the right tokens under a head that is trained, with one chunk of logits at a time.

The gradient of their sum is taken while each chunk exists, so the logits are neither kept nor computed twice.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from recipes.generation.log_probs import Head

CPU_ROWS = 512  # in a chunk
GPU_ROWS = 2048


@torch.compiler.disable
def log_probs_with_gradient(head: Head, parameters: Sequence[Tensor], hidden: Tensor, labels: Tensor) -> Tensor:
    """hidden [positions, width], labels [positions] -> [positions]. `parameters` are those of the head that learn."""
    return _LogProbs.apply(head, hidden.float(), labels, *parameters)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, head: Head, hidden: Tensor, labels: Tensor, *parameters: Tensor) -> Tensor:
        log_probs, gradients = _run_chunks(head, parameters, hidden, labels, weights=None)
        ctx.save_for_backward(hidden, labels, *gradients)
        vars(ctx).update(head=head, parameters=parameters)
        return log_probs

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, weights: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels, *gradients = ctx.saved_tensors  # type: ignore[attr-defined]
        if weights.stride() == (0,):  # one number for all positions, which is what a sum sends back
            gradients = [gradient * weights[0] for gradient in gradients]
        else:
            _, gradients = _run_chunks(vars(ctx)["head"], vars(ctx)["parameters"], hidden, labels, weights)
        return None, gradients[0], None, *gradients[1:]


def _run_chunks(
    head: Head, parameters: Sequence[Tensor], hidden: Tensor, labels: Tensor, weights: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Return the log-probabilities, and the gradients of their weighted sum for `hidden` and for each parameter."""
    rows = CPU_ROWS if hidden.is_cpu else GPU_ROWS
    log_probs, for_hidden = [], []
    for_parameters = [torch.zeros_like(parameter) for parameter in parameters]
    for start in range(0, len(hidden), rows):
        chunk = hidden[start : start + rows].detach().requires_grad_()
        chosen = labels[start : start + rows, None]
        with torch.enable_grad():
            logits = head(chunk)

        # By way of the likeliest token, as the right one's probability may be too small for a float.
        scores = logits.float()
        probabilities = scores.softmax(1)
        log_probs.append(scores.gather(1, chosen)[:, 0] - scores.amax(1) + probabilities.amax(1).log())

        # The logits' gradient is one_hot - probabilities. Its sign is put right on the smaller tensors.
        errors = probabilities.scatter_add_(1, chosen, scores.new_full(chosen.shape, -1))
        if weights is not None:
            errors *= weights[start : start + rows, None]
        for_chunk, *others = torch.autograd.grad(logits, [chunk, *parameters], errors.to(logits.dtype))
        for_hidden.append(-for_chunk)
        for total, gradient in zip(for_parameters, others, strict=True):
            total -= gradient
    return torch.cat(log_probs), [torch.cat(for_hidden), *for_parameters]
