"""The README.md of an exported model. It is meant to be shared, so it holds no local paths."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

from utils.checkpoint import Checkpoint
from utils.files import to_json
from utils.log import log
from utils.text_files import local_path


def what_was_tested(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"run": checkpoint.get("run", {}).get("id"), "step": checkpoint.get("step")}


def _test_scores(folder: Path, checkpoint: Checkpoint) -> tuple[str, dict[str, float]] | None:
    """What test.py left in `folder`, if it scored these very weights."""
    try:
        tested, scores = (json.loads((folder / name).read_bytes()) for name in ("tested.json", "metrics.json"))
    except (OSError, ValueError):
        log.info("The model card has no test scores. Run test.py on this checkpoint first to add them.")
        return None
    if not what_was_tested(checkpoint).items() <= tested.items():
        log.warning("The scores in %s are of another checkpoint, so the model card leaves them out.", folder)
        return None
    return tested["data"], scores


def file_names(paths: Any) -> str:
    return ", ".join(PurePath(path).name for path in list(paths)[:5]) + (" and more" if len(paths) > 5 else "")


def model_card(checkpoint: Checkpoint, tested: Path, source: str, model: Any, loader: Any) -> str:
    """`source` is what a reader will load it by: its name on the Hub, or its folder's."""
    config = checkpoint["config"]
    base = (config["model"].get("args") or {}).get("name")
    on_hub = isinstance(base, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) and not local_path(base).exists()
    header = {
        "tags": ["pytorch"],
        **getattr(model, "card_metadata", dict)(),
        **({"base_model": base} if on_hub else {}),
    }
    lines = [
        "---",
        *(f"{key}: {to_json(value)}" for key, value in header.items()),
        "---",
        "",
        f"# {config['name']}",
        "",
    ]
    data = file_names(checkpoint.get("data_files", {}).get("train", {}))
    lines.append(
        f"A {config['model']['type']}{f' that started from {base}' if on_hub else ''}, "
        f"trained for {checkpoint['step']:,} steps{f' on {data}' if data else ''}."
    )

    scores = checkpoint.get("scores", {}).items()
    validation = {name.removeprefix("val_"): value for name, value in scores if name.startswith("val_")}
    measured = checkpoint.get("scores_step") == checkpoint["step"]  # a save between validations holds older scores
    found = [("validation", validation) if measured else None, _test_scores(tested, checkpoint)]
    rows = [
        f"| {data} | {name} | {value:.4g} |"
        for data, values in filter(None, found)
        for name, value in values.items()
        if value is not None
    ]
    table = ["| Data | Score | Value |", "| --- | --- | --- |", *rows]
    lines += ["", "## Scores", "", *(table if rows else ["None were measured at this step."])]
    if usage := hasattr(loader, "usage") and loader.usage(model):
        lines += ["", "## Use", "", "```python", f"NAME = {source!r}", "", usage.strip(), "```"]
    settings = {key: config.get(key) for key in ("seed", "optimizer", "lr_scheduler", "loss")}
    settings["batch_size"] = getattr(loader, "batch_size", None)
    rows = [f"| {key} | `{to_json(value)}` |" for key, value in settings.items() if value is not None]
    return "\n".join([*lines, "", "## Training", "", "| Setting | Value |", "| --- | --- |", *rows, ""])
