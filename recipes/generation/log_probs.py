"""The log-probabilities of the right tokens, a chunk of positions at a time, so that no more logits ever exist."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 2**23  # logits: 32 MiB
LEAST_ROWS = 128  # below which the matrix product is slow

Head = Callable[[Tensor], Tensor]  # hidden states [positions, width] -> logits [positions, vocabulary]


@torch.compiler.disable
def log_probs_in_chunks(head: Head, hidden: Tensor, labels: Tensor, vocabulary: int, head_is_trained: bool) -> Tensor:
    """hidden [positions, width], labels [positions] -> [positions]."""
    rows = max(LEAST_ROWS, CHUNK // vocabulary)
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
    log_probs = _log_probs(head, leaf, labels)
    (gradient,) = torch.autograd.grad(log_probs.sum(), leaf)
    # The second term is zero, and has that gradient.
    return log_probs.detach() + ((hidden - hidden.detach()) * gradient).sum(1)
