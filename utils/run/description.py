"""What a checkpoint says about its model and data, so that both can be rebuilt from it alone."""

from pathlib import Path
from typing import Protocol

from torch import nn

from utils.config.builder import describe
from utils.config.weights import frozen_names
from utils.errors import listing
from utils.log import log
from utils.pretrained import tokenizer_to_data
from utils.types import Checkpoint


class ReadsFiles(Protocol):
    def fingerprints(self) -> dict[str, dict[str, str]]:
        """The sha256 of each file of each split."""


def warn_about_changed_data(loader: ReadsFiles, checkpoint: Checkpoint | None, consequence: str) -> None:
    if not checkpoint:
        return
    for split, before in checkpoint.get("data_files", {}).items():
        now = loader.fingerprints().get(split, {})
        if list(now.values()) == list(before.values()):
            continue
        changed = [name for name, digest in now.items() if digest not in before.values()]
        paths = map(Path, changed or before)  # with no new content, a file is gone or the order is another
        log.warning(f"The {split} data changed since the checkpoint: {listing(paths)}. {consequence}")


def describe_run(model: nn.Module, loader: ReadsFiles | None, earlier: Checkpoint | None) -> Checkpoint:
    tokenizer = getattr(loader, "tokenizer", None) or getattr(model, "tokenizer", None)
    description: Checkpoint = {
        "model": describe(model),
        "data_loader": describe(loader),
        "tokenizer": tokenizer_to_data(tokenizer),
        "data_files": {},
        "held_out": getattr(loader, "held_out_record", None),
        "frozen": frozen_names(model),
    }
    if loader is not None:
        consequence = "The run goes on with it as it is now, and will not match an unbroken one. --init starts afresh."
        warn_about_changed_data(loader, earlier, consequence)
        description["data_files"] = loader.fingerprints()
    return description


def validates_on_other_data(now: Checkpoint, earlier: Checkpoint | None) -> bool:
    """Whether the run that `now` describes has other validation rows than it had at `earlier`."""
    if not earlier:
        return False
    digests = [list(run.get("data_files", {}).get("valid", {}).values()) for run in (now, earlier)]
    sizes = {now.get("validation_size"), earlier.get("validation_size")} - {None}  # format 1 has none
    return digests[0] != digests[1] or len(sizes) > 1
