"""A metric's value that can be worked out again for other weights of its rows, which makes its interval cheap."""

from collections.abc import Callable, Sequence
from typing import Self, SupportsFloat

import numpy as np


class WeightedScore(float):
    """A float like any other. `with_weights(counts)` is the score if each row were there that many times."""

    with_weights: Callable[[np.ndarray], SupportsFloat]

    def __new__(cls, with_weights: Callable[[np.ndarray], SupportsFloat], rows: int) -> Self:
        score = super().__new__(cls, float(with_weights(np.ones(rows))))
        score.with_weights = with_weights
        return score

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


def mean_score(values: Sequence[float] | np.ndarray) -> WeightedScore:
    """The mean of a value for each row."""
    array = np.asarray(values, dtype=np.float64)

    def with_weights(weights: np.ndarray) -> float:
        with np.errstate(invalid="ignore"):  # no rows give NaN
            return weights @ array / weights.sum()

    return WeightedScore(with_weights, len(array))


def summed_score(statistics: Sequence[Sequence[float]], score: Callable[[np.ndarray], SupportsFloat]) -> WeightedScore:
    """A `score` of the totals of `statistics` [rows, numbers], as corpus BLEU is."""
    array = np.asarray(statistics, dtype=np.float64)
    return WeightedScore(lambda weights: score(weights @ array), len(array))
