"""Finding the runs that compare.py is given, and reading what training and test.py left of each."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from options.statistics.scores import Scores
from utils.addresses import without_secrets
from utils.config.paths import differences, value_at
from utils.config.read import read_config
from utils.errors import UserError
from utils.run.checkpoint import peek
from utils.run.folder import RunFolder
from utils.run.resume import find_for_inference
from utils.types import Checkpoint, Config, JsonObject

LONGEST_NAME = 60
_MADE_UP = re.compile(r"\d{8}_\d{6}|[0-9a-f]{10}")


@dataclass
class ComparedRun:
    path: Path  # what stands for it: its folder, or that of one of its tests
    run_dir: Path | None
    test_dir: Path | None
    name: str = ""
    folder_name: str = ""
    config: Config = field(default_factory=dict)
    step: int | None = None  # of the best checkpoint
    data: list[list[str]] = field(default_factory=list)  # the sha256 of its training files, and of its validation ones
    validation_scores: dict[str, float] = field(default_factory=dict)
    tested: JsonObject = field(default_factory=dict)  # tested.json
    test_scores: Scores | None = None

    def folders(self) -> list[Path]:
        """Return its own folders, and that of any sweep which it is in."""
        own = [folder for folder in (self.run_dir, self.test_dir) if folder]
        return own + [folder for folder in self.path.resolve().parents if (folder / "sweep/base.json").exists()]

    def read(self) -> None:
        if self.run_dir:
            self.config = without_secrets(read_config(self.run_dir / "config.json"))  # an older run kept them
            best = _best_of(RunFolder(self.run_dir))
            self.step = best.get("step")
            self.data = [list(best.get("data_files", {}).get(split, {}).values()) for split in ("train", "valid")]
            scores = best.get("scores", {}).items()
            self.validation_scores = {name: score for name, score in scores if name.startswith("val_")}
        if self.test_dir:
            self.test_scores = Scores.read(self.test_dir)
            self.tested = without_secrets(read_config(self.test_dir / "tested.json"))

    def predictions(self) -> Iterator[JsonObject]:
        assert self.test_dir
        path = self.test_dir / "predictions.jsonl"
        try:
            with path.open("rb") as file:
                yield from map(json.loads, file)
        except (OSError, ValueError):
            raise UserError(f"{path} is missing or damaged. Run test.py again.") from None


def find_runs(paths: Sequence[Path]) -> list[ComparedRun]:
    by_place: dict[Path, ComparedRun] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"There is nothing at {path}.")
        found = list(_runs_at(path))
        if not found:
            raise UserError(f"{path} holds no run, and no results of test.py.")
        for run in found:
            by_place.setdefault((run.test_dir or run.path).resolve(), run)
    runs = list(by_place.values())
    if len(runs) < 2:
        raise UserError(f"There is only one run here, {runs[0].path}. Give two or more.")

    shared = Path(os.path.commonpath([run.path.resolve().parent for run in runs]))
    for run in runs:
        run.name = run.folder_name = run.path.resolve().relative_to(shared).as_posix()
        run.read()
    _name_by_settings(runs)
    return runs


def _name_by_settings(runs: Sequence[ComparedRun]) -> None:
    """A folder that is named by a time or a hash says nothing, so its run is called by the settings that differ."""
    paths = dict.fromkeys(path for run in runs for path in differences(runs[0].config, run.config))
    paths.pop("trainer.save_dir", None)
    names = [short_name({path: value_at(run.config, path) for path in paths}) for run in runs]
    for run, name in zip(runs, names, strict=True):
        if _MADE_UP.search(run.path.name) and run.config and names.count(name) == 1:
            run.name = name if len(name) <= LONGEST_NAME else f"{run.config['name']} {runs.index(run) + 1}"


def short_name(values: JsonObject) -> str:
    """Return settings as "lr=0.001, seed=1": with only the last part of each path, unless two share that."""
    names = [path.rpartition(".")[2] for path in values]
    if len(set(names)) < len(names):
        names = list(values)
    texts = (value if isinstance(value, str) else json.dumps(value) for value in values.values())
    return ", ".join(f"{name}={text}" for name, text in zip(names, texts, strict=True)) or "base"


def _runs_at(path: Path) -> Iterator[ComparedRun]:
    if path.is_file():
        source = find_for_inference(path)
        checkpoint, run_dir = source.checkpoint or {}, source.run_dir
        advice = "Test it with -o DIR, and give that folder."
        if run_dir is None:
            raise UserError(f"{path} is not in its run's folder. {advice}")
        if checkpoint["step"] != _best_of(run_dir).get("step"):
            raise UserError(f"{path} is not its run's best checkpoint, which is what a run is compared by. {advice}")
        path = run_dir.path
    if _is_run(path):
        yield ComparedRun(path, path, path / "test" if _is_test(path / "test") else None)
    elif _is_test(path):
        parent = path.resolve().parent
        yield ComparedRun(path, parent if _is_run(parent) else None, path)
    else:
        for child in sorted(path.iterdir()):
            is_debug_run = RunFolder(child).info.get("debug")
            if child.is_dir() and not child.is_symlink() and not child.name.startswith(".") and not is_debug_run:
                yield from _runs_at(child)


def _best_of(folder: RunFolder) -> Checkpoint:
    return peek(folder.best) or peek(folder.checkpoint_path(max(folder.steps(), default=0)))


def _is_run(path: Path) -> bool:
    return (path / "run.json").is_file() and (path / "config.json").is_file()


def _is_test(path: Path) -> bool:
    return (path / "tested.json").is_file()
