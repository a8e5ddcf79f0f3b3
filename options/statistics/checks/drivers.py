"""Why torch cannot use a machine's NVIDIA GPU."""

import os
import re
import shutil

import torch

from utils.errors import ConfigError
from utils.log import warn_once

_INSTALL = "Install a build of torch that suits it: see docs/scaling.md."


def check_gpu() -> None:
    """Say why a GPU that was asked for cannot be used, if the machine has one."""
    if torch.cuda.is_available() and torch.cuda.device_count():
        _check_has_kernels()
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and shutil.which("nvidia-smi"):
        warn_once(
            f"This machine has NVIDIA's driver, but torch {torch.__version__} (CUDA: {torch.version.cuda}) "
            "finds no GPU. Run nvidia-smi to see whether the driver works. CUDA 12 needs driver 525, and CUDA 13 needs "
            f"580. {_INSTALL} Or check CUDA_VISIBLE_DEVICES and the container's access."
        )


def _check_has_kernels() -> None:
    """torch finds a GPU that is too old for its build, and fails at the first operation on it."""
    oldest = min(map(int, re.findall(r"sm_(\d+)", str(torch.cuda.get_arch_list()))), default=0)
    major, minor = torch.cuda.get_device_capability(0) if oldest else (0, 0)
    if 10 * major + minor < oldest:
        raise ConfigError(
            f"This machine's GPU is sm_{major}{minor}, but torch {torch.__version__} has no kernels below sm_{oldest}. "
            f"{_INSTALL} To use the CPU, set n_gpu to 0."
        )
