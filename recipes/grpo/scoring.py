"""Finding the rewards that a config names, and calling them."""

import copy
import functools
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat, TypeAlias

import numpy as np

import model as module_model
from utils.config.binding import Binding
from utils.config.lookup import Definition, find_type
from utils.config.schema import MetricSection
from utils.errors import ConfigError, RunError, one_line, shorten
from utils.log import log
from utils.types import JsonObject, Unfinished
from utils.validation import check_section

Reward: TypeAlias = Callable[[str, JsonObject], SupportsFloat | None]

# The log has other values under these names.
_TAKEN = ("step", "epoch", "loss", "lr", "grad_norm", "reward", "reply_length", "entropy", "no_signal", "unfinished")


class RewardError(RunError):
    pass


@dataclass
class Row:
    columns: JsonObject  # what a reward is given
    place: str  # the file and line, for messages


@dataclass
class _RewardSection(MetricSection):
    weight: float = 1.0


class Rewards:
    """The entries of loss.args.rewards."""

    extra: Sequence[Definition] = ()  # the functions that were given to train()

    def __init__(self, entries: Sequence[str | JsonObject], unfinished_reward: float | None) -> None:
        self.sections: dict[str, JsonObject] = {}  # by the name in the log
        for number, entry in enumerate(entries):
            path = f"loss.args.rewards.{number}"
            section = check_section({"type": entry} if isinstance(entry, str) else entry, _RewardSection, path)
            name = section.get("name") or section["type"]
            if name in self.sections or name in _TAKEN:
                raise ConfigError(f'{path}: the name {name} is taken. Give it another "name".')
            self.sections[name] = section
        self.weights = np.array([section.get("weight", 1.0) for section in self.sections.values()], dtype=float)
        self.unfinished_reward = math.nan if unfinished_reward is None else unfinished_reward

    @functools.cached_property
    def functions(self) -> dict[str, Reward]:
        """Found at their first use, by when the trainer has set `extra`."""
        functions = {}
        for number, (name, section) in enumerate(self.sections.items()):
            path = f"loss.args.rewards.{number}"
            try:
                function = find_type(section["type"], module_model, path, _is_reward, self.extra)
            except ConfigError as error:
                raise ConfigError(f"{error}\nA reward is a function whose first argument is called reply.") from None
            functions[name] = Binding(section, path, function).scorer({})
        return functions

    def of_group(self, texts: Sequence[str], row: Row) -> np.ndarray:
        """Return [replies, rewards], with NaN for None. An unfinished reply is not judged, and never beats another."""
        names = list(self.functions)
        scores = np.full((len(texts), len(names)), self.unfinished_reward, dtype=float)
        is_finished = np.array([not isinstance(text, Unfinished) for text in texts])
        for number in np.flatnonzero(is_finished).tolist():
            scores[number] = [self._call(name, texts[number], row) for name in names]
        if not math.isnan(self.unfinished_reward):
            scores[~is_finished] = np.where(self.weights < 0, np.nanmax(scores, 0), np.nanmin(scores, 0))
        return scores

    def total(self, scores: np.ndarray) -> np.ndarray:
        """Return each reply's weighted sum, to which None adds nothing."""
        return np.nan_to_num(scores) @ self.weights

    def sum_over_rows(self, predictions: Sequence[str | list[str]], rows: Sequence[Row]) -> float:
        """Return the sum of the rows' rewards. A row with several predictions has their mean."""
        groups = ([prediction] if isinstance(prediction, str) else prediction for prediction in predictions)
        return float(sum(self.total(self.of_group(*pair)).mean() for pair in zip(groups, rows, strict=True)))

    def _call(self, name: str, text: str, row: Row) -> float:
        try:
            value = self.functions[name](text, copy.deepcopy(row.columns))  # so that it cannot change the data
            if value is not None and not math.isfinite(value):
                raise ValueError(f"it returned {value}, and not a finite number or None")
        except Exception as error:
            log.debug("%s", traceback.format_exc())
            raise RewardError(
                f"{row.place}: the reward {name} failed on the reply {shorten(text)!r}. "
                f"{type(error).__name__}: {one_line(error)}\nFor the traceback, add --set trainer.verbosity=2."
            ) from error
        return math.nan if value is None else float(value)


def _is_reward(definition: Definition) -> bool:
    """A metric or a helper is none, though it may take two arguments too."""
    return inspect.isfunction(definition) and inspect.getfullargspec(definition).args[:1] == ["reply"]
