"""How far a score can be trusted: bootstrap intervals, and scores by the values of a column."""

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from options.statistics.rescoring import Rescorer
from utils.errors import RunError, format_names
from utils.files import to_json
from utils.log import log
from utils.seeding import generator
from utils.types import Json, JsonObject

RESAMPLES = 1000
MAX_CALL_SECONDS = 0.05  # a metric of the user's that takes longer gets an interval only if one is asked for
MAX_VALUES = 100  # of a column
MIN_GROUPS = 5


def bootstrap(
    scores: Mapping[str, float],
    rescorers: Mapping[str, Rescorer],
    groups: np.ndarray,
    resamples: int = RESAMPLES,
    skip_slow: bool = True,
) -> dict[str, list[float]]:
    """Return each score on every resample of the groups, drawn with replacement. `groups` has each example's, from 0.

    The draws depend only on the number of groups. So those of two runs on the same rows are paired, and their
    differences give the interval of the difference.
    """
    count = draws = int(groups.max()) + 1
    if count < len(groups):
        draws -= 3  # as groups may be few. This widens the interval as Student's t does.
        # What the groups add to a score's variance does not grow on a sample of their rows, so take them all.
        everything = np.ones(len(groups))
        rescorers = {
            name: rescorer if rescorer.sample is None else replace(rescorer, sample=everything)
            for name, rescorer in rescorers.items()
        }
    rescorers = {name: rescorer for name, rescorer in rescorers.items() if not skip_slow or _is_quick(name, rescorer)}
    sampled = {name: rescorer.sample for name, rescorer in rescorers.items() if rescorer.sample is not None}
    on_sample = {name: _score(rescorers[name], sample.astype(float)) for name, sample in sampled.items()}

    values: dict[str, list[float]] = {name: [] for name in scores if name in rescorers}
    rng = generator("bootstrap")
    for _ in range(resamples):
        weights = np.bincount(rng.integers(count, size=draws), minlength=count)[groups].astype(float)
        for name in values:
            if name not in sampled:
                values[name].append(_score(rescorers[name], weights))
                continue
            # A score varies more on a sample than on all the examples, by the root of the ratio of their sizes.
            deviation = _score(rescorers[name], weights * sampled[name]) - on_sample[name]
            values[name].append(scores[name] + deviation * math.sqrt(sampled[name].mean()))
    return values


def _score(rescorer: Rescorer, weights: np.ndarray) -> float:
    """Return the score, or NaN where it is undefined on these examples, as a metric may be when a class is missing."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return float(rescorer.score(weights))
        except (ArithmeticError, ValueError, IndexError, AssertionError, RuntimeError, RunError):
            return math.nan


def _is_quick(name: str, rescorer: Rescorer) -> bool:
    if not rescorer.calls_metric or rescorer.sample is None:
        return True
    for _ in range(2):  # a first call may have more to do
        started = time.monotonic()
        _score(rescorer, rescorer.sample.astype(float))
        if time.monotonic() - started < MAX_CALL_SECONDS:
            return True
    log.info("%s is too slow to get an interval by default. Give --resamples, or have it return a WeightedScore.", name)
    return False


def scores_by_value(column: str, values: Sequence[Json], rescorers: Mapping[str, Rescorer]) -> list[JsonObject]:
    """Return a row for each value, commonest first. `values` has each example's, and a list counts under each item."""
    examples_of = defaultdict(list)
    for example, value in enumerate(values):
        items = value if isinstance(value, list) and value else [value]
        for text in dict.fromkeys(map(_as_text, items)):
            examples_of[text].append(example)
    commonest = sorted(examples_of, key=lambda text: (-len(examples_of[text]), text))
    if rare := commonest[MAX_VALUES:]:
        log.info("--by %s: the %d commonest values are scored, and not %s.", column, MAX_VALUES, format_names(rare, 3))

    rows = []
    for text in commonest[:MAX_VALUES]:
        weights = np.zeros(len(values))
        weights[examples_of[text]] = 1
        scores = {name: _score(rescorer, weights) for name, rescorer in rescorers.items()}
        rows.append({"value": text, "examples": len(examples_of[text]), "scores": scores})
    return rows


def _as_text(value: Json) -> str:
    if isinstance(value, str):
        return value.strip()
    if value is None or value == []:
        return ""
    return to_json(value)
