"""One run's folder: its lock, its checkpoints, and the best and latest links to them."""

import itertools
import json
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from utils.config.check import TrainerSettings
from utils.config.read import Config
from utils.errors import UserError
from utils.files import TEMPORARY, atomic_link, try_lock, write_json, writing
from utils.log import log
from utils.run.checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    load_checkpoint,
    save_checkpoint,
    without_training_state,
)
from utils.run.provenance import provenance
from utils.text_files import local_path

LATEST = "ckpt.pth"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "model_best.pth"
        self.is_unused = False  # made by this process, and holding no work yet
        self._lock: IO[bytes] | None = None

    @classmethod
    def create(cls, parent: Path, run_id: str | None, **info: Any) -> "RunFolder":
        """A new, locked folder. Without a `run_id` it is named by the time, and never one that exists."""
        stamp = ("debug_" if info.get("debug") else "") + time.strftime("%Y%m%d_%H%M%S")
        with writing(parent):
            for attempt in itertools.count(1):
                folder = cls(parent / local_path(run_id or (stamp if attempt == 1 else f"{stamp}_{attempt}")))
                try:
                    folder.path.mkdir(parents=True, exist_ok=bool(run_id))
                    break
                except FileExistsError:
                    if not folder.path.is_dir():
                        raise
        # Hidden files and run.json are all that a start killed in its first moment leaves.
        if any(not entry.name.startswith(".") and entry.name != "run.json" for entry in folder.path.iterdir()):
            raise UserError(f"{folder.path} already holds other files. Choose another --run-id.")
        folder.lock()
        folder.is_unused = True
        write_json(folder.path / "run.json", {"id": uuid.uuid4().hex, **info, **provenance()})
        return folder

    @property
    def info(self) -> dict[str, Any]:
        """run.json, whose id tells this run from another that was later given the same path."""
        try:
            return json.loads((self.path / "run.json").read_bytes())
        except (OSError, ValueError):
            return {}

    def record_start(self, config: Config, step: int) -> None:
        """The config in force, and what a resumed run goes on with where that differs from its first start."""
        write_json(self.path / "config.json", config)
        if not self.is_unused:
            info = self.info
            changed = {key: value for key, value in provenance().items() if info.get(key) != value}
            write_json(
                self.path / "run.json", info | {"resumes": [*info.get("resumes", []), {"step": step, **changed}]}
            )

    def lock(self) -> None:
        with writing(self.path):
            self._lock = (self.path / ".lock").open("ab")
        if not try_lock(self._lock):
            self.close()
            raise UserError(f"{self.path} is in use by a run that is still alive. Stop that one first.")
        for leftover in self.path.glob(TEMPORARY):
            leftover.unlink()

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        if self.is_unused:
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock, self.is_unused = None, False

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-step{step}.pth"

    def steps(self) -> list[int]:
        """Those that have a checkpoint, newest first."""
        matches = (re.fullmatch(r"checkpoint-step(\d+)\.pth", path.name) for path in self.path.glob("*.pth"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def whole(self, paths: list[Path]) -> Iterator[tuple[Path, Checkpoint]]:
        """Those of `paths` that exist and load."""
        for path in filter(Path.exists, paths):
            try:
                yield path, load_checkpoint(path)
            except DamagedCheckpoint as error:
                log.warning("%s Falling back to an earlier checkpoint.", error)

    def save(self, checkpoint: Checkpoint, is_best: bool, settings: TrainerSettings) -> None:
        """Older checkpoints go last, so that a crash at any point leaves a whole one."""
        path = self.checkpoint_path(checkpoint["step"])
        save_checkpoint(path, checkpoint)
        self.is_unused = False
        if is_best:
            self.set_best(path, checkpoint, settings)
        self.set_latest(path, settings)
        for step in self.steps()[settings.keep_checkpoints :] if settings.keep_checkpoints else []:
            self.checkpoint_path(step).unlink()

    def set_best(self, path: Path, checkpoint: Checkpoint, settings: TrainerSettings) -> None:
        if settings.keep_optimizer:
            atomic_link(path, self.best)
        else:
            save_checkpoint(self.best, without_training_state(checkpoint))

    def set_latest(self, path: Path, settings: TrainerSettings) -> None:
        if not self.info.get("debug"):
            atomic_link(path, local_path(settings.save_dir) / LATEST)
