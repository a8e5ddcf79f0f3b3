"""Where a run's numbers go: metrics.jsonl, TensorBoard and the trackers."""

import contextlib
import os
import textwrap
import threading
from pathlib import Path
from typing import Any

from utils.config.check import TrainerSettings
from utils.config.read import Config
from utils.files import atomic_write, to_json, write_lines, writing
from utils.hardware.processes import is_main
from utils.run.trackers import Trackers

_FILES = ("metrics.jsonl", "events.out.tfevents.*")


def _log_files(folder: Path) -> list[Path]:
    return [path for pattern in _FILES for path in folder.glob(pattern)]


def _quiet_tensorboard(failure: threading.ExceptHookArgs) -> None:
    """Its thread would print a traceback on a full disk. The same error reaches our next write, which reports it."""
    if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
        threading.__excepthook__(failure)


class RunLog:
    def __init__(self, folder: Path, config: Config, info: dict[str, Any]) -> None:
        settings = TrainerSettings(**config["trainer"]) if is_main() else TrainerSettings(tensorboard=False)
        self.folder, self.trackers = folder, Trackers(settings, config, folder, info)
        self.tensorboard: Any = None  # the SummaryWriter, for images, text and the like
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            if threading.excepthook is threading.__excepthook__:
                threading.excepthook = _quiet_tensorboard
            with writing(folder):
                # Numbered, since a restart within a second would otherwise reuse the name.
                self.tensorboard = SummaryWriter(str(folder), filename_suffix=f".{len(_log_files(folder))}")

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        path = self.folder / "metrics.jsonl"
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(to_json({"step": step, "epoch": epoch, **values}) + "\n")
        if self.tensorboard:
            with writing(self.folder):
                for name, value in values.items():
                    self.tensorboard.add_scalar(name, value, step)
        self.trackers.write(step, {"epoch": epoch, **values})

    def write_predictions(self, split: str, step: int, rows: list[dict[str, Any]]) -> None:
        write_lines(self.folder / "predictions" / f"{split}-step{step}.jsonl", map(to_json, rows))
        if self.tensorboard:
            few = "\n".join(to_json(row, indent=2) for row in rows[:: max(1, len(rows) // 5)][:5])
            with writing(self.folder):
                self.tensorboard.add_text(f"{split}_predictions", textwrap.indent(few, "    "), step)  # as code

    def sizes(self) -> dict[str, int]:
        """How long each file is now. A checkpoint keeps this, so that resuming can cut what came later."""
        if self.tensorboard:
            with writing(self.folder):
                self.tensorboard.flush()
        return {path.name: path.stat().st_size for path in _log_files(self.folder)}

    def close(self, failed: bool) -> None:
        self.trackers.close(failed)
        if self.tensorboard:
            with contextlib.suppress(OSError):  # all that counts was flushed at the last checkpoint
                self.tensorboard.close()


def rewind_logs(folder: Path, home: Path | None, sizes: dict[str, int]) -> None:
    """Leave in `folder` the logs of `home` as they were when `sizes` was taken."""
    for path in _log_files(home) if home else []:
        size = min(sizes.get(path.name, 0), path.stat().st_size)
        if home != folder:
            if size:
                with path.open("rb") as source, atomic_write(folder / path.name) as copy:
                    copy.write(source.read(size))
        elif size:
            os.truncate(path, size)
        else:
            path.unlink()
