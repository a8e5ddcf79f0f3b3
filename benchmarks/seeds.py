"""Intervals that allow for both the choice of test examples and the choice of seeds."""

import numpy as np

RESAMPLES = 2000


def mean_with_interval(values: np.ndarray) -> str:
    """`values` is [seeds, examples]. For a paired interval, give the difference of two such arrays."""
    rng = np.random.default_rng(0)
    seeds, examples = values.shape
    means = []
    for _ in range(RESAMPLES):
        resampled = values[np.ix_(rng.integers(seeds, size=seeds), rng.integers(examples, size=examples))]
        means.append(resampled.mean())
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{values.mean():.3f} ({low:.3f} to {high:.3f})"
