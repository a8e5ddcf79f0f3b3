"""Which changes to a config keep a format 1 run from finding its held-out rows again."""

from utils.types import Checkpoint, Config


def with_changed_settings(checkpoint: Checkpoint | None, config: Config, loader_class: object) -> Checkpoint | None:
    """A format 1 split is drawn again, which needs the same rows. Note the settings that now give others."""
    if not checkpoint:
        return checkpoint
    record = checkpoint.get("held_out") or {}
    if "format_1" not in record:
        return checkpoint
    before = (checkpoint["config"].get("data_loader") or {}).get("args") or {}
    now = (config.get("data_loader") or {}).get("args") or {}

    names = [name for name in before | now if name.endswith("_column")]
    if hasattr(loader_class, "row_settings"):
        names += loader_class.row_settings(before)
    if record["format_1"]["amount"] is None:  # the loader's default, which may have been to hold out nothing
        names.append("validation_split")
    changed = [name for name in names if before.get(name) != now.get(name)]
    noted = checkpoint.copy()
    noted["held_out"] = {"format_1": {**record["format_1"], "changed": changed}}
    return noted
