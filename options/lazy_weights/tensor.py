"""A tensor that holds no values, and reads them whenever an operator needs them."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from utils.options import has_option, load_option
from utils.tensors import map_tensors, take_from_file
from utils.types import Json


@dataclass(eq=False)
class Source:
    """Where the values come from. A tensor shares it with its `.data` and `.detach()`."""

    read: Callable[[], Tensor]


class LazyTensor(Tensor):
    """Any operator takes it, and returns plain tensors. An edit through a view, such as a slice, is not kept."""

    source: Source

    def __new__(cls, source: Source, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Self:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.source = source
        return tensor

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        copy = LazyTensor(Source(self.source.read), self.shape, self.dtype, self.device)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[Json, ...] = (),
        kwargs: Mapping[str, Json] | None = None,
    ) -> object:
        first = args[0]
        if operator is torch.ops.aten.detach.default:
            return cls(first.source, first.shape, first.dtype, first.device)
        is_changed = isinstance(first, cls) and operator._schema.is_mutable
        if is_changed and operator is torch.ops.aten.copy_.default:  # so load_state_dict reads nothing
            first.source.read = _reader(args[1], first.dtype, first.device)
            return first

        plain_args, plain_kwargs = map_tensors(read, (args, dict(kwargs or {})))
        result = operator(*plain_args, **plain_kwargs)
        if is_changed:
            first.source.read = plain_args[0].clone
            return first
        return result


def read(tensor: Tensor) -> Tensor:
    return tensor.source.read() if isinstance(tensor, LazyTensor) else tensor


def _reader(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Return a function that gives the values that `tensor` has now."""
    values = tensor.source.read if isinstance(tensor, LazyTensor) else functools.partial(take_from_file, tensor.data)
    return lambda: values().to(device, dtype)


def return_large_blocks() -> None:
    """Call it for a model whose weights are made again and again, and dropped."""
    if has_option("fast_paths"):
        load_option("fast_paths").return_large_blocks()


def can_be_lazy(parameter: nn.Parameter) -> bool:
    """torch cannot swap one that has weak references, as those of an LSTM do."""
    return parameter.ndim > 1 and not weakref.getweakrefs(parameter)


def replace_values(parameter: nn.Parameter, values: Tensor) -> None:
    """Change its values, and even its class, for all that refer to it, such as tied layers and optimizers."""
    new = nn.Parameter(values, parameter.requires_grad)
    vars(new).update({name: value for name, value in vars(parameter).items() if name not in ("source", "_is_param")})
    torch.utils.swap_tensors(parameter, new)


def defer(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """Leave a parameter's values where they are, as in a file, and convert them to `dtype` when they are read."""
    source = Source(_reader(parameter, dtype, parameter.device))
    replace_values(parameter, LazyTensor(source, parameter.shape, dtype, parameter.device))


def materialize(module: nn.Module) -> None:
    """Read its parameters into memory."""
    for parameter in module.parameters():
        if isinstance(parameter, LazyTensor):
            replace_values(parameter, read(parameter))


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Return its repeated layers by name: the members of its outermost module lists, unless they share weights."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if not isinstance(module, nn.ModuleList) or isinstance(child, nn.ModuleList):
                yield from search(child, f"{prefix}{name}.")
            elif {uses[parameter] for parameter in child.parameters()} == {1}:
                yield prefix + name, child

    return dict(search(model, ""))


def block_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that are left lazy. They are nearly all of a large model."""
    return {parameter for block in blocks(model).values() for parameter in block.parameters() if can_be_lazy(parameter)}
