"""The log-probabilities of the right tokens, a chunk of positions at a time, so that no more logits ever exist."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 2**23  # logits: 32 MiB, which stays near a processor's cache
GPU_CHUNK = 2**27  # 512 MiB, as each chunk costs a dozen launches
LEAST_ROWS = 128  # below which the matrix product is slow

Head = Callable[[Tensor], Tensor]  # hidden states [positions, width] -> logits [positions, vocabulary]


def chunk_size(device: torch.device) -> int:
    return CHUNK if device.type == "cpu" else GPU_CHUNK


@torch.compiler.disable
def log_probs_in_chunks(head: Head, hidden: Tensor, labels: Tensor, vocabulary: int, head_is_trained: bool) -> Tensor:
    """hidden [positions, width], labels [positions] -> [positions]."""
    rows = max(LEAST_ROWS, chunk_size(hidden.device) // vocabulary)
    parts = []
    for chunk, chunk_labels in zip(hidden.split(rows), labels.split(rows), strict=True):
        if not torch.is_grad_enabled():
            parts.append(_log_probs(head, chunk, chunk_labels))
        elif head_is_trained or not chunk.requires_grad:  # the backward pass computes the logits again
            parts.append(checkpoint(_log_probs, head, chunk, chunk_labels, use_reentrant=False))
        else:
            parts.append(_with_gradient_now(head, chunk, chunk_labels))
    return torch.cat(parts)


def _log_probs(head: Head, hidden: Tensor, labels: Tensor) -> Tensor:
    return -F.cross_entropy(head(hidden).float(), labels, reduction="none")


def _with_gradient_now(head: Head, hidden: Tensor, labels: Tensor) -> Tensor:
    """For a frozen head. Each position's gradient is small, so it is taken at once, and kept in place of its logits."""
    leaf = hidden.detach().requires_grad_()
    logits = head(leaf)
    edge = torch.autograd.graph.get_gradient_edge(logits)  # now, as autograd would copy logits that have changed

    # In the logits' own memory, work out the gradient with respect to them: one at the label, less the softmax.
    values = logits.detach().float()
    values -= values.amax(1, keepdim=True)
    at_label = values.gather(1, labels[:, None])
    total = values.exp_().sum(1, keepdim=True)
    values.div_(-total).scatter_add_(1, labels[:, None], torch.ones_like(total))
    (gradient,) = torch.autograd.grad(edge, leaf, values.to(logits.dtype))

    # The second term is zero, and has that gradient.
    return (at_label - total.log()).squeeze(1) + ((hidden - hidden.detach()) * gradient).sum(1)
