"""trainer.strategy "zero" and "fsdp": sharing the optimizer's state, and the weights, among the processes."""

import torch
from torch import nn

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


def shard_teacher(model: nn.Module, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh

    from options.sharding.gathering import shard_frozen

    shard_frozen(model, init_device_mesh(device.type, (world_size(),)), device)
