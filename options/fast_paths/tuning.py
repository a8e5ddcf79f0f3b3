"""Settings of the allocator and of oneDNN for a whole process, which cannot be undone."""

import atexit
import ctypes
import gc
import os
import platform

KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32", "LRU_CACHE_CAPACITY": "32"}  # oneDNN's own, and torch's
LARGE_BLOCK = 2**21  # bytes
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h


def tune_for_cpu() -> None:
    keep_freed_memory()
    keep_few_kernels()
    spare_collections()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would hand each back, and every step would fault the same pages in again."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_MAX_" in os.environ:
        return
    ctypes.CDLL(None).mallopt(_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)  # or what the threads that load the weights free is never used again


def return_large_blocks() -> None:
    """Undo that for a model whose weights are unpacked or gathered again in every pass.

    Small blocks would settle between those copies, and the heap would grow to several times the whole model.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 65536)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, LARGE_BLOCK)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 8 * LARGE_BLOCK)


def spare_collections() -> None:
    """The libraries make a million objects, and Python would search them all for garbage many times, and at exit."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)
    atexit.register(gc.freeze)


def keep_few_kernels() -> None:
    """oneDNN makes a kernel for each shape, and would keep 1,024 of them in hundreds of MiB. Few are used again."""
    for name, value in KERNEL_CACHES.items():
        os.environ.setdefault(name, value)
