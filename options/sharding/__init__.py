"""trainer.strategy "zero" and "fsdp": sharing the optimizer's state, and the weights, among the processes."""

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

    from options.sharding.strategies import FullySharded, ShardedOptimizer  # slow to import

    return ShardedOptimizer if strategy == "zero" else FullySharded
