"""Choosing the device and the precision."""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch

from utils.errors import ConfigError
from utils.hardware.processes import world_size
from utils.log import log, warn_once
from utils.options import has_option, load_option


def prepare_device(n_gpu: int) -> tuple[torch.device, list[int]]:
    """The device to compute on, and the ids of the GPUs in use. 0 is the CPU and -1 every GPU."""
    if n_gpu == 0:
        return torch.device("cpu"), []
    if has_option("statistics"):
        load_option("statistics").check_gpu()
    if not torch.cuda.is_available() or not torch.cuda.device_count():
        if torch.backends.mps.is_available() and world_size() == 1:
            log.info("No CUDA GPU found: using Apple MPS.")
            return torch.device("mps"), []
        log.info("No CUDA GPU found: using the CPU.")
        return torch.device("cpu"), []

    available = torch.cuda.device_count()
    if world_size() > 1:  # each process has one GPU
        index = int(os.environ.get("LOCAL_RANK", 0))
        if index >= available:
            raise ConfigError(
                f"This node has {available} GPUs and more processes. Lower --nproc-per-node or --ntasks-per-node."
            )
        torch.cuda.set_device(index)
        return torch.device("cuda", index), [index]
    if n_gpu > available:
        log.warning("n_gpu is %d, but this machine has %d: using %d.", n_gpu, available, available)
    device = torch.device("cuda", 0)
    return device, gpus_in_use(n_gpu, device)


def gpus_in_use(n_gpu: int, device: torch.device) -> list[int]:
    """Of one process. More than one means DataParallel."""
    if device.type != "cuda":
        return []
    return list(range(torch.cuda.device_count()))[: None if n_gpu < 0 else n_gpu]


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """The autocast context for a `trainer.precision`. It can be entered again and again, but not inside itself."""
    if precision == "auto":
        precision = best_precision(device)
    elif precision == "bf16" and device.type == "cuda" and best_precision(device) != "bf16":
        raise ConfigError('trainer.precision: this GPU has no bf16. Use "fp16" or "auto".')
    if precision == "fp16":
        return torch.autocast(device.type, torch.float16)
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def best_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def leave_fp16(device: torch.device) -> torch.autocast:
    warn_once("This model overflows in fp16, and this GPU has no bf16, so it runs in float32.")
    return autocast(device, "fp32")


def precision_of(context: torch.autocast) -> str:
    if not context._enabled:
        return "fp32"
    return "fp16" if context.fast_dtype == torch.float16 else "bf16"


@contextlib.contextmanager
def kernel_settings(context: torch.autocast, deterministic: bool) -> Iterator[None]:
    """torch's process-wide switches, for the length of the block."""
    with contextlib.ExitStack() as stack:
        if context.device == "cuda":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest" if precision_of(context) == "fp32" else "high")  # high is TF32
            # cuDNN's attention plans for about a second at each new shape, and batches here have many.
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
            if deterministic:  # cuBLAS needs this to repeat, and reads it once
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield


def peak_memory(device: torch.device) -> int:
    """In bytes: of the GPU, or else of this process. 0 where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return peak
    return peak * 1024  # Linux counts in KiB
