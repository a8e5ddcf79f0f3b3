"""ZeRO. It keeps the optimizer object that it is given, so the scheduler goes on working."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from utils.hardware.parallel import Parallel
from utils.hardware.processes import is_main, rank, world_size
from utils.tensors import map_tensors
from utils.types import State


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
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
        self.parameters = parameters_of(self.optimizer)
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
        super().load_optimizer_state(state | {"state": self._own_share(state)})
