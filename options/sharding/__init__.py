"""trainer.strategy "zero" and "fsdp": sharing the optimizer's state, and the weights, among the processes."""

import torch
from torch import Tensor, nn

from utils.config.schema import TrainerSettings
from utils.hardware.parallel import Parallel
from utils.hardware.processes import world_size
from utils.log import log


def check_settings(settings: TrainerSettings) -> None:
    if world_size() == 1:
        log.info("trainer.strategy %s needs torchrun and several processes: nothing is sharded.", settings.strategy)


def parallel_class(strategy: str) -> type[Parallel]:
    if world_size() == 1:
        return Parallel

    from options.sharding.fsdp import FullySharded  # slow to import
    from options.sharding.zero import ShardedOptimizer

    return ShardedOptimizer if strategy == "zero" else FullySharded


def clip_shards(parameters: list[Tensor], norm_of_others: Tensor, limit: float | None) -> Tensor:
    """Clip the gradients that FSDP has sharded, and return the norm of all before that."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm(gradients).full_tensor()  # type: ignore[attr-defined]
    norm = torch.hypot(norm, norm_of_others.to(norm))
    if limit:
        nn.utils.clip_grads_with_norm_(parameters, limit, norm)
    return norm


def shard_teacher(model: nn.Module, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh

    from options.sharding.gathering import shard_frozen

    shard_frozen(model, init_device_mesh(device.type, (world_size(),)), device)
