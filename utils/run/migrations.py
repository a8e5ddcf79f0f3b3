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
    progress["bad_validations"] = progress.pop("stale", 0)
    # Version 1 stepped a per-epoch scheduler after validating, so a run that stopped before that still owes the step.
    checkpoint["lr_scheduler"]["owes_epoch_step"] = not progress["validated"]


def _held_out_in_version_1(checkpoint: Checkpoint) -> State | None:
    """It did not record the rows, but its config says how to draw them again."""
    config = checkpoint["config"]
    loader = config.get("data_loader")
    args = loader.get("args") if isinstance(loader, dict) else None
    if not isinstance(args, dict):
        args = {}
    files = checkpoint.get("data_files", {})
    # A loader of the user's may hold rows out by default. Those that read files do not.
    by_default = "validation_split" not in args and not files
    if "valid" in files or not (args.get("validation_split") or by_default):
        return None
    seed = args.get("seed")
    if seed is None:
        seed = config.get("seed", 42)
    return {"format_1": {"seed": seed, "amount": args.get("validation_split")}}
