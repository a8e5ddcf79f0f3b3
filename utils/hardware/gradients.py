"""Working on gradients wherever they are: sharded by FSDP, or on parameters that DDP does not know of."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from utils.hardware.processes import all_reduce_max, world_size
from utils.options import load_option


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def clip_gradients(parameters: Iterable[Tensor], limit: float | None) -> Tensor:
    """Scale the gradients down to a total norm of `limit`, if set, and return their norm before that."""
    with_gradients = [parameter for parameter in parameters if parameter.grad is not None]
    # torch cannot take sharded and plain tensors in one call.
    plain = [parameter for parameter in with_gradients if not is_sharded(parameter)]
    sharded = [parameter for parameter in with_gradients if is_sharded(parameter)]
    norm = _gradient_norm(plain)
    if sharded:
        norm = load_option("sharding").clip_shards(sharded, norm, limit)
    if limit:
        torch.nn.utils.clip_grads_with_norm_(plain, limit, norm)
    return norm


def _gradient_norm(parameters: list[Tensor]) -> Tensor:
    gradients = []
    for parameter in parameters:
        assert parameter.grad is not None
        if parameter.grad.is_sparse:
            gradients.append(parameter.grad.coalesce().values())
        elif _is_large_cpu_matrix(parameter.grad):
            # torch would sum all of it in one float, on one thread: slow, and 0.3% short for GPT-2's embeddings.
            gradients.append(torch.linalg.vector_norm(parameter.grad, dim=1))
        else:
            gradients.append(parameter.grad)
    return torch.nn.utils.get_total_norm(gradients)


def _is_large_cpu_matrix(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 2 and tensor.numel() >= 2**17


def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Over the processes, as DDP does for the model's."""
    if world_size() == 1 or not parameters:
        return
    is_used = all_reduce_max(*(parameter.grad is not None for parameter in parameters))
    for parameter, used in zip(parameters, is_used, strict=True):
        if not used:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)
        parameter.grad /= world_size()
