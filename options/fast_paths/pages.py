"""Giving back the memory of a tensor that maps a file. Every page that is read would stay with the process."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SMALLEST = 2**16  # bytes
_PRESENT_OR_SWAPPED, _OF_A_FILE = 3 << 62, 1 << 61  # the flags of a page in Linux's pagemap


def release_pages(tensor: Tensor) -> None:
    """The values stay as they are, and are read again when needed. Any other tensor, or an edited one, is left."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not tensor.is_sparse
    if sys.platform != "linux" or not is_plain or tensor.nbytes < _SMALLEST:
        return
    first = tensor.data_ptr() // mmap.PAGESIZE
    count = tensor.nbytes // mmap.PAGESIZE
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(8 * first)
        flags = np.frombuffer(pagemap.read(8 * count), np.uint64)
        in_use = flags[flags & np.uint64(_PRESENT_OR_SWAPPED) != 0]
        if len(flags) == count and len(in_use) and (in_use & np.uint64(_OF_A_FILE)).all():
            start, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)


class ReleasingCopies(TorchFunctionMode):
    """While it is entered, as around `load_state_dict`, each tensor's pages go once it has been copied or compared."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **kwargs or {})
        if function in (Tensor.copy_, torch.equal):
            release_pages(args[1] if function is Tensor.copy_ else args[0])
        return result
