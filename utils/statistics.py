"""The few statistics that test.py, compare.py and sweep.py share."""

from collections.abc import Sequence

import numpy as np


def percentile_interval(resampled: Sequence[float | None] | np.ndarray) -> tuple[float, float] | None:
    """The middle 95% of a score's values over resamples. None if it is undefined on half of them."""
    values = np.array(resampled, dtype=float)
    finite = values[np.isfinite(values)]
    if 2 * len(finite) <= len(values):
        return None
    low, high = np.percentile(finite, [2.5, 97.5])
    return float(low), float(high)


def mean_and_spread(values: Sequence[float]) -> tuple[float, float | None]:
    """The spread is the sample's standard deviation, which one value does not have."""
    with np.errstate(invalid="ignore"):
        if len(values) == 1:
            return values[0], None
        return float(np.mean(values)), float(np.std(values, ddof=1))
