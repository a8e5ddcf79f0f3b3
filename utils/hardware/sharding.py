"""ZeRO and FSDP. Both keep the optimizer object that they are given, so its scheduler goes on working."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from utils.hardware.parallel import Parallel
from utils.hardware.processes import is_main, rank, world_size
from utils.tensors import map_tensors


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """In the order by which the optimizer's state is numbered."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ShardedOptimizer(Parallel):
    """ZeRO stage 1: each process updates its own share of the tensors, and so holds state for those alone."""

    def wrap(self, gpus: list[int]) -> nn.Module:
        self.parameters = _parameters(self.optimizer)
        self.owners, load = [0] * len(self.parameters), [0] * world_size()
        for index, parameter in sorted(enumerate(self.parameters), key=lambda pair: -pair[1].numel()):
            self.owners[index] = load.index(min(load))
            load[self.owners[index]] += parameter.numel()
        self.optimizer.register_step_pre_hook(self._drop_others_gradients)
        self.optimizer.register_step_post_hook(self._exchange_weights)
        return super().wrap(gpus)

    def _drop_others_gradients(self, *_: Any) -> None:
        for parameter, owner in zip(self.parameters, self.owners, strict=True):
            if owner != rank():
                parameter.grad = None

    def _exchange_weights(self, *_: Any) -> None:
        pairs = zip(self.parameters, self.owners, strict=True)
        for transfer in [dist.broadcast(parameter.data, owner, async_op=True) for parameter, owner in pairs]:
            transfer.wait()

    def optimizer_state(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        mine = {i: map_tensors(Tensor.cpu, value) for i, value in state["state"].items() if self.owners[i] == rank()}
        shares: list[Any] = [{}] * world_size()
        dist.gather_object(mine, shares if is_main() else None)
        return state | {"state": {index: value for share in shares for index, value in share.items()}}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        mine = {index: value for index, value in state["state"].items() if self.owners[index] == rank()}
        self.optimizer.load_state_dict(state | {"state": mine})


class FullySharded(Parallel):
    """FSDP2, or ZeRO stage 3: weights, gradients and optimizer state are all sharded."""

    needs_equal_micro_batches = True  # every forward and backward pass communicates

    def wrap(self, gpus: list[int]) -> nn.Module:
        # Evaluating a plain copy lets processes run unequal numbers of batches and call any method.
        self.plain = copy.deepcopy(self.model.cpu())
        initial = self.optimizer.state_dict()  # Adagrad has state before its first step
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        offload = CPUOffloadPolicy(self.device.type == "cuda") if self.settings.cpu_offload else OffloadPolicy()
        mesh = init_device_mesh(self.device.type, (world_size(),))
        for module in [*_blocks(self.model), self.model]:
            fully_shard(module, mesh=mesh, offload_policy=offload)
        sharded = dict(self.model.named_parameters())
        for group in self.optimizer.param_groups:
            group["params"] = [sharded[names[parameter]] for parameter in group["params"]]
        self.optimizer.state.clear()
        self.load_optimizer_state(initial)
        return self.model

    def sync(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # holding gradients back would keep them whole

    def _gather(self, value: Any) -> Tensor:
        value = value.to(self.device)  # from the host, if it was offloaded
        return (value.full_tensor() if isinstance(value, DTensor) else value).cpu()

    def model_state(self) -> dict[str, Any]:
        state = self.plain.state_dict()
        for name, value in self.model.state_dict().items():
            if not isinstance(value, DTensor):
                dist.broadcast(value, 0)
            state[name].copy_(self._gather(value))
        return state

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        self.model_state()
        try:
            yield self.plain.to(self.device)
        finally:
            self.plain.cpu()

    def optimizer_state(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        whole = {}
        for index, value in sorted(state["state"].items()):
            gathered = map_tensors(self._gather, value)
            whole[index] = gathered if is_main() else {}
        return state | {"state": whole}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        parameters: list[Any] = _parameters(self.optimizer)

        def shard(value: Any, like: DTensor) -> Any:
            if not isinstance(value, Tensor) or value.shape != like.shape:
                return value
            return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)

        shards = {i: {k: shard(v, parameters[i]) for k, v in values.items()} for i, values in state["state"].items()}
        self.optimizer.load_state_dict(state | {"state": shards})


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The layers to gather one at a time: members of the outermost module lists. Tied weights stay with the root."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if not isinstance(module, nn.ModuleList) or isinstance(child, nn.ModuleList):
                yield from search(child)
            elif {uses[parameter] for parameter in child.parameters()} == {1}:
                yield child

    return list(search(model))
