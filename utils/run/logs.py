"""Where a run's numbers go: metrics.jsonl, TensorBoard and the trackers."""

import contextlib
import os
import textwrap
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, SupportsFloat

import numpy as np
from torch import Tensor

from utils.config.schema import TrainerSettings
from utils.errors import ConfigError, shorten
from utils.files import atomic_write, to_json, write_lines, writing
from utils.hardware.processes import is_main
from utils.options import load_option
from utils.types import Config, JsonObject

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_FILES = ("metrics.jsonl", "events.out.tfevents.*")


def as_numbers(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    """Each value may be a number, or a tensor or array that holds one."""
    numbers = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            value = value.detach()
        try:
            if isinstance(value, np.ndarray):
                value = value.item()
            numbers[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            problem = f"Cannot log {name}: it must be one number, not {shorten(repr(value))}"
            raise ConfigError(f"{problem}. Take its mean, or use writer.tensorboard.") from None
    return numbers


def _log_files(folder: Path) -> list[Path]:
    return [path for pattern in _FILES for path in folder.glob(pattern)]


@contextlib.contextmanager
def _quiet_tensorboard_thread() -> Iterator[None]:
    """It would print a traceback on a full disk. The same error reaches our next write, which reports it."""
    previous = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        from_tensorboard = type(failure.thread).__module__.startswith("tensorboard")
        if not (from_tensorboard and isinstance(failure.exc_value, OSError)):
            previous(failure)

    threading.excepthook = hook
    try:
        yield
    finally:
        threading.excepthook = previous


class Tracker(Protocol):
    """What options/trackers gives."""

    def write(self, step: int, values: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class RunLog:
    """In any process but the main one, it writes nothing."""

    def __init__(self, folder: Path, config: Config, info: JsonObject, step: int = 0) -> None:
        """`step` is the one that the run goes on from."""
        settings = TrainerSettings(tensorboard=False)
        if is_main():
            settings = TrainerSettings.from_section(config["trainer"])
        self.folder = folder
        self.trackers: Tracker | None = None
        if "trackers" in settings.options().values():
            self.trackers = load_option("trackers", "A tracker").Trackers(settings, config, folder, info)
        self.tensorboard: SummaryWriter | None = None  # for images, text and the like
        self._cleanup = contextlib.ExitStack()
        if settings.tensorboard:
            from torch.utils import tensorboard

            # Numbered, since a restart within a second would otherwise reuse the name.
            suffix = f".{len(_log_files(folder))}"
            # A TensorBoard that stayed open through a crash has read later steps, which this has it forget.
            first_new = step + 1 if step else 0
            with writing(folder):
                self.tensorboard = tensorboard.SummaryWriter(str(folder), purge_step=first_new, filename_suffix=suffix)
            self._cleanup.enter_context(_quiet_tensorboard_thread())

    def write(self, step: int, epoch: int, values: Mapping[str, SupportsFloat]) -> None:
        if not is_main():
            return
        # Text has no curve, but metrics.jsonl can hold it.
        texts = {name: value for name, value in values.items() if isinstance(value, str | list | dict | None)}
        numbers = as_numbers({name: value for name, value in values.items() if name not in texts})
        path = self.folder / "metrics.jsonl"
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(to_json({"step": step, "epoch": epoch, **numbers, **texts}) + "\n")
        if self.tensorboard:
            with writing(self.folder):
                for name, value in numbers.items():
                    self.tensorboard.add_scalar(name, value, step)
        if self.trackers:
            self.trackers.write(step, {"epoch": epoch, **numbers})

    def write_predictions(self, split: str, step: int, rows: list[JsonObject]) -> None:
        if not is_main():
            return
        write_lines(self.folder / "predictions" / f"{split}-step{step}.jsonl", map(to_json, rows))
        if self.tensorboard:
            stride = max(1, len(rows) // 5)
            samples = "\n".join(to_json(row, indent=2) for row in rows[::stride][:5])
            as_code = textwrap.indent(samples, "    ")
            with writing(self.folder):
                self.tensorboard.add_text(f"{split}_predictions", as_code, step)

    def sizes(self) -> dict[str, int]:
        """How long each file is now. A checkpoint keeps this, so that resuming can cut what came later."""
        if self.tensorboard:
            with writing(self.folder):
                self.tensorboard.flush()
        return {path.name: path.stat().st_size for path in _log_files(self.folder)}

    def close(self, failed: bool) -> None:
        with self._cleanup:
            if self.trackers:
                self.trackers.close(failed)
            if self.tensorboard:
                with contextlib.suppress(OSError):  # all that counts was flushed at the last checkpoint
                    self.tensorboard.close()


def rewind_logs(folder: Path, source: Path, sizes: dict[str, int]) -> None:
    """Leave in `folder` the logs of the folder `source`, which may be the same, as they were at `sizes`."""
    for path in _log_files(source):
        size = min(sizes.get(path.name, 0), path.stat().st_size)
        if source == folder and size:
            os.truncate(path, size)
        elif source == folder:
            path.unlink()
        elif size:
            with path.open("rb") as original, atomic_write(folder / path.name) as copy:
                copy.write(original.read(size))
