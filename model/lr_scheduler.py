"""Schedules that step with the optimizer. Each is a function of the step, so a run can be lengthened on resume."""

import math

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from utils.types import State
from utils.validation import Fraction, StepsOrFraction, is_fraction


class _Curve(LRScheduler):
    interval = "step"

    def factor(self, step: int) -> float:
        """The share of the configured lr to use after `step` steps."""
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        return [lr * self.factor(self.last_epoch) for lr in self.base_lrs]

    def state_dict(self) -> State:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: State) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        if self.last_epoch >= 0:  # else it is still waiting its turn in a SequentialLR
            for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
                group["lr"] = lr


class WarmupConstant(_Curve):
    """Rises from 0 over `warmup` (steps, or a fraction of the run), then stays.

    It never rises faster than it would over `min_warmup` steps. So a short run, on few rows, keeps to a lower lr.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: PositiveInt,
        warmup: StepsOrFraction | None = 0,
        min_warmup: NonNegativeInt = 0,
    ) -> None:
        self.total_steps = total_steps
        self.min_warmup = min_warmup
        self.warmup = int(warmup or 0)
        if warmup and is_fraction(warmup):
            self.warmup = math.ceil(round(warmup * total_steps, 6))  # 0.1 * 30 is a little over 3
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        ceiling = step / self.min_warmup if self.min_warmup else 1.0
        if step < self.warmup:
            return min(ceiling, step / self.warmup)
        progress = (step - self.warmup) / max(1, self.total_steps - self.warmup)
        return min(ceiling, self.decay(step, min(1.0, progress)))

    def decay(self, step: int, progress: float) -> float:
        """The factor after warm-up. `progress` goes from 0 to 1."""
        return 1.0


class WarmupLinear(WarmupConstant):
    def decay(self, step: int, progress: float) -> float:
        return 1 - progress


class WarmupCosine(WarmupConstant):
    def decay(self, step: int, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class WarmupInverseSqrt(WarmupConstant):
    def decay(self, step: int, progress: float) -> float:
        return math.sqrt(max(self.warmup, 1) / max(step, 1))


class Triangular(_Curve):
    """Up from `floor` to the configured lr, down to `floor` again, and then level."""

    def __init__(
        self, optimizer: Optimizer, steps_up: PositiveInt, steps_down: PositiveInt, floor: Fraction = 0.0
    ) -> None:
        self.warmup = steps_up
        self.steps_down = steps_down
        self.floor = floor
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        height = min(step / self.warmup, 1 - (step - self.warmup) / self.steps_down)
        return self.floor + (1 - self.floor) * max(height, 0.0)
