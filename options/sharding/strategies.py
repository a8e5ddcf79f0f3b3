"""ZeRO and FSDP. Both keep the optimizer object that they are given, so its scheduler goes on working."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from utils.errors import ConfigError, format_names
from utils.hardware.parallel import Parallel
from utils.hardware.processes import is_main, rank, world_size
from utils.log import log
from utils.tensors import map_tensors
from utils.types import State


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """In the order by which the optimizer's state is numbered."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ShardedOptimizer(Parallel):
    """ZeRO stage 1: each process updates its own share of the tensors, and so holds state for those alone."""

    is_sharded = True

    def wrap(self, gpus: list[int]) -> nn.Module:
        self._owner_of: dict[Tensor, int] = {}
        self._assign_owners()
        self.optimizer.register_step_pre_hook(self._drop_others_gradients)
        self.optimizer.register_step_post_hook(self._exchange_weights)
        return super().wrap(gpus)

    def refresh(self) -> None:
        super().refresh()
        self._assign_owners()

    def _assign_owners(self) -> None:
        """The largest tensors first, each to the process that has least. A tensor never changes its owner."""
        self.parameters = _parameters(self.optimizer)
        load = [0] * world_size()
        for parameter, owner in self._owner_of.items():
            load[owner] += parameter.numel()
        for parameter in sorted(self.parameters, key=lambda parameter: -parameter.numel()):
            if parameter not in self._owner_of:
                owner = load.index(min(load))
                self._owner_of[parameter] = owner
                load[owner] += parameter.numel()
        self.owners = [self._owner_of[parameter] for parameter in self.parameters]

    def _drop_others_gradients(self, *_: object) -> None:
        for parameter, owner in zip(self.parameters, self.owners, strict=True):
            if owner != rank():
                parameter.grad = None

    def _exchange_weights(self, *_: object) -> None:
        transfers = []
        for parameter, owner in zip(self.parameters, self.owners, strict=True):
            transfers.append(dist.broadcast(parameter.data, owner, async_op=True))
        for transfer in transfers:
            transfer.wait()

    def _own_share(self, state: State) -> dict[int, State]:
        self._assign_owners()
        return {index: value for index, value in state["state"].items() if self.owners[index] == rank()}

    def optimizer_state(self) -> State:
        state = self.optimizer.state_dict()
        own_share = map_tensors(Tensor.cpu, self._own_share(state))
        if not is_main():
            dist.gather_object(own_share)
            return state
        shares = [own_share] * world_size()
        dist.gather_object(own_share, shares)
        return state | {"state": {index: value for share in shares for index, value in share.items()}}

    def load_optimizer_state(self, state: State) -> None:
        self.optimizer.load_state_dict(state | {"state": self._own_share(state)})


class FullySharded(Parallel):
    """FSDP2, or ZeRO stage 3: weights, gradients and optimizer state are all sharded."""

    needs_equal_micro_batches = True  # every forward and backward pass communicates
    is_sharded = True

    def wrap(self, gpus: list[int]) -> nn.Module:
        _check_can_shard(self.model, self.optimizer)
        _turn_off_layer_drop(self.model)
        # Evaluating a plain copy lets processes run unequal numbers of batches and call any method.
        self.plain = copy.deepcopy(self.model.cpu())
        initial_state = self.optimizer.state_dict()  # Adagrad has state before its first step
        names = {parameter: name for name, parameter in self.model.named_parameters()}

        offload = OffloadPolicy()
        if self.settings.cpu_offload:
            offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda")
        mesh = init_device_mesh(self.device.type, (world_size(),))
        for module in [*_blocks(self.model), self.model]:
            fully_shard(module, mesh=mesh, offload_policy=offload)

        # Sharding has made new parameters, which take the old ones' places in the optimizer.
        replacements = {old: self.model.get_parameter(name) for old, name in names.items()}
        for group in self.optimizer.param_groups:
            group["params"] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        self.optimizer.state.clear()
        self.load_optimizer_state(initial_state)
        return self.model

    def sync(self, last: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # holding gradients back would keep them unsharded

    def _gather(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device)  # from the host, if it was offloaded
        if isinstance(tensor, DTensor):
            tensor = tensor.full_tensor()
        return tensor.cpu()

    def model_state(self) -> dict[str, Tensor]:
        state = self.plain.state_dict()
        for name, value in self.model.state_dict().items():
            if not isinstance(value, DTensor):  # a buffer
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

    def optimizer_state(self) -> State:
        state = self.optimizer.state_dict()
        unsharded = {}
        for index, values in sorted(state["state"].items()):
            gathered = map_tensors(self._gather, values)
            if is_main():
                unsharded[index] = gathered
        return state | {"state": unsharded}

    def load_optimizer_state(self, state: State) -> None:
        parameters = _parameters(self.optimizer)
        shards = {}
        for index, values in state["state"].items():
            shards[index] = {key: _shard_like(value, parameters[index]) for key, value in values.items()}
        self.optimizer.load_state_dict(state | {"state": shards})


def _check_can_shard(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    remedy = 'Set trainer.strategy to "zero"'
    if type(optimizer).__name__ in ("Adafactor", "Muon", "MuonAdamW"):
        problem = f"{type(optimizer).__name__} works on whole matrices, which fsdp cuts up"
        raise ConfigError(f"optimizer.type: {problem}. {remedy}, or use AdamW.")
    if scalars := [name for name, parameter in model.named_parameters() if parameter.ndim == 0]:
        problem = f"fsdp cannot shard a parameter with no dimension: {format_names(scalars)}"
        raise ConfigError(f"model: {problem}. {remedy}, or give it the shape [1].")


def _turn_off_layer_drop(model: nn.Module) -> None:
    """Each process would skip other layers, and gathering a layer takes them all."""
    dropping = [module for module in model.modules() if getattr(module, "layerdrop", 0)]
    for module in dropping:
        module.layerdrop = 0.0  # type: ignore[assignment]
    if dropping:
        log.info("LayerDrop is off under fsdp, as every process must run the same layers.")


def _shard_like(value: object, parameter: Tensor) -> object:
    """Only state of the parameter's own shape is sharded. A step count is not."""
    if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.shape == parameter.shape:
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value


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
