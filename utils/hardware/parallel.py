"""Running one model on several devices: DataParallel in one process, DDP under torchrun."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from utils.config.schema import TrainerSettings
from utils.errors import ConfigError
from utils.hardware.processes import world_size
from utils.options import load_option
from utils.tensors import map_tensors, take_from_file
from utils.types import Built, State


class Parallel:
    """`module` is what a step calls. The state it gives and takes is always that of one plain process."""

    needs_equal_micro_batches = False
    is_sharded = False

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, device: torch.device, gpus: list[int], settings: TrainerSettings
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.device = device
        self.settings = settings
        self._is_checkpointing = False
        if settings.gradient_checkpointing and not self.start_checkpointing():
            raise ConfigError(
                "trainer.gradient_checkpointing: no part of this model has gradient_checkpointing_enable()."
            )
        if settings.compile:
            load_option("fast_paths", "trainer.compile").check_can_compile(device)
        self._use(self.wrap(gpus))
        if settings.use_kernels:
            load_option("fast_paths", "trainer.use_kernels").use_hub_kernels(model)

    def start_checkpointing(self) -> bool:
        """Have the backward pass recompute activations. Return false if it does already, or the model cannot."""
        for module in () if self._is_checkpointing else self.model.modules():
            for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable"):  # transformers renamed it
                if hasattr(module, name) and getattr(module, "supports_gradient_checkpointing", True):
                    getattr(module, name)({"use_reentrant": False})
                    self._is_checkpointing = True
                    return True
        return False

    def _use(self, wrapped: nn.Module) -> None:
        self.wrapped = wrapped
        self.module = wrapped
        if self.settings.compile:
            self.module = cast(nn.Module, torch.compile(wrapped, dynamic=True))
        self._trainable = self._trainable_now()

    def _trainable_now(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.model.parameters()]

    def wrap(self, gpus: list[int]) -> nn.Module:
        self.model.to(self.device)
        if self.optimizer.state:  # Adagrad makes its own where the parameters then were. Loading moves it to them.
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        if world_size() > 1:
            return self._distributed()
        if len(gpus) > 1:
            return _DataParallel(self.model, gpus)
        return self.model

    def _distributed(self) -> DistributedDataParallel:
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first step,
        # which would change the order of the sums, and so the last bits, of a resumed run.
        # DDP would send the buffers in each forward pass, of which the processes may make unequal numbers.
        return DistributedDataParallel(self.model, find_unused_parameters=True, broadcast_buffers=False)

    def sync_buffers(self, names: list[str]) -> None:
        """Batch norm's statistics differ by process. Rank 0's count, as they are the ones that are saved."""
        if isinstance(self.wrapped, DistributedDataParallel):
            for name in names:
                dist.broadcast(self.model.get_buffer(name), 0)

    def refresh(self) -> None:
        """Call when parameters have been frozen, unfrozen or added to the optimizer."""
        # DDP averages the gradients of only those that were trainable when it was built.
        if isinstance(self.wrapped, DistributedDataParallel) and self._trainable != self._trainable_now():
            self._use(self._distributed())

    def sync(self, last: bool) -> contextlib.AbstractContextManager[None]:
        """Surrounds a micro-batch's forward and backward passes: gradients travel only after the last."""
        if isinstance(self.wrapped, DistributedDataParallel) and not last:
            return self.wrapped.no_sync()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        """The plain model, the same in every process, which each may call as often as it likes."""
        if world_size() > 1:
            for buffer in self.model.buffers():  # batch-norm statistics differ by process
                dist.broadcast(buffer, 0)
        yield self.model

    def check_state(self, name: str, state: State, part: object) -> None:
        """Refuse a part of `trainer.stateful` that this strategy could not save."""

    def model_state(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    def optimizer_state(self) -> State:
        """Complete in the main process. Every process must call it."""
        return self.optimizer.state_dict()

    def load_optimizer_state(self, state: State) -> None:
        self.optimizer.load_state_dict(map_tensors(take_from_file, state))


class _DataParallel(nn.DataParallel):
    """torch's own turns autocast on again in each replica's thread without its dtype, so bf16 would become fp16."""

    def parallel_apply(self, replicas: Sequence[Built], inputs: Sequence[object], kwargs: object) -> list[object]:
        device_type = self.src_device_obj.type
        dtype = torch.get_autocast_dtype(device_type)
        enabled = torch.is_autocast_enabled(device_type)

        def in_autocast(replica: nn.Module) -> Callable[..., object]:
            def forward(*args: object, **kwargs: object) -> object:
                with torch.autocast(device_type, dtype, enabled):
                    return replica(*args, **kwargs)

            return forward

        return super().parallel_apply(list(map(in_autocast, replicas)), inputs, kwargs)


def parallel_class(strategy: str) -> type[Parallel]:
    """Return the class that carries out a `trainer.strategy`."""
    return Parallel if strategy in ("auto", "ddp") else load_option("sharding").parallel_class(strategy)
