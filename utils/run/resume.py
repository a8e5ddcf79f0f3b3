"""What -r refers to, which folder the run continues in, and making that folder agree with the checkpoint."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from utils.config.read import read_config
from utils.config.schema import TrainerSettings
from utils.errors import CheckpointError, format_names
from utils.files import atomic_link
from utils.log import log
from utils.options import load_option
from utils.run.checkpoint import DamagedCheckpoint, can_resume, load_checkpoint, peek
from utils.run.folder import BEST, LATEST, RunFolder, child_folder, load_intact
from utils.run.logs import rewind_logs
from utils.text.files import local_path
from utils.types import Checkpoint, Config


@dataclass
class CheckpointSource:
    """The checkpoint that a command starts from. Finding one writes nothing and takes no lock."""

    path: Path | None = None  # None for a new run, and for one that was stopped before its first checkpoint
    checkpoint: Checkpoint | None = None
    run_dir: RunFolder | None = None  # the folder of the run that wrote it, if that still exists
    in_place: bool = False  # whether the run can go on there without overwriting later work

    @property
    def is_trusted(self) -> bool:
        """A checkpoint outside its own run folder may be anyone's."""
        if not self.checkpoint:
            return True
        run_id = self.checkpoint.get("run", {}).get("id")
        return bool(run_id and self.run_dir and self.run_dir.info.get("id") == run_id)

    @property
    def is_own(self) -> bool:
        """Whether it is trusted, and its folder is where the run was trained. A copied folder may be anyone's."""
        if not self.checkpoint or not self.run_dir:
            return self.is_trusted
        return self.is_trusted and self.checkpoint["run"].get("folder") == str(self.run_dir.path.resolve())

    def saved_config(self) -> Config:
        if self.checkpoint:
            return self.checkpoint["config"]
        return read_config(self.run_dir.path / "config.json") if self.run_dir else {}


def find_for_inference(path: Path) -> CheckpointSource:
    """Return the file itself, or a run folder's best checkpoint (its newest, if nothing was monitored)."""
    if path.suffix == ".onnx" or (path / "onnx/predictor.json").exists():
        return load_option("onnx", str(path)).find_export(path)
    if path.is_dir():
        folder = RunFolder(path)
        for file, checkpoint in load_intact([folder.best, *folder.checkpoints()]):
            return _with_warning_unless_best(CheckpointSource(file, checkpoint, folder), checkpoint)
        raise _no_checkpoint(path)
    checkpoint = load_checkpoint(path)
    return _with_warning_unless_best(CheckpointSource(path, checkpoint, _run_dir_of(path, checkpoint)), checkpoint)


def _with_warning_unless_best(source: CheckpointSource, checkpoint: Checkpoint) -> CheckpointSource:
    best_step = checkpoint.get("progress", {}).get("best_step")
    where = "That checkpoint is gone, or its folder is not here"
    if source.run_dir and source.path != source.run_dir.best and (best := peek(source.run_dir.best)):
        best_step = best.get("step")  # which may be later than this checkpoint
        where = f"To use that, give -r {source.run_dir.best}"
    if best_step not in (None, checkpoint["step"]):
        log.warning(
            f"{source.path} is step {checkpoint['step']}, but the best of its run is step {best_step}. {where}."
        )
    return source


def find_for_training(path: Path) -> CheckpointSource:
    """Return the checkpoint that train.py -r continues from."""
    if path.is_dir():
        return _newest_in(RunFolder(path))

    try:
        checkpoint = load_checkpoint(path)
    except DamagedCheckpoint as error:
        raise CheckpointError(f"{error} Give -r the run's folder, to use its newest whole checkpoint.") from None
    if not can_resume(checkpoint):
        raise CheckpointError(f"{path} holds no training state. Give -r the run's folder, or start anew with --init.")

    run_dir = _run_dir_of(path, checkpoint)
    if run_dir is None:
        return CheckpointSource(path, checkpoint)
    for later_path, later in load_intact(run_dir.checkpoints(after=checkpoint["step"])):
        # saved/ckpt.pth stands for its run, and a crash can leave it one save behind.
        if path.name == LATEST and path.resolve().parent == run_dir.path.resolve().parent.parent:
            return CheckpointSource(later_path, later, run_dir, in_place=True)
        return CheckpointSource(path, checkpoint, run_dir)
    return CheckpointSource(path, checkpoint, run_dir, in_place=True)


def _newest_in(folder: RunFolder) -> CheckpointSource:
    if not folder.steps() and not (folder.info and (folder.path / "config.json").exists()):
        raise _no_checkpoint(folder.path)

    candidates = [*folder.checkpoints(), folder.best]
    for path, checkpoint in load_intact(candidates):
        if can_resume(checkpoint) and _run_dir_of(path, checkpoint):
            return CheckpointSource(path, checkpoint, folder, in_place=True)
        if can_resume(checkpoint):  # the folder only holds a copy, and its other files are not the run's to replace
            return CheckpointSource(path, checkpoint)
    if any(map(Path.exists, candidates)):
        raise CheckpointError(f"{folder.path} has no whole checkpoint with training state.")
    return CheckpointSource(run_dir=folder, in_place=True)


def _no_checkpoint(path: Path) -> CheckpointError:
    if any(path.glob("*.safetensors")):
        return CheckpointError(f"{path} is an exported model, and not a run. Its README.md has the code that loads it.")
    runs = format_names(sorted({file.parent for file in path.glob("*/**/*.pth")}, reverse=True), 3)
    return CheckpointError(f"{path} holds no whole checkpoint. Runs inside it: {runs or 'none'}.")


def _run_dir_of(path: Path, checkpoint: Checkpoint) -> RunFolder | None:
    """The run folder that the file is in, or for which it stands in save_dir. A copy anywhere else has none."""
    run = checkpoint.get("run") or {}
    if not run.get("id"):
        return None
    for file in (path, path.resolve()):  # a symbolic link is where it points
        places = [file.parent]
        name_and_id = re.split(r"[/\\]", run.get("folder") or "")[-2:]
        if file.name in (LATEST, BEST) and len(name_and_id) == 2 and all(part.strip(". ") for part in name_and_id):
            places.append(child_folder(child_folder(file.parent, name_and_id[0]), name_and_id[1]))
        for place in places:
            if RunFolder(place).info.get("id") == run["id"]:
                return RunFolder(place)
    return None


def prepare_folder(folder: RunFolder, source: CheckpointSource, settings: TrainerSettings, finished: bool) -> bool:
    """Undo what happened after the checkpoint, and redo what a crash cut short. Returns False if the best is gone."""
    if finished and not source.in_place:
        return True
    checkpoint = source.checkpoint or {}
    if source.run_dir:
        rewind_logs(folder.path, source.run_dir.path, checkpoint.get("logs", {}))
    if source.path is None:
        return True

    # Any later checkpoint here was passed over because it does not load.
    for later in folder.checkpoints(after=checkpoint["step"]):
        later.replace(later.with_suffix(".damaged"))

    if source.in_place:
        own_path = folder.checkpoint_path(checkpoint["step"])
        if source.path != own_path:
            atomic_link(source.path, own_path)
        # Looking at a finished run does not make it the latest, but its last save may have been cut short.
        latest = peek(local_path(settings.save_dir) / LATEST)
        if not finished or not latest or latest.get("run") == checkpoint["run"]:
            folder.set_latest(own_path, settings)

    best_step = checkpoint["progress"]["best_step"]
    if best_step is None:
        return True
    # The run's folder may be gone, with its best left beside the file that is being resumed.
    home = source.run_dir or RunFolder(source.path.parent)
    others = load_intact([home.checkpoint_path(best_step), home.best, source.path.with_name(BEST)])
    for file, candidate in itertools.chain([(source.path, checkpoint)], others):
        is_in_run_dir = source.run_dir and file.parent == home.path  # where the best of an earlier fork may be
        if not is_in_run_dir and candidate.get("run", {}).get("id") != checkpoint.get("run", {}).get("id"):
            continue
        if candidate["step"] == best_step:
            folder.set_best(file, candidate, settings)
            return True
        if source.in_place and candidate["step"] > checkpoint["step"]:
            return True  # a later best, which the run is about to reach again
    log.warning("The best weights so far (step %d) are gone, so the search for the best starts again.", best_step)
    return False
