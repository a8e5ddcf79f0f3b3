"""One stopwatch for every trainer: it watches the optimizer, and ends the run after the last timed step."""

import time
from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from options.fast_paths.onednn import product
from utils.hardware.devices import peak_memory

WARM_UP = 2  # steps before the clock starts, in which the optimizer's state is allocated


class _Done(BaseException):
    pass


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def time_steps(train: Callable[[], object], steps: int, device: torch.device) -> dict[str, float]:
    taken, result = [0], {}

    def after_step(*_: object) -> None:
        taken[0] += 1
        if taken[0] == WARM_UP:
            result["seconds"] = -now(device)
        elif taken[0] == WARM_UP + steps:
            result.update(seconds=result["seconds"] + now(device), memory=peak_memory(device))
            raise _Done

    with register_optimizer_step_post_hook(after_step):
        try:
            train()
        except _Done:
            return result
    raise RuntimeError(f"Training ended after {taken[0]} of {WARM_UP + steps} steps.")


def matmul_rate(device: torch.device, autocast: torch.autocast) -> float:
    """Floating-point operations a second in a large matrix product: the best of several."""
    size = 2048 if device.type == "cpu" else 8192
    dtype = autocast.fast_dtype if autocast._enabled else torch.float32
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    times = []
    for _ in range(8):
        started = now(device)
        product(left, right)
        times.append(now(device) - started)
    return 2 * size**3 / min(times)
