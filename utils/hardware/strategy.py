"""From `trainer.strategy` to the class that carries it out."""

from utils.hardware.parallel import Parallel
from utils.hardware.processes import world_size
from utils.log import log


def parallel_class(strategy: str) -> type[Parallel]:
    if strategy not in ("zero", "fsdp"):
        return Parallel
    if world_size() == 1:
        log.info("trainer.strategy %s needs torchrun and several processes: nothing is sharded.", strategy)
        return Parallel
    from utils.hardware.sharding import FullySharded, ShardedOptimizer  # slow to import

    if strategy == "zero":
        return ShardedOptimizer
    return FullySharded
