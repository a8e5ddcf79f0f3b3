"""Why torch cannot use a machine's NVIDIA GPU."""

import os
import re
import subprocess

import torch

_INSTALL = "Install a build of torch that suits it: see docs/scaling.md."


def why_no_cuda() -> str | None:
    """None if there is no NVIDIA GPU to use, or the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        done = subprocess.run(query, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    answer = (done.stdout + done.stderr).strip().partition("\n")[0]
    if done.returncode:
        return None if "No devices" in answer else f"NVIDIA's driver does not work: {answer}"
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return (
        f"This machine has a GPU (with its driver: {answer}), but torch {torch.__version__}, which is built {build}, "
        f"cannot use it. CUDA 12 needs driver 525, and CUDA 13 needs 580. {_INSTALL} "
        "Or check CUDA_VISIBLE_DEVICES and the container's access."
    )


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
