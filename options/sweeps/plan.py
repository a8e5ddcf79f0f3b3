"""The runs that a sweep's command asks for."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from utils.addresses import without_secrets
from utils.config.check import changed_config
from utils.config.read import parse_override
from utils.config.schema import TrainerSettings
from utils.errors import ConfigError, UserError
from utils.files import to_json
from utils.types import Config, Json, JsonObject

FOLDS = "data_loader.args.folds"
FOLD = "data_loader.args.fold"
_NOT_VARIED = {FOLDS: "Use --folds", FOLD: "Use --folds", "trainer.save_dir": "Runs go under -o"}


@dataclass(frozen=True)
class Goal:
    """The validation score by which settings are compared."""

    mode: str  # min or max
    name: str

    @classmethod
    def of(cls, config: Config) -> "Goal":
        mode, _, name = (TrainerSettings.from_section(config["trainer"]).monitor or "").partition(" ")
        if name.strip().startswith("val_"):
            return cls(mode, name.strip())
        return cls("min", "val_loss")

    def signed_score(self, score: float) -> float:
        return score if self.mode == "min" else -score


@dataclass
class Run:
    id: str  # which follows from its config alone, so that a grown grid finds its earlier runs
    config: Config
    seed: int
    fold: int | None
    completed_trials: list[list[float | None]] | None = None  # in a search, the curves that it must keep up with


@dataclass
class Setting:
    """One choice of the varied values, with a run for each seed and fold."""

    values: JsonObject  # by dotted path
    config: Config
    runs: list[Run] = field(default_factory=list)

    def __str__(self) -> str:
        return ", ".join(f"{path}={value_text(value)}" for path, value in self.values.items()) or "the base config"


class Plan:
    def __init__(self, base: Config, grid_flags: Sequence[str], seeds: int | None, folds: int | None) -> None:
        self.base = base
        self.folds = folds
        self.goal = Goal.of(base)
        self.grid = _parse_grid(grid_flags)

        # Seeds are averaged over, and never chosen among.
        if seeds and "seed" in self.grid:
            raise UserError("Give --seeds or a grid over seed, not both.")
        self.seeds = self.grid.pop("seed", []) or [base["seed"] + number for number in range(seeds or 1)]

    def grid_points(self) -> list[JsonObject]:
        return [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]

    def setting(self, values: JsonObject) -> Setting:
        setting = Setting(values, self.base)
        try:
            setting.config = changed_config(self.base, values)
            for seed, fold in itertools.product(self.seeds, range(self.folds) if self.folds else [None]):
                setting.runs.append(self._run(setting.config, seed, fold))
        except ConfigError as error:
            raise ConfigError(f"With {setting}: {error}") from None
        return setting

    def _run(self, config: Config, seed: int, fold: int | None) -> Run:
        changes: JsonObject = {}
        suffix = ""
        if fold is not None:
            changes = {FOLDS: self.folds, FOLD: fold}
            suffix = f"-fold{fold}of{self.folds}"
        own_config = changed_config(config, changes | {"seed": seed})
        seed = own_config["seed"]
        return Run(f"{digest_of(config)}-seed{seed}{suffix}", own_config, seed, fold)

    def check_comparable(self, settings: Sequence[Setting]) -> None:
        if self.goal.name == "val_loss" and len({to_json(setting.config["loss"]) for setting in settings}) > 1:
            raise ConfigError(
                "The settings have different losses, so val_loss cannot compare them. "
                'Set trainer.monitor to a metric, such as "max val_accuracy".'
            )

    def final_config(self, setting: Setting) -> Config:
        """For train.py. What was validated on folds still needs something to validate on."""
        if not self.folds:
            return setting.config
        config = changed_config(setting.config, {})
        loader = config["data_loader"]
        args = {key: value for key, value in (loader.get("args") or {}).items() if key not in ("folds", "fold")}
        if not args.get("validation_split") and not (loader.get("data_files") or {}).get("valid"):
            args["validation_split"] = 1 / self.folds
        loader["args"] = args
        return config


def _parse_grid(flags: Sequence[str]) -> dict[str, list[Json]]:
    grid: dict[str, list[Json]] = {}
    for flag in flags:
        path, values = parse_override(flag) if "=" in flag else (flag, None)
        if not isinstance(values, list) or not values:
            example = "'optimizer.args.lr=[1e-4, 3e-4]' or 'loss=[\"a\", \"b\"]'"
            raise UserError(f"--grid {without_secrets(flag)}: give KEY= and a JSON list of values, such as {example}.")
        check_may_vary(path, list(grid))
        if path.startswith("data_loader"):  # as in a config
            values = without_secrets(values)
        grid[path] = list({to_json(value): value for value in values}.values())  # each once
    return grid


def check_may_vary(path: str, already_varied: Sequence[str]) -> None:
    if path in _NOT_VARIED:
        raise UserError(f"{path} cannot be varied. {_NOT_VARIED[path]}.")
    if path in already_varied:
        raise UserError(f"{path} is varied twice. Give it once, with all its values.")


def digest_of(value: Json) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def value_text(value: Json) -> str:
    """As --set would take it."""
    if isinstance(value, str):
        return value
    return to_json(value)
