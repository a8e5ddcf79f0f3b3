"""A second device that computes on the CPU, and refuses what a GPU would: the host's tensors, NumPy and float64.

`install` changes the process for good, so only launch.py calls it.
"""

import contextlib

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

NAME = "pretend"
aten = torch.ops.aten
# Copies go either way, and a tensor on a GPU may be indexed by one on the host.
CROSSING = {aten.copy_, aten._has_compatible_shallow_copy_type}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

READING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}


class Remote(torch.Tensor):
    """Looks as if it were on the device. `local` has its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    computed = 0  # how many there have been, to show that a test has used the device
    reads = 0  # by the host, each of which would wait for a GPU

    def __new__(cls, local):
        if local.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset(), "dtype": local.dtype}
        remote = torch.Tensor._make_wrapper_subclass(cls, local.shape, device=f"{NAME}:0", **layout)
        remote.local = local
        Remote.computed += 1
        return remote

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})

    def __repr__(self):
        return f"{NAME}({self.local!r})"

    def data_ptr(self):
        return self.local.data_ptr()

    def tolist(self):
        Remote.reads += 1
        return self.local.tolist()


def is_ours(device):
    return device is not None and torch.device(device).type == NAME


def compute(operation, args, kwargs):
    operands = [value for value in pytree.tree_leaves([args, kwargs]) if isinstance(value, torch.Tensor)]
    remote = {id(value.local): value for value in operands if isinstance(value, Remote)}
    destination = kwargs.get("device")
    if not remote and not is_ours(destination):
        return operation(*args, **kwargs)

    family = operation.overloadpacket
    may_mix = family in CROSSING or (family in INDEXING and isinstance(args[0], Remote))
    if remote and not may_mix and any(value.ndim and not isinstance(value, Remote) for value in operands):
        raise RuntimeError(f"{operation} got tensors on two devices.")

    has_mask_index = family is aten.index and any(value.dtype == torch.bool for value in remote.values())
    goes_to_host = (destination is not None and not is_ours(destination)) or (
        family is aten.copy_ and id(args[0]) not in map(id, remote.values())
    )
    Remote.reads += family in READING or has_mask_index or goes_to_host

    args, kwargs = pytree.tree_map_only(Remote, lambda value: value.local, (args, kwargs))
    if destination is not None:
        kwargs["device"] = torch.device("cpu")
    result = operation(*args, **kwargs)
    if goes_to_host:
        return result
    if not operation._schema.is_mutable:
        remote = {}
    return pytree.tree_map_only(
        torch.Tensor, lambda local: remote[id(local)] if id(local) in remote else Remote(local), result
    )


class Dispatch(TorchDispatchMode):
    """For operations with no Remote among their operands, such as torch.zeros(device=...)."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})


class Literals(TorchFunctionMode):
    """torch builds a tensor from Python's numbers in C++, where Dispatch cannot see it. So build those beforehand."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and is_ours(kwargs.get("device")):
            device = kwargs.pop("device")
            return function(*args, **kwargs).to(device)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Remote):
            tensor, index, *value = args
            parts = index if isinstance(index, tuple) else [index]
            index = tuple(torch.tensor(part) if isinstance(part, list) else part for part in parts)
            value = [
                torch.as_tensor(item, dtype=tensor.dtype).to(tensor.device) if not torch.is_tensor(item) else item
                for item in value
            ]
            args = tensor, index, *value
        return function(*args, **kwargs)


def move_in_place(model, convert, recurse=True):
    """Module._apply would make new parameters for a tensor subclass. On a GPU, an optimizer keeps hold of them."""
    for module in model.modules():
        module._buffers.update(
            {name: convert(buffer) for name, buffer in module._buffers.items() if buffer is not None}
        )
    for parameter in list(model.parameters()):
        with torch.no_grad():
            moved = convert(parameter)
        if moved is parameter:
            continue
        if isinstance(moved, Remote):
            moved._is_param = True
        else:
            moved = torch.nn.Parameter(moved)
        torch.utils.swap_tensors(parameter, moved.requires_grad_(parameter.requires_grad))
    return model


class Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu" if device_type == NAME else device_type, *args, **kwargs)


@contextlib.contextmanager
def install(*scripts):
    """The scripts get this device wherever the config asks for a GPU."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(rename=NAME)
    torch.accelerator.is_available = lambda: False  # it has no streams to wait for
    torch.autograd.set_multithreading_enabled(False)  # the modes below hold in this thread only
    torch.autocast = Autocast
    torch.utils.checkpoint._infer_device_type = lambda *_: "cpu"  # whose generator and autocast it shares
    torch.nn.Module._apply = move_in_place
    for script in scripts:
        script.prepare_device = lambda n_gpu: (torch.device(f"{NAME}:0" if n_gpu else "cpu"), [])
    with Literals(), Dispatch():
        yield
