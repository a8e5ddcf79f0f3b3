"""Changes to the whole process that cannot be undone. The scripts make them, and train() and load() do not."""

import ctypes
import os
import platform

import torch
from tqdm import tqdm

from utils.log import ProgressBar

KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32", "LRU_CACHE_CAPACITY": "32"}  # oneDNN's own, and torch's


def tune_process(n_gpu: int) -> None:
    # With its own lock, a library's progress bar would start a helper process, which SIGUSR1 would kill.
    tqdm.set_lock(ProgressBar.get_lock())
    if n_gpu == 0 or not torch.cuda.is_available():
        keep_freed_memory()
        keep_few_kernels()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would hand each back, and every step would fault the same pages in again."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_MAX_" in os.environ:
        return
    mmap_max, trim_threshold = -4, -1  # from malloc.h
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def keep_few_kernels() -> None:
    """oneDNN makes a kernel for each shape, and would keep 1,024 of them in hundreds of MiB. Few are used again."""
    for name, value in KERNEL_CACHES.items():
        os.environ.setdefault(name, value)
