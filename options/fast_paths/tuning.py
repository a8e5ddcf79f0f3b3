"""Settings of the allocator and of oneDNN for a whole process, which cannot be undone."""

import ctypes
import os
import platform

KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32", "LRU_CACHE_CAPACITY": "32"}  # oneDNN's own, and torch's


def tune_for_cpu() -> None:
    keep_freed_memory()
    keep_few_kernels()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would hand each back, and every step would fault the same pages in again."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_MAX_" in os.environ:
        return
    mmap_max, trim_threshold, arena_max = -4, -1, -8  # from malloc.h
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(arena_max, 1)  # or what the threads that load the weights free is never used again


def keep_few_kernels() -> None:
    """oneDNN makes a kernel for each shape, and would keep 1,024 of them in hundreds of MiB. Few are used again."""
    for name, value in KERNEL_CACHES.items():
        os.environ.setdefault(name, value)
