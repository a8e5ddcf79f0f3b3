"""Reading checkpoints of earlier format versions. The file itself is never changed."""

from utils.types import Checkpoint, State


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
    progress["best_in_training"] = progress.get("best")
    progress["bad_validations"] = progress.pop("stale", 0)
    # Version 1 stepped a per-epoch scheduler after validating, so a run that stopped before that still owes the step.
    checkpoint["lr_scheduler"]["owes_epoch_step"] = not progress["validated"]


def _held_out_in_version_1(checkpoint: Checkpoint) -> State | None:
    """It did not record the rows, but its config says how to draw them again."""
    config = checkpoint["config"]
    args = (config.get("data_loader") or {}).get("args") or {}
    if "valid" in checkpoint.get("data_files", {}) or not args.get("validation_split", "the loader's default"):
        return None
    seed = args.get("seed")
    if seed is None:
        seed = config.get("seed", 42)
    return {"format_1": {"seed": seed, "amount": args.get("validation_split")}}
