"""A search over ranges, with optuna's TPE sampler and its median rule for stopping poor trials.

Optuna keeps nothing here. Each trial is drawn from a study that is rebuilt from a fixed number of the first trials,
so the search is the same however often it is interrupted, and whichever worker is quicker.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from options.sweeps.folder import SweepFolder
from options.sweeps.plan import Goal, Plan, Setting, check_may_vary, digest_of
from options.sweeps.summary import mean_score
from utils.config.paths import value_at
from utils.errors import UserError, require
from utils.files import build_once, write_json
from utils.seeding import derive_seed
from utils.types import Json, JsonObject

RANDOM_TRIALS = 5  # before the sampler goes by the scores
MIN_COMPLETED_TRIALS = 2  # before any is pruned


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool

    @classmethod
    def parse(cls, text: str, value_in_base: Json) -> "Range":
        parts = text.split(":")
        log = parts[-1] == "log"
        low, high = map(float, parts[:-1] if log else parts)
        if not (math.isfinite(high - low) and low < high) or (log and low <= 0):
            raise ValueError(text)
        is_written_whole = all(part.strip().lstrip("-").isdecimal() for part in parts[:2])
        if is_written_whole and not isinstance(value_in_base, float):
            return cls(int(low), int(high), log, whole=True)
        return cls(low, high, log, whole=False)

    def rounded(self, value: float) -> float:
        """To a number that a person can read and type."""
        if self.whole:
            return value
        span = value if self.log else self.high - self.low
        return min(max(round(value, 2 - math.floor(math.log10(span))), self.low), self.high)


def parse_ranges(flags: Sequence[str], plan: Plan) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for flag in flags:
        path, _, text = flag.partition("=")
        if path == "seed":
            raise UserError("--search seed would only find a lucky one. Use --seeds.")
        check_may_vary(path, [*plan.grid, *ranges])
        try:
            ranges[path] = Range.parse(text, value_at(plan.base, path))
        except ValueError:
            form = "KEY=LOW:HIGH or KEY=LOW:HIGH:log, with LOW below HIGH, and above 0 for log"
            raise UserError(f"--search {flag}: write it as {form}.") from None
    return ranges


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[ModuleType]:
    optuna = require("optuna", "search", "--search")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)


class Search:
    """For one point of the grid."""

    def __init__(
        self, plan: Plan, point: JsonObject, ranges: dict[str, Range], trials: int, at_once: int, folder: SweepFolder
    ) -> None:
        require("optuna", "search", "--search")
        self.plan = plan
        self.point = point
        self.ranges = ranges
        self.trials = trials
        self.at_once = at_once
        self.folder = folder
        self.drawn: list[Setting] = []
        first_runs = [run.id for run in plan.setting(point).runs]
        self.name = digest_of([first_runs, {path: vars(limits) for path, limits in ranges.items()}])

    def extremes(self) -> list[Setting]:
        """The settings to check before any trial."""
        lows = {path: limits.low for path, limits in self.ranges.items()}
        highs = {path: limits.high for path, limits in self.ranges.items()}
        return [self.plan.setting(self.point | values) for values in (lows, highs)]

    def settings(self) -> list[Setting]:
        """The trials that can be known by now. One has its first run alone, until that has kept up to its end."""
        while len(self.drawn) < self.trials and self._draw_next():
            pass
        return [self._so_far(trial) for trial in self.drawn]

    def _so_far(self, trial: Setting) -> Setting:
        first = self.folder.result(trial.runs[0])
        if first and first.status == "finished":
            return trial
        return Setting(trial.values, trial.config, trial.runs[:1])

    def _draw_next(self) -> bool:
        number = len(self.drawn)
        known = self.drawn[: max(0, number + 1 - self.at_once)]
        if not all(self.folder.result(run) for trial in known for run in self._so_far(trial).runs):
            return False

        def draw(folder: Path) -> None:
            # "rivals" holds the completed trials' curves. The key is part of the folder's format.
            write_json(folder / "trial.json", {"values": self._ask(known, number), "rivals": self._curves(known)})

        kept = build_once(self.folder.records / "trials" / f"{self.name}-{number}", draw)
        trial = json.loads((kept / "trial.json").read_bytes())
        setting = self.plan.setting(self.point | trial["values"])
        setting.runs[0].completed_trials = trial["rivals"]
        self.drawn.append(setting)
        return True

    def _curves(self, trials: list[Setting]) -> list[list[float | None]]:
        results = [self.folder.result(trial.runs[0]) for trial in trials]
        return [result.curve for result in results if result and result.status == "finished"]

    def _ask(self, known: list[Setting], number: int) -> JsonObject:
        with _quiet_optuna() as optuna:
            kinds = {True: optuna.distributions.IntDistribution, False: optuna.distributions.FloatDistribution}
            distributions = {path: kinds[of.whole](of.low, of.high, log=of.log) for path, of in self.ranges.items()}
            seed = derive_seed(self.plan.base["seed"], "trial", number) % 2**32
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
            study = optuna.create_study(sampler=sampler, direction="minimize")
            for trial in known:
                values = {path: trial.values[path] for path in self.ranges}
                score = mean_score(self._so_far(trial), self.folder, self.plan.goal)
                signed_score = math.inf if score is None else self.plan.goal.signed_score(score)  # stopped or failed
                told = optuna.trial.create_trial(params=values, distributions=distributions, value=signed_score)
                study.add_trial(told)
            drawn = study.ask(distributions).params
        return {path: limits.rounded(drawn[path]) for path, limits in self.ranges.items()}


def should_prune(curve: Sequence[float | None], completed_trials: Sequence[Sequence[float | None]], goal: Goal) -> bool:
    """Return whether its best score so far is worse than the completed trials' median at the same validation."""

    def by_number(scores: Sequence[float | None]) -> dict[int, float]:
        return {number: math.nan if score is None else goal.signed_score(score) for number, score in enumerate(scores)}

    with _quiet_optuna() as optuna:
        study = optuna.create_study(direction="minimize")
        for completed in completed_trials:
            study.add_trial(optuna.trial.create_trial(value=0.0, intermediate_values=by_number(completed)))
        trial = optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING, intermediate_values=by_number(curve))
        return optuna.pruners.MedianPruner(n_startup_trials=MIN_COMPLETED_TRIALS).prune(study, trial)
