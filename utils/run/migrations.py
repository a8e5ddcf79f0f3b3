"""Reading checkpoints of earlier format versions. The file itself is never changed."""

from collections.abc import Sequence

from utils.config.paths import args_of
from utils.types import Checkpoint, Config, State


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


def note_changed_settings(checkpoint: Checkpoint, config: Config, row_settings: Sequence[str]) -> State | None:
    """Return the record of held-out rows. Format 1 draws them again, so note the settings that now give other rows."""
    record = checkpoint.get("held_out")
    if not record or "format_1" not in record:
        return record
    before = args_of(checkpoint["config"], "data_loader")
    now = args_of(config, "data_loader")
    names = [*(name for name in before | now if name.endswith("_column")), *row_settings]
    if record["format_1"]["amount"] is None:  # the loader's default, which may have been to hold out nothing
        names.append("validation_split")
    return {"format_1": record["format_1"] | {"changed": [name for name in names if before.get(name) != now.get(name)]}}
