"""The loss contract: every loss is treated as named sums, each with a count known from the target."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from utils.errors import ConfigError
from utils.tensors import count_rows

Loss = Callable[[Any, Any], Any]


def loss_counts(loss: Loss, target: Any) -> dict[str, float]:
    """What each part of the loss is averaged over: rows, unless the loss has a `count` method."""
    counts = loss.count(target) if hasattr(loss, "count") else {"loss": count_rows(target)}
    return {name: float(count) for name, count in counts.items()}


def loss_sums(loss: Loss, output: Any, target: Any) -> dict[str, Tensor]:
    value = loss(output, target)
    if isinstance(value, Mapping) != hasattr(loss, "count"):
        raise ConfigError("loss: return either one mean, or a dict of sums together with a count(target) method.")
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, Tensor):
        raise ConfigError(f"loss: it must return a tensor, not a {type(value).__name__}. Is it a metric?")
    if value.numel() != 1:
        raise ConfigError(f"loss: expected one number, the mean over rows, but got shape {list(value.shape)}.")
    return {"loss": value.float().sum() * count_rows(target)}


def add(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total.get(name, 0) + value
    return total


def loss_means(sums: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
    """`loss`, and `<part>_loss` for each part where there are several. A count of zero adds nothing."""
    parts = {f"{name}_loss": total / counts[name] if counts[name] else 0.0 for name, total in sums.items()}
    return {"loss": sum(parts.values()), **(parts if len(parts) > 1 else {})}
