"""What `train` returns."""

from dataclasses import dataclass
from pathlib import Path

from utils.run.checkpoint import peek
from utils.run.folder import RunFolder


@dataclass(frozen=True)
class TrainResult:
    folder: Path  # the run folder
    best: Path  # its best checkpoint, or its last if nothing was monitored
    scores: dict[str, float]  # that checkpoint's validation scores, such as val_loss


def read_result(run: RunFolder, resumed_from: Path | None) -> TrainResult:
    for path in [run.best, *run.checkpoints(), resumed_from]:
        if path and (checkpoint := peek(path)):
            scores = {name: value for name, value in checkpoint["scores"].items() if name.startswith("val_")}
            return TrainResult(path.parent, path, scores)
    raise FileNotFoundError(f"{run.path} has no checkpoint.")
