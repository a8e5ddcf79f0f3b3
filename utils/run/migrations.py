"""Reading checkpoints of earlier format versions. The file itself is never changed."""

import re

from utils.config.paths import args_of, differences
from utils.types import Checkpoint, Config, State

_SAME_ROWS = (
    r"data_dir|sha256.*|encoding|num_workers|top_k|score_trained_rows|(split_)?seed|(eval_)?(batch_size|max_tokens)"
)


def migrate(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with today's keys. Its `format_version` stays that of the file."""
    if checkpoint["format_version"] < 2:
        _from_version_1(checkpoint)
    return checkpoint


def _from_version_1(checkpoint: Checkpoint) -> None:
    checkpoint["stateful"] = {}
    checkpoint["loss"] = {"whole_batch": None, "state": None}
    checkpoint["frozen"] = None
    checkpoint["held_out"] = _held_out_in_version_1(checkpoint)
    progress = checkpoint.get("progress")
    if not isinstance(progress, dict) or not isinstance(checkpoint.get("lr_scheduler"), dict):
        return
    checkpoint["parameters"] = {"requires_grad": {}, "added_groups": []}
    progress["validated"] = progress.pop("settled", True)
    progress["bad_validations"] = progress.pop("stale", 0)
    # Version 1 stepped a per-epoch scheduler after validating, so a run that stopped before that still owes the step.
    checkpoint["lr_scheduler"]["owes_epoch_step"] = not progress["validated"]


def _held_out_in_version_1(checkpoint: Checkpoint) -> State | None:
    """It did not record the rows, but its config says how to draw them again."""
    config = checkpoint["config"]
    args = args_of(config, "data_loader")
    files = checkpoint.get("data_files", {})
    # A loader of the user's may hold rows out by default. Those that read files do not.
    by_default = "validation_split" not in args and not files
    if "valid" in files or not (args.get("validation_split") or by_default):
        return None
    seed = args.get("seed")
    if seed is None:
        seed = config.get("seed", 42)
    return {"format_1": {"seed": seed, "amount": args.get("validation_split")}}


def note_changed_settings(checkpoint: Checkpoint, config: Config) -> None:
    """Format 1 draws its held-out rows again, so note each changed setting of the loader that may give other rows."""
    if drawn := (checkpoint.get("held_out") or {}).get("format_1"):
        changed = differences(args_of(checkpoint["config"], "data_loader"), args_of(config, "data_loader"))
        harmless = f"{_SAME_ROWS}|validation_split" if drawn["amount"] else _SAME_ROWS  # a known amount stays as it was
        drawn["changed"] = [name for name in changed if not re.fullmatch(harmless, name)]
