"""FSDP2, or ZeRO stage 3: weights, gradients and optimizer state are all sharded."""

import contextlib
import copy
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from model.transformer import TransformerModel
from options.lazy_weights.tensor import blocks, materialize
from options.sharding.gathering import as_whole, gather_leanly, serve_others, shard_of
from options.sharding.zero import parameters_of
from utils.errors import ConfigError, format_names
from utils.hardware.devices import autocast, precision_of
from utils.hardware.parallel import Parallel
from utils.hardware.processes import world_size
from utils.log import log
from utils.tensors import map_tensors, take_from_file, tensors_in
from utils.types import State

_HOST = torch.device("cpu")


class FullySharded(Parallel):
    """It keeps the optimizer object that it is given, so the scheduler goes on working."""

    needs_equal_micro_batches = True  # every forward and backward pass communicates
    is_sharded = True

    def wrap(self, gpus: list[int]) -> nn.Module:
        _check_can_shard(self.model, self.optimizer)
        _turn_off_layer_drop(self.model)
        self.mesh = init_device_mesh(self.device.type, (world_size(),))
        initial_state = self.optimizer.state_dict()  # Adagrad has state before its first step
        names = {parameter: name for name, parameter in self.model.named_parameters()}

        # FSDP needs the same calls in every process. A copy with no weights of its own serves for all but training.
        placeholders: dict[int, object] = {id(old): nn.Parameter(torch.empty(0), False) for old in names}
        self.plain = copy.deepcopy(self.model, placeholders).to(self.device)
        self._shard()

        # Sharding has made new parameters, which take the old ones' places in the optimizer.
        replacements = {old: self.model.get_parameter(name) for old, name in names.items()}
        for group in self.optimizer.param_groups:
            group["params"] = [replacements.get(parameter, parameter) for parameter in group["params"]]
        self.optimizer.state.clear()
        self.load_optimizer_state(initial_state)
        return self.model

    def _shard(self) -> None:
        """A layer at a time, so that no more of the model is ever in memory."""
        offload = OffloadPolicy()
        if self.settings.cpu_offload:
            offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda")
        # Layers travel and compute in bf16, and gradients are summed in float32. A run may have to leave fp16.
        in_layers = MixedPrecisionPolicy()
        if precision_of(autocast(self.device, self.settings.precision)) == "bf16":
            in_layers = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.float32)

        # Sharding a frozen head would save nothing, as all outside the layers is whole throughout a pass.
        self.unsharded = _frozen_head(self.model)
        for table in self.unsharded:
            table.data = take_from_file(table.data).to(self.device)

        policies = dict.fromkeys(blocks(self.model).values(), in_layers)
        policies |= dict.fromkeys([*_own_embeddings(self.model), self.model], MixedPrecisionPolicy())
        for module, policy in policies.items():
            materialize(module)
            whole = {parameter for parameter in module.parameters() if not isinstance(parameter, DTensor)}
            sharded = fully_shard(
                module, mesh=self.mesh, offload_policy=offload, mp_policy=policy, ignored_params=self.unsharded
            )
            if self.device.type == "cpu" and module is not self.model:
                gather_leanly(sharded)
            for parameter in whole - self.unsharded:  # which the optimizer still holds
                parameter.data = parameter.new_empty(0)

    def refresh(self) -> None:
        if any(table.requires_grad for table in self.unsharded):
            raise ConfigError("Under fsdp, a vocabulary that model.args.lora or freeze has frozen cannot be unfrozen.")

    def sync(self, last: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # holding gradients back would keep them unsharded

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[nn.Module]:
        serve_others()
        for name, buffer in self.model.named_buffers():
            dist.broadcast(buffer, 0)
            self.plain.get_buffer(name).copy_(buffer)

        largest = max(parameter.numel() for parameter in self.model.parameters())
        wholes = {parameter: self._whole(parameter, largest) for parameter in self.model.parameters()}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            setattr(self.plain.get_submodule(owner), attribute, wholes[parameter])
        try:
            yield self.plain
        finally:
            serve_others()

    def _whole(self, parameter: nn.Parameter, largest: int) -> nn.Parameter:
        """The small ones, such as norms and adapters, are gathered now, and the others whenever they are used."""
        whole = parameter.data
        if isinstance(parameter, DTensor):
            whole = as_whole(parameter, self.device)
            if parameter.ndim == 1 or 1000 * parameter.numel() < largest:
                whole = whole.clone()
        return nn.Parameter(whole, requires_grad=False)

    def check_state(self, name: str, state: State, part: object) -> None:
        if any(isinstance(tensor, DTensor) for tensor in tensors_in([state, getattr(part, "param_groups", None)])):
            problem = f'stateful["{name}"] holds sharded tensors, which cannot be saved'
            raise ConfigError(f'{problem}. Set trainer.strategy to "ddp" or "zero".')

    def model_state(self) -> dict[str, Tensor]:
        """Each weight is gathered as it is written. Tied ones stay one tensor."""
        wholes = {parameter: _on_host(parameter) for parameter in self.model.parameters()}
        return {name: wholes.get(value, value) for name, value in self.model.state_dict(keep_vars=True).items()}

    def optimizer_state(self) -> State:
        state = self.optimizer.state_dict()
        return state | {"state": map_tensors(_on_host, dict(sorted(state["state"].items())))}

    def load_optimizer_state(self, state: State) -> None:
        parameters = parameters_of(self.optimizer)
        shards = {}
        for index, values in state["state"].items():
            shards[index] = {key: self._shard_like(value, parameters[index]) for key, value in values.items()}
        self.optimizer.load_state_dict(state | {"state": shards})

    def _shard_like(self, value: object, parameter: Tensor) -> object:
        """Only state of the parameter's own shape is sharded. A step count is not."""
        if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.shape == parameter.shape:
            return shard_of(value, self.mesh, parameter.device)
        return copy.deepcopy(value)


def _on_host(tensor: Tensor) -> Tensor:
    return as_whole(tensor, _HOST) if isinstance(tensor, DTensor) else tensor


def _frozen_head(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of the vocabulary head, where model.args.lora or freeze has frozen them."""
    if not isinstance(model, TransformerModel) or not model.trained_part:
        return set()
    head = model.transformer.get_output_embeddings()
    return set() if head is None else {weight for weight in head.parameters() if not weight.requires_grad}


def _own_embeddings(model: nn.Module) -> list[nn.Module]:
    """Return a decoder's input embeddings, unless the head shares them. A pass needs them only as it begins."""
    if not isinstance(model, TransformerModel) or model.transformer.config.is_encoder_decoder:
        return []
    table = model.transformer.get_input_embeddings()
    head = model.transformer.get_output_embeddings()
    is_apart = isinstance(table, nn.Embedding) and head is not None and head.weight is not table.weight
    return [table] if is_apart else []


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
