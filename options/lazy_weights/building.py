"""Building a model without reading the matrices of its layers, or filling them with random numbers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from base.builder import Builder
from model.loading import AutoClass, load_pretrained
from options.lazy_weights.stored_type import restore_buffers, stored_dtype
from options.lazy_weights.tensor import (
    LazyTensor,
    Source,
    block_matrices,
    can_be_lazy,
    defer,
    read,
    replace_values,
    return_large_blocks,
)
from utils.config.binding import Binding
from utils.pretrained import PretrainedConfig, PretrainedModel, is_adapter_folder
from utils.tensors import take_from_file, tensors_in
from utils.types import Json

_FILLS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


class MappedBase:
    """A constructor's `pretrained_base`, whose weights stay in their files and in the type that they have there."""

    is_named_by_checkpoints = False

    def __init__(self, name: str) -> None:
        self.name = name

    def load(self, auto_class: AutoClass, config: PretrainedConfig) -> PretrainedModel:
        model = load_pretrained(auto_class, config, self.name, is_lazy=True, dtype=stored_dtype(self.name))
        restore_buffers(model, auto_class)
        for buffer in filter(Tensor.is_floating_point, model.buffers()):
            buffer.data = buffer.data.to(torch.float32, copy=True)
        model.config.dtype = torch.float32
        return model


class _DeferredFills(TorchDispatchMode):
    """Notes how each parameter would be filled with random numbers, and does so only if an operator then uses it."""

    def __init__(self) -> None:
        super().__init__()
        self.fills: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}  # by the address of the storage

    def __torch_dispatch__(
        self,
        operator: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[Json, ...] = (),
        kwargs: Mapping[str, Json] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if operator in _FILLS and isinstance(first, nn.Parameter) and first.is_cpu and not kwargs:
            fill = functools.partial(operator, torch.empty_like(first), *args[1:])
            state = torch.get_rng_state()
            fill()  # on a copy, so that later draws are those of a model that is built whole
            self.fills[_address(first)] = first, functools.partial(_fill_again, first.data, operator, args[1:], state)
            return first

        for tensor in tensors_in([args, kwargs]):
            if tensor.layout == torch.strided and (found := self.fills.pop(_address(tensor), None)):
                parameter, values = found
                parameter.data.copy_(values())
        return operator(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _fill_again(like: Tensor, operator: torch._ops.OpOverload, args: tuple[Json, ...], state: Tensor) -> Tensor:
    return operator(torch.empty_like(like), *args, generator=torch.Generator().set_state(state))


@contextlib.contextmanager
def _deferring_fills() -> Iterator[None]:
    with _DeferredFills() as mode:
        yield
    for address, (parameter, values) in mode.fills.items():
        if _address(parameter) != address:  # its .data has been replaced
            continue
        if can_be_lazy(parameter):
            replace_values(parameter, LazyTensor(Source(values), parameter.shape, parameter.dtype, parameter.device))
        else:
            parameter.data = values()


def construct(builder: Builder, binding: Binding, args: tuple[object, ...]) -> nn.Module:
    """Return the model in float32, with lazy matrices in its layers."""
    return_large_blocks()
    name = builder.model_arguments.get("name")
    if name and not builder.stored and binding.takes("pretrained_base") and not is_adapter_folder(name):
        model = binding.build(args, builder.model_arguments | {"pretrained_base": MappedBase(name)}, {})
    else:
        with _deferring_fills():
            model = builder.construct_whole(binding, args)

    lazy = block_matrices(model)
    for parameter in model.parameters():
        is_half = parameter.dtype in (torch.bfloat16, torch.float16) and name
        dtype = torch.float32 if is_half else parameter.dtype
        if parameter in lazy:
            defer(parameter, dtype)
        elif issubclass(type(parameter), LazyTensor):
            replace_values(parameter, read(parameter))
        elif is_half:
            parameter.data = take_from_file(parameter.data).float()
    return model
