"""Reading checkpoints of earlier format versions. The file itself is never changed."""

from utils.types import Checkpoint


def migrate(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with today's keys. Its `format_version` stays that of the file."""
    if checkpoint["format_version"] < 2:
        _from_version_1(checkpoint)
    return checkpoint


def _from_version_1(checkpoint: Checkpoint) -> None:
    checkpoint["stateful"] = {}
    checkpoint["loss"] = {"whole_batch": None, "state": None}
    progress = checkpoint.get("progress")
    if not isinstance(progress, dict) or not isinstance(checkpoint.get("lr_scheduler"), dict):
        return
    checkpoint["parameters"] = {"requires_grad": {}, "added_groups": []}
    progress["validated"] = progress.pop("settled", True)
    progress["bad_validations"] = progress.pop("stale", 0)
    # Version 1 stepped a per-epoch scheduler after validating, so a run that stopped before that still owes the step.
    checkpoint["lr_scheduler"]["owes_epoch_step"] = not progress["validated"]
