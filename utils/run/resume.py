"""What -r refers to, which folder the run continues in, and making that folder agree with the checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from utils.config.check import TrainerSettings
from utils.errors import CheckpointError
from utils.files import atomic_link
from utils.log import log
from utils.run.checkpoint import Checkpoint, DamagedCheckpoint, can_resume, load_checkpoint
from utils.run.folder import LATEST, RunFolder
from utils.run.logs import rewind_logs
from utils.text_files import local_path


@dataclass
class Found:
    path: Path | None  # None for a run that was stopped before its first checkpoint
    checkpoint: Checkpoint | None
    home: RunFolder | None  # the folder of the run that wrote it, if that still exists
    in_place: bool = False  # whether the run can go on there without overwriting later work


def find_for_inference(path: Path) -> tuple[Path, Checkpoint, RunFolder | None]:
    """The file itself, or a run folder's best checkpoint (its newest, if nothing was monitored)."""
    if not path.is_dir():
        checkpoint = load_checkpoint(path)
        return path, checkpoint, _home(path, checkpoint)
    folder = RunFolder(path)
    for file, checkpoint in folder.whole([folder.best, *map(folder.checkpoint_path, folder.steps())]):
        if file != folder.best and checkpoint.get("progress", {}).get("best_step") not in (None, checkpoint["step"]):
            log.warning("%s is gone, so this is the newest checkpoint and not the best.", folder.best)
        return file, checkpoint, folder
    raise _no_checkpoint(path)


def find_for_training(path: Path) -> Found:
    """Locks the folder if the run goes on in it."""
    if path.is_dir():
        folder = RunFolder(path)
        if not folder.steps() and not (folder.info and (path / "config.json").exists()):
            raise _no_checkpoint(path)
        folder.lock()
        try:
            return _newest(folder)
        except CheckpointError:
            folder.close()
            raise
    try:
        checkpoint = load_checkpoint(path)
    except DamagedCheckpoint as error:
        raise CheckpointError(f"{error} Give -r the run's folder, to use its newest whole checkpoint.") from None
    if not can_resume(checkpoint):
        raise CheckpointError(f"{path} holds no training state. Give -r the run's folder, or start anew with --init.")
    home = _home(path, checkpoint)
    if home is None:
        return Found(path, checkpoint, None)
    # ckpt.pth stands for its run, and a crash can leave it one save behind.
    stands_for_run = path.name == LATEST and path.resolve().parent == home.path.resolve().parents[1]
    if stands_for_run:
        home.lock()
    later = next(home.whole([home.checkpoint_path(n) for n in home.steps() if n > checkpoint["step"]]), None)
    if stands_for_run:
        return Found(*(later or (path, checkpoint)), home, in_place=True)
    if not later:
        home.lock()
    return Found(path, checkpoint, home, in_place=not later)


def _newest(folder: RunFolder) -> Found:
    candidates = [*map(folder.checkpoint_path, folder.steps()), folder.best]
    for path, checkpoint in folder.whole(candidates):
        if can_resume(checkpoint):
            return Found(path, checkpoint, folder, in_place=True)
    if any(path.exists() for path in candidates):
        raise CheckpointError(f"{folder.path} has no whole checkpoint with training state.")
    return Found(None, None, folder, in_place=True)


def _no_checkpoint(path: Path) -> CheckpointError:
    runs = sorted({file.parent for pattern in ("*/*.pth", "*/*/*.pth") for file in path.glob(pattern)})
    hint = f" Name one run inside it, such as {runs[-1]}." if runs else ""
    return CheckpointError(f"{path} holds no whole checkpoint.{hint}")


def _home(path: Path, checkpoint: Checkpoint) -> RunFolder | None:
    """Looks near the file first, so that a copied or moved saved/ folder uses its own runs."""
    run = checkpoint.get("run") or {}
    recorded = local_path(run.get("folder", "."))
    for place in (path.parent, path.parent.joinpath(*recorded.parts[-2:]), recorded):
        if "id" in run and RunFolder(place).info.get("id") == run["id"]:
            return RunFolder(place)
    return None


def prepare_folder(folder: RunFolder, found: Found, settings: TrainerSettings, finished: bool) -> bool:
    """Undo what happened after the checkpoint, and redo what a crash cut short. False if the best is gone."""
    path, checkpoint, home = found.path, found.checkpoint, found.home
    if finished and not found.in_place:
        return True
    rewind_logs(folder.path, home.path if home else None, checkpoint["logs"] if checkpoint else {})
    if path is None or checkpoint is None:
        return True
    step, best_step = checkpoint["step"], checkpoint["progress"]["best_step"]
    for later in (folder.checkpoint_path(n) for n in folder.steps() if n > step):
        later.replace(later.with_suffix(".damaged"))
    if found.in_place:
        if path != folder.checkpoint_path(step):
            atomic_link(path, folder.checkpoint_path(step))
        # Looking at a finished run does not make it the latest, but its last save may have been cut short.
        latest = folder.whole([local_path(settings.save_dir) / LATEST])
        if not finished or all(other.get("run") == checkpoint["run"] for _, other in latest):
            folder.set_latest(folder.checkpoint_path(step), settings)
    if best_step == step:
        folder.set_best(path, checkpoint, settings)
    if best_step in (None, step):
        return True
    for file, candidate in home.whole([home.checkpoint_path(best_step), home.best]) if home else []:
        if candidate["step"] == best_step:
            folder.set_best(file, candidate, settings)
            return True
        if found.in_place and candidate["step"] > step:
            return True  # a later best, which the run is about to reach again
    log.warning("The best weights so far (step %d) are gone, so the search for the best starts again.", best_step)
    return False
