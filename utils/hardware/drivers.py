"""Why torch cannot use a machine's NVIDIA GPU, and whether it can compile."""

import os
import re
import shutil
import subprocess
import sys

import torch

from utils.errors import ConfigError

_INSTALL = "Install a build of torch that suits it: see docs/scaling.md."
_LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA


def why_no_cuda() -> str | None:
    """None if there is no NVIDIA GPU to use, or the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        done = subprocess.run(query, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(?P<name>.+), (?P<driver>\d+)", done.stdout)
    if done.returncode or not found:
        cause = (done.stdout + done.stderr).strip().partition("\n")[0]
        return None if "No devices" in cause else f"NVIDIA's driver does not work: {cause}"

    gpu = f"This machine has a GPU ({found['name']})"
    cuda = torch.version.cuda
    if cuda is None:
        return f"{gpu}, but torch {torch.__version__} is built without CUDA. {_INSTALL}"
    least = _LEAST_DRIVER.get(cuda.partition(".")[0], 0)
    if int(found["driver"]) < least:
        return f"{gpu}, but its driver is {found['driver']}, and torch's CUDA {cuda} needs {least}. {_INSTALL}"
    return f"{gpu}, but torch cannot start CUDA {cuda} on it. Check CUDA_VISIBLE_DEVICES and the container's access."


def why_no_kernels(index: int) -> str | None:
    """torch finds a GPU that is too old for its build, and fails at the first operation on it."""
    built_for = [int(number) for name in torch.cuda.get_arch_list() for number in re.findall(r"sm_(\d+)", name)]
    if not built_for:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor >= min(built_for):
        return None
    gpu = f"This machine has a GPU ({torch.cuda.get_device_name(index)}, sm_{major}{minor})"
    return f"{gpu}, but torch {torch.__version__} has no kernels below sm_{min(built_for)}. {_INSTALL}"


def check_can_compile(device: torch.device) -> None:
    """torch builds C++ for a CPU, and a small C launcher for a GPU's kernels."""
    variable, names = "CXX", ["g++"]
    if sys.platform == "darwin":
        names = ["clang++"]
    elif sys.platform == "win32":
        names = ["cl"]
    elif device.type == "cuda":
        variable, names = "CC", ["gcc", "clang"]
    if variable in os.environ:
        names = [os.environ[variable]]
    if not any(map(shutil.which, names)):
        remedy = f"Install one or name it in {variable}, or set trainer.compile to false"
        raise ConfigError(f"trainer.compile needs a compiler, and there is no {names[0]} here. {remedy}.")
