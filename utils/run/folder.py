"""One run's folder: its lock, its checkpoints, and the best and latest links to them."""

import contextlib
import itertools
import json
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from utils.config.schema import TrainerSettings
from utils.errors import UserError
from utils.files import TEMPORARY, WriteError, atomic_link, remove_unless_in_use, write_json, writing
from utils.log import log
from utils.run.checkpoint import DamagedCheckpoint, load_checkpoint, save_checkpoint, without_training_state
from utils.run.provenance import provenance
from utils.text.files import local_path
from utils.types import Checkpoint, Config, Json, JsonObject

# The names under which save_dir holds the newest and the best checkpoint of the latest run.
LATEST = "ckpt.pth"
BEST = "best.pth"
# What a run writes before its first step.
_START_FILES = ("run.json", "config.json", "train.log", "events.out.tfevents.*", ".lock", TEMPORARY)


def child_folder(parent: Path, name: str) -> Path:
    """`name` is one folder's, so a ~ in it is just a character."""
    return parent / local_path(f"./{name}")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "model_best.pth"
        self.is_unused = False  # set up by this object, and holding no work yet
        self._was_there = False  # the folder itself, before it was set up
        self._lock: BaseFileLock | None = None
        self._owed_best: Path | None = None  # the checkpoint that model_best.pth could not yet be made

    @classmethod
    def create(cls, parent: Path, run_id: str | None, config: Config, **info: Json) -> "RunFolder":
        """A new, locked folder. Without a `run_id` it is named by the time, and never one that exists."""
        with writing(parent):
            if run_id:
                folder = cls(child_folder(parent, run_id))
                folder._was_there = folder.path.exists()
                folder.path.mkdir(parents=True, exist_ok=True)
            else:
                folder = cls(_make_dated_folder(parent, bool(info.get("debug"))))
        # Hidden files and run.json are all that a start killed in its first moment leaves.
        if any(not entry.name.startswith(".") and entry.name != "run.json" for entry in folder.path.iterdir()):
            raise UserError(f"{folder.path} already holds other files. Choose another --run-id.")
        folder.lock()
        folder.is_unused = True
        write_json(folder.path / "run.json", {"id": uuid.uuid4().hex, **info, **provenance()})
        write_json(folder.path / "config.json", config)
        return folder

    @property
    def info(self) -> JsonObject:
        """run.json, whose id tells this run from another that was later given the same path."""
        try:
            return dict(json.loads((self.path / "run.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def record_start(self, config: Config, step: int) -> None:
        """The config in force, and what a resumed run goes on with where that differs from its first start."""
        write_json(self.path / "config.json", config)
        if self.is_unused:
            return
        info = self.info
        changed = {key: value for key, value in provenance().items() if info.get(key) != value}
        info.setdefault("resumes", []).append({"step": step, **changed})
        write_json(self.path / "run.json", info)

    def lock(self) -> None:
        """Keep other processes out, until `close`. The objects of one process share the lock."""
        if self._lock:
            return
        lock_file = self.path.resolve() / ".lock"
        lock = FileLock(lock_file, is_singleton=True, thread_local=False, fallback_to_soft=False)
        with writing(self.path):
            try:
                lock.acquire(timeout=1)  # long enough for the workers of a killed run to follow it
            except Timeout:
                raise UserError(f"{self.path} is in use by a run that is still alive. Stop that one first.") from None
            except (OSError, NotImplementedError):
                lock_file.touch()  # if this works, the file system merely has no locks
        self._lock = lock
        for leftover in self.path.glob(TEMPORARY):
            remove_unless_in_use(leftover)

    def claim(self, steps: list[int]) -> None:
        """Lock the folder, which must still hold the checkpoints of `steps` and no others."""
        if self.path.is_dir():
            self.lock()
        if not self.path.is_dir() or self.steps() != steps:
            raise UserError(f"{self.path} is no longer as this trainer left it. Build the trainer again.")

    def close(self) -> None:
        """Unlock the folder, and remove it if nothing was trained in it."""
        is_shared = False
        if self._lock:
            self._lock.release()
            is_shared = self._lock.is_locked
        if self.is_unused and not is_shared:
            with contextlib.suppress(OSError):
                self._remove_if_empty()
        self._lock = None
        self.is_unused = False

    def _remove_if_empty(self) -> None:
        """The disk decides, as another object may have trained here."""
        start_files = {path for pattern in _START_FILES for path in self.path.glob(pattern)}
        others = set(self.path.iterdir()) - start_files
        if any(not path.name.startswith(".") for path in others):
            return
        for path in start_files:
            path.unlink()
        if not self._was_there:
            self.path.rmdir()

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-step{step}.pth"

    def steps(self) -> list[int]:
        """Those that have a checkpoint, newest first."""
        matches = [re.fullmatch(r"checkpoint-step(\d+)\.pth", path.name) for path in self.path.glob("*.pth")]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def checkpoints(self, after: int = -1) -> list[Path]:
        """Return them newest first."""
        return [self.checkpoint_path(step) for step in self.steps() if step > after]

    def save(self, checkpoint: Checkpoint, is_best: bool, settings: TrainerSettings) -> None:
        """Older checkpoints are deleted last, so that a crash at any point leaves a whole one."""
        path = self.checkpoint_path(checkpoint["step"])
        save_checkpoint(path, checkpoint)
        self.is_unused = False
        if is_best:
            self.set_best(path, checkpoint, settings)
        elif self._owed_best:
            self.set_best(self._owed_best, load_checkpoint(self._owed_best), settings)
        self.set_latest(path, settings)
        if settings.keep_checkpoints:
            for old in self.checkpoints()[settings.keep_checkpoints :]:
                if old != self._owed_best:
                    remove_unless_in_use(old)

    def set_best(self, path: Path, checkpoint: Checkpoint, settings: TrainerSettings) -> None:
        self._owed_best = path
        with _unless_in_use(path):
            if settings.keep_optimizer:
                atomic_link(path, self.best)
            else:
                save_checkpoint(self.best, without_training_state(checkpoint))
            self._owed_best = None

    def set_latest(self, path: Path, settings: TrainerSettings) -> None:
        if self.info.get("debug") or not settings.link_latest:
            return
        save_dir = local_path(settings.save_dir)
        with _unless_in_use(path):
            atomic_link(path, save_dir / LATEST)
        with _unless_in_use(path):
            atomic_link(self._owed_best or (self.best if self.best.exists() else path), save_dir / BEST)

    def set_best_aside(self, step: int) -> None:
        """Keep the best checkpoint of `step` under another name, so that later ones need not compete with it."""
        if self.best.exists():
            with writing(self.best):
                self.best.replace(self.path / f"earlier-best-step{step}.pth")


@contextlib.contextmanager
def _unless_in_use(path: Path) -> Iterator[None]:
    """Surrounds the making of a second name for the checkpoint at `path`, which no run should be lost to."""
    try:
        yield
    except WriteError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        log.warning(
            "%s If another program has it open, it is out of date until a later save replaces it. Meanwhile, use %s.",
            error,
            path,
        )


def _make_dated_folder(parent: Path, debug: bool) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    name = time.strftime("debug_%Y%m%d_%H%M%S" if debug else "%Y%m%d_%H%M%S")
    path = parent / name
    for attempt in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
        path = parent / f"{name}_{attempt}"
    return path


def load_intact(paths: list[Path]) -> Iterator[tuple[Path, Checkpoint]]:
    """Yield those of `paths` that exist and are not damaged."""
    for path in filter(Path.exists, paths):
        try:
            yield path, load_checkpoint(path)
        except DamagedCheckpoint as error:
            log.warning("%s Falling back to an earlier checkpoint.", error)
