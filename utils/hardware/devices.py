"""Choosing the device and the precision."""

import ctypes
import os
import platform
import sys

import torch

from utils.errors import ConfigError
from utils.hardware.processes import world_size
from utils.log import log


def prepare_device(n_gpu: int) -> tuple[torch.device, list[int]]:
    """The device to compute on, and the ids of the GPUs in use. 0 is the CPU and -1 every GPU."""
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if n_gpu == 0:
        return torch.device("cpu"), []
    if not found:
        name = "mps" if torch.backends.mps.is_available() and world_size() == 1 else "cpu"
        log.info("No CUDA GPU found: using %s.", "Apple MPS" if name == "mps" else "the CPU")
        return torch.device(name), []
    if world_size() > 1:
        index = int(os.environ.get("LOCAL_RANK", "0"))
        if index >= found:
            raise ConfigError(f"This node has {found} GPUs and more processes. Use --nproc-per-node {found}.")
        torch.cuda.set_device(index)
        return torch.device("cuda", index), [index]
    if n_gpu > found:
        log.warning("n_gpu is %d, but this machine has %d: using %d.", n_gpu, found, found)
    return (device := torch.device("cuda", 0)), gpus_in_use(n_gpu, device)


def gpus_in_use(n_gpu: int, device: torch.device) -> list[int]:
    """Of one process. More than one means DataParallel."""
    found = torch.cuda.device_count() if device.type == "cuda" else 0
    return list(range(found if n_gpu < 0 else min(n_gpu, found)))


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """The autocast context for a `trainer.precision`. It can be entered any number of times."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        precision = "fp32" if device.type != "cuda" else "bf16" if has_bf16 else "fp16"
    if device.type == "cuda":
        if precision == "bf16" and not has_bf16:
            raise ConfigError('trainer.precision: this GPU has no bf16. Use "fp16" or "auto".')
        torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")  # "high" is TF32
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "fp32")


def precision_of(context: torch.autocast) -> str:
    return "fp32" if not context._enabled else "fp16" if context.fast_dtype == torch.float16 else "bf16"


def set_deterministic(on: bool) -> None:
    if on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not repeatable without it
    if on != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler, which is slow
        torch.use_deterministic_algorithms(on)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would hand each back, and every step would fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        mmap_max, trim_threshold = -4, -1  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def peak_memory(device: torch.device) -> int:
    """In bytes: of the GPU, or else of this process. 0 where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
