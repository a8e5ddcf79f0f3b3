"""What -r refers to, which folder the run continues in, and making that folder agree with the checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path

from utils.compat import keeps_old_names
from utils.config.schema import TrainerSettings
from utils.errors import CheckpointError
from utils.files import atomic_link
from utils.log import log
from utils.run.checkpoint import DamagedCheckpoint, can_resume, load_checkpoint, peek
from utils.run.folder import BEST, LATEST, RunFolder, child_folder
from utils.run.logs import rewind_logs
from utils.text_files import local_path
from utils.types import Checkpoint


@keeps_old_names
@dataclass
class Found:
    """The checkpoint that a command starts from."""

    path: Path | None  # None for a run that was stopped before its first checkpoint
    checkpoint: Checkpoint | None
    run_dir: RunFolder | None  # the folder of the run that wrote it, if that still exists
    in_place: bool = False  # whether the run can go on there without overwriting later work


def find_for_inference(path: Path) -> tuple[Path, Checkpoint, RunFolder | None]:
    """The file itself, or a run folder's best checkpoint (its newest, if nothing was monitored)."""
    if not path.is_dir():
        checkpoint = load_checkpoint(path)
        run_dir = _run_dir_of(path, checkpoint)
        _mention_better_sibling(path, checkpoint, run_dir)
        return path, checkpoint, run_dir
    folder = RunFolder(path)
    for file, checkpoint in folder.load_intact([folder.best, *folder.checkpoints()]):
        best_step = checkpoint.get("progress", {}).get("best_step")
        if file != folder.best and best_step not in (None, checkpoint["step"]):
            log.warning("%s is gone, so this is the newest checkpoint and not the best.", folder.best)
        return file, checkpoint, folder
    raise _no_checkpoint(path)


def _mention_better_sibling(path: Path, checkpoint: Checkpoint, run_dir: RunFolder | None) -> None:
    best_step = checkpoint.get("progress", {}).get("best_step")
    where = "Its folder is not here"
    if run_dir and (best := peek(run_dir.best)):  # which may be later than this checkpoint
        best_step = best.get("step")
        where = f"To use that, give -r {run_dir.best}"
    if best_step not in (None, checkpoint["step"]):
        log.warning(f"{path} is step {checkpoint['step']}, but the best of its run is step {best_step}. {where}.")


def find_for_training(path: Path) -> Found:
    """Locks the folder if the run goes on in it."""
    if path.is_dir():
        return _resume_folder(RunFolder(path))
    try:
        checkpoint = load_checkpoint(path)
    except DamagedCheckpoint as error:
        raise CheckpointError(f"{error} Give -r the run's folder, to use its newest whole checkpoint.") from None
    if not can_resume(checkpoint):
        raise CheckpointError(f"{path} holds no training state. Give -r the run's folder, or start anew with --init.")
    run_dir = _run_dir_of(path, checkpoint)
    if run_dir is None:
        return Found(path, checkpoint, None)

    # saved/ckpt.pth stands for its run, and a crash can leave it one save behind.
    save_dir = run_dir.path.resolve().parent.parent
    stands_for_run = path.name == LATEST and path.resolve().parent == save_dir
    if stands_for_run:
        run_dir.lock()
    for later_path, later in run_dir.load_intact(run_dir.checkpoints(after=checkpoint["step"])):
        if stands_for_run:
            return Found(later_path, later, run_dir, in_place=True)
        return Found(path, checkpoint, run_dir, in_place=False)
    run_dir.lock()
    return Found(path, checkpoint, run_dir, in_place=True)


def _resume_folder(folder: RunFolder) -> Found:
    was_started = folder.info and (folder.path / "config.json").exists()
    if not folder.steps() and not was_started:
        raise _no_checkpoint(folder.path)
    folder.lock()
    try:
        candidates = [*folder.checkpoints(), folder.best]
        for path, checkpoint in folder.load_intact(candidates):
            if not can_resume(checkpoint):
                continue
            if _run_dir_of(path, checkpoint):
                return Found(path, checkpoint, folder, in_place=True)
            folder.close()  # it only holds a copy, and its other files are not the run's to replace
            return Found(path, checkpoint, None)
        if any(path.exists() for path in candidates):
            raise CheckpointError(f"{folder.path} has no whole checkpoint with training state.")
    except CheckpointError:
        folder.close()
        raise
    return Found(None, None, folder, in_place=True)


def _no_checkpoint(path: Path) -> CheckpointError:
    message = f"{path} holds no whole checkpoint."
    runs = [file.parent for pattern in ("*/*.pth", "*/*/*.pth") for file in path.glob(pattern)]
    if runs:
        message += f" Name one run inside it, such as {max(runs)}."
    return CheckpointError(message)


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


def prepare_folder(folder: RunFolder, found: Found, settings: TrainerSettings, finished: bool) -> bool:
    """Undo what happened after the checkpoint, and redo what a crash cut short. False if the best is gone."""
    if finished and not found.in_place:
        return True
    checkpoint = found.checkpoint or {}
    if found.run_dir:
        rewind_logs(folder.path, found.run_dir.path, checkpoint.get("logs", {}))
    if found.path is None:
        return True

    # Any later checkpoint here was passed over because it does not load.
    for later in folder.checkpoints(after=checkpoint["step"]):
        later.replace(later.with_suffix(".damaged"))
    if found.in_place:
        _restore_links(folder, found.path, checkpoint, settings, finished)
    return _restore_best(folder, found, found.path, checkpoint, settings)


def _restore_links(
    folder: RunFolder, path: Path, checkpoint: Checkpoint, settings: TrainerSettings, finished: bool
) -> None:
    own_path = folder.checkpoint_path(checkpoint["step"])
    if path != own_path:
        atomic_link(path, own_path)
    # Looking at a finished run does not make it the latest, but its last save may have been cut short.
    if finished:
        for _, latest in folder.load_intact([local_path(settings.save_dir) / LATEST]):
            if latest.get("run") != checkpoint["run"]:
                return
    folder.set_latest(own_path, settings)


def _restore_best(
    folder: RunFolder, found: Found, path: Path, checkpoint: Checkpoint, settings: TrainerSettings
) -> bool:
    best_step = checkpoint["progress"]["best_step"]
    if best_step is None:
        return True
    if best_step == checkpoint["step"]:
        folder.set_best(path, checkpoint, settings)
        return True
    if run_dir := found.run_dir:
        for file, candidate in run_dir.load_intact([run_dir.checkpoint_path(best_step), run_dir.best]):
            if candidate["step"] == best_step:
                folder.set_best(file, candidate, settings)
                return True
            if found.in_place and candidate["step"] > checkpoint["step"]:
                return True  # a later best, which the run is about to reach again
    # The run's folder may be gone, with its best left beside the file that is being resumed.
    beside = RunFolder(path.parent)
    for file, candidate in beside.load_intact([beside.best, path.parent / BEST]):
        is_same_run = candidate.get("run", {}).get("id") == checkpoint.get("run", {}).get("id")
        if is_same_run and candidate["step"] == best_step:
            folder.set_best(file, candidate, settings)
            return True
    log.warning("The best weights so far (step %d) are gone, so the search for the best starts again.", best_step)
    return False
