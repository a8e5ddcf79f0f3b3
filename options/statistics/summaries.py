"""The few statistics that test.py, compare.py and sweep.py share."""

from collections.abc import Sequence

import numpy as np


def bootstrap_interval(
    score: float | None, resampled: Sequence[float | None] | np.ndarray
) -> tuple[float, float] | None:
    """Return the 95% percentile interval, corrected for bias. None if the score is undefined on half the resamples."""
    values = np.array(resampled, dtype=float)
    finite = values[np.isfinite(values)]
    if 2 * len(finite) <= len(values):
        return None
    low, high = np.percentile(finite, [2.5, 97.5])

    # Macro-F1 on rare classes comes out low on a test set, and as much lower again on its resamples. Undo both.
    bias = finite.mean() - (np.nan if score is None else score)
    if abs(bias) > 4 * finite.std() / np.sqrt(len(finite)):  # so it is not the luck of the resamples
        low, high = low - 2 * bias, high - 2 * bias
    return float(low), float(high)


def mean_and_std(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean and the sample standard deviation, which one value does not have."""
    with np.errstate(invalid="ignore"):
        if len(values) == 1:
            return values[0], None
        return float(np.mean(values)), float(np.std(values, ddof=1))
