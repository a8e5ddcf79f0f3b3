"""Running one model on several devices: DataParallel in one process, DDP under torchrun."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from utils.config.check import TrainerSettings
from utils.errors import ConfigError
from utils.hardware.processes import world_size
from utils.log import log


class Parallel:
    """`module` is what a step calls. The state it gives and takes is always that of one plain process."""

    needs_equal_micro_batches = False

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, device: torch.device, gpus: list[int], settings: TrainerSettings
    ) -> None:
        self.model, self.optimizer, self.device, self.settings = model, optimizer, device, settings
        if settings.gradient_checkpointing:
            _enable_gradient_checkpointing(model)
        self.wrapped = self.wrap(gpus)
        self.module: Any = torch.compile(self.wrapped, dynamic=True) if settings.compile else self.wrapped

    def wrap(self, gpus: list[int]) -> nn.Module:
        self.model.to(self.device)
        if world_size() > 1:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the first step,
            # which would change the order of the sums, and so the last bits, of a resumed run.
            return DistributedDataParallel(self.model, find_unused_parameters=True)
        return nn.DataParallel(self.model, gpus) if len(gpus) > 1 else self.model

    def sync(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a micro-batch's forward and backward passes: gradients travel only after the last."""
        if isinstance(self.wrapped, DistributedDataParallel) and not last:
            return self.wrapped.no_sync()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """The plain model, the same in every process, to evaluate with no further communication."""
        if world_size() > 1:
            for buffer in self.model.buffers():  # batch-norm statistics differ by process
                dist.broadcast(buffer, 0)
        yield self.model

    def model_state(self) -> dict[str, Any]:
        return self.model.state_dict()

    def optimizer_state(self) -> dict[str, Any]:
        """Whole in the main process. Every process must call it."""
        return self.optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


def parallel_class(strategy: str) -> type[Parallel]:
    if strategy not in ("zero", "fsdp"):
        return Parallel
    if world_size() == 1:
        log.info("trainer.strategy %s needs torchrun and several processes: nothing is sharded.", strategy)
        return Parallel
    from utils.hardware.sharding import FullySharded, ShardedOptimizer

    return ShardedOptimizer if strategy == "zero" else FullySharded


def _enable_gradient_checkpointing(model: nn.Module) -> None:
    for module in model.modules():
        for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable"):  # transformers renamed it
            if hasattr(module, name) and getattr(module, "supports_gradient_checkpointing", True):
                return getattr(module, name)({"use_reentrant": False})
    raise ConfigError("trainer.gradient_checkpointing: no part of this model has gradient_checkpointing_enable().")
