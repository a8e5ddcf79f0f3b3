"""A sweep's folder: the base config that it is for, its runs, and what came of each."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from options.sweeps.plan import Run
from utils.config.paths import differences
from utils.config.read import merge, read_config
from utils.errors import UserError, format_names
from utils.files import build_once, write_json, writing
from utils.run.folder import child_folder
from utils.text.files import local_path
from utils.types import Config

OUTPUTS = ("results.csv", "best.json", "report.html", "predictions.jsonl")
HELD_OUT = "held_out.jsonl"  # in the folder of a fold's run


@dataclass
class Result:
    status: Literal["finished", "pruned", "diverged", "failed"]
    scores: dict[str, float | None] = field(default_factory=dict)  # of its best checkpoint, on validation data
    curve: list[float | None] = field(default_factory=list)  # the goal's score at each validation after step 0
    validation_rows: str = ""  # a digest
    error: str = ""
    attempt: str = ""  # tells one failure from the next


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.records = self.path / "sweep"
        self._results: dict[str, Result] = {}
        self._earlier_failures: set[str] = set()

    def check_base(self, base: Config) -> None:
        taken = [name for name in (*OUTPUTS, "runs", "sweep") if (self.path / name).exists()]
        if not (self.records / "base.json").exists():
            if taken:
                raise UserError(f"{self.path} has {format_names(taken)}, but is no sweep's folder. Give -o another.")
            return
        changed = differences(read_config(self.records / "base.json"), base)
        if changed := [path for path in changed if path != "trainer.save_dir"]:
            raise UserError(
                f"{self.path} holds a sweep whose base config differs in {format_names(changed)}. "
                "Give -o another folder, or vary that with --grid."
            )

    def create(self, base: Config, data: dict[Path, dict[str, str]]) -> None:
        """Of several workers, the first decides the base config. `data` has the files for each `data_record`."""
        build_once(self.records, lambda folder: write_json(folder / "base.json", base))
        self.check_base(base)
        for path, files in data.items():
            if not path.exists():
                write_json(path, files)

    # The data. Each way of naming it has a record of the sha256 of its files, as the first command found them.

    def data_record(self, run: Run) -> Path:
        loader = run.config["data_loader"]
        named = [loader.get("data_files"), (loader.get("args") or {}).get("data_dir"), run.fold is None]
        digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()
        return self.records / "data" / f"{digest[:16]}.json"

    def check_data(self, run: Run, files: dict[str, str]) -> None:
        if not self.data_record(run).exists():
            return
        earlier = read_config(self.data_record(run))
        changed = [name for name, digest in files.items() if digest not in earlier.values()]
        changed += [name for name, digest in earlier.items() if digest not in files.values() and name not in changed]
        if changed:
            raise UserError(
                f"{format_names(map(Path, changed))} changed since this sweep began. Give -o another folder."
            )

    def placed_config(self, run: Run) -> Config:
        """A sweep's runs are many, so none is the latest, and none is uploaded."""
        settings = {"save_dir": str(self.path / "runs"), "link_latest": False, "push_to_hub": None}
        return merge(run.config, {"trainer": settings})

    def run_folder(self, run: Run) -> Path:
        config = self.placed_config(run)
        return child_folder(local_path(config["trainer"]["save_dir"]), config["name"]) / run.id

    def log_file(self, run: Run) -> Path:
        return self.records / "logs" / f"{run.id}.log"

    # Results. One is first written as pending, so that the run's folder can be tidied without risk in between.

    def _result_file(self, run: Run) -> Path:
        return self.records / "results" / f"{run.id}.json"

    def result(self, run: Run) -> Result | None:
        """None if the run has yet to be done, as it has if the user has removed its folder."""
        if run.id in self._results:
            return self._results[run.id]
        result = _read(self._result_file(run))
        if result is None or result.attempt in self._earlier_failures:
            return None
        if result.status != "failed" and not self.run_folder(run).exists():
            return None
        self._results[run.id] = result
        return result

    def all_results(self) -> dict[str, Result]:
        """By id, with those of runs that this command does not ask for."""
        found = {path.stem: _read(path) for path in sorted(self.records.glob("results/*.json"))}
        return {run_id: result for run_id, result in found.items() if result}

    def retry_failures(self) -> None:
        """Those so far, whose cause may have been fixed. A run that diverged would only do so again."""
        self._earlier_failures = {result.attempt for result in self.all_results().values() if result.status == "failed"}

    def forget_if_removed(self, run: Run) -> None:
        """Before a run starts, or the result of the one that was removed would count for it."""
        if not self.run_folder(run).exists():
            path = self._result_file(run)
            with writing(path):
                path.unlink(missing_ok=True)
                path.with_suffix(".pending").unlink(missing_ok=True)

    def has_pending_result(self, run: Run) -> bool:
        return self._result_file(run).with_suffix(".pending").exists() and self.run_folder(run).exists()

    def write_pending_result(self, run: Run, result: Result) -> None:
        write_json(self._result_file(run).with_suffix(".pending"), dataclasses.asdict(result))

    def confirm_result(self, run: Run) -> None:
        path = self._result_file(run)
        with writing(path):
            path.with_suffix(".pending").replace(path)

    def write_failure(self, run: Run, result: Result) -> None:
        write_json(self._result_file(run), dataclasses.asdict(result))


def _read(path: Path) -> Result | None:
    try:
        return Result(**json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Remove it and its run's folder, to do that run again.") from None
