"""Making one run of the tasks that srun has started."""

import os
import re
from collections.abc import Mapping

import torch


def torchrun_variables(slurm: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables that torchrun would have set for this task."""
    step = 100 * int(slurm["SLURM_JOB_ID"]) + int(slurm["SLURM_STEP_ID"])
    sees_only_its_own_gpu = torch.cuda.device_count() == 1  # as under srun --gpus-per-task
    return {
        "WORLD_SIZE": slurm["SLURM_STEP_NUM_TASKS"],
        "RANK": slurm["SLURM_PROCID"],
        "LOCAL_RANK": "0" if sees_only_its_own_gpu else slurm["SLURM_LOCALID"],
        "MASTER_ADDR": slurm.get("MASTER_ADDR") or _first_host(slurm["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": slurm.get("MASTER_PORT") or str(20_000 + step % 9973),  # so that jobs on one node differ
    }


def _first_host(nodes: str) -> str:
    """Return gpu07 for gpu[07-09,12],other."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
