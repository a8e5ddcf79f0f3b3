"""The README.md of an exported model. It is meant to be shared, so it holds no local paths."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

from utils.config.read import Config
from utils.files import to_json
from utils.log import log
from utils.run.checkpoint import Checkpoint

_NO_EFFECT = re.compile(r"data_dir|sha256|encoding|skip_rows|num_workers|eval_.*")


def what_was_tested(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    """The weights, and the settings that decide what they predict."""
    args = config["data_loader"].get("args") or {}
    return {
        "run": checkpoint.get("run", {}).get("id"),
        "step": checkpoint.get("step"),
        "model": config["model"],
        "data_loader": {key: value for key, value in args.items() if not _NO_EFFECT.fullmatch(key)},
    }


def _test_scores(folder: Path, wanted: dict[str, Any]) -> tuple[str, dict[str, float]] | None:
    """What test.py left in `folder`, if it scored this very model."""
    try:
        tested, scores = (json.loads((folder / name).read_bytes()) for name in ("tested.json", "metrics.json"))
    except (OSError, ValueError):
        log.info("The model card has no test scores. Run test.py on this checkpoint first to add them.")
        return None
    if any(tested.get(key) != value for key, value in wanted.items()):
        log.warning("The scores in %s are of another step or other settings, so the card leaves them out.", folder)
        return None
    return tested["data"], scores


def file_names(paths: Collection[str]) -> str:
    return ", ".join(PurePath(path).name for path in list(paths)[:5]) + (" and more" if len(paths) > 5 else "")


def model_card(checkpoint: Checkpoint, config: Config, tested: Path, source: str, model: Any, loader: Any) -> str:
    """`source` is what a reader will load it by: its name on the Hub, or its folder's."""
    base, data = checkpoint.get("base_model"), file_names(checkpoint.get("data_files", {}).get("train", {}))
    header = {"tags": ["pytorch"], **getattr(model, "card_metadata", dict)(), "base_model": base}
    lines = ["---", *(f"{key}: {to_json(value)}" for key, value in header.items() if value), "---", ""]
    origin = f"A {config['model']['type']}{f' that started from {base}' if base else ''}"
    lines += [
        f"# {config['name']}",
        "",
        f"{origin}, trained for {checkpoint['step']:,} steps{f' on {data}' * bool(data)}.",
    ]

    scores, exported = checkpoint.get("scores", {}).items(), what_was_tested(checkpoint, config)
    validation = {name.removeprefix("val_"): value for name, value in scores if name.startswith("val_")}
    current = checkpoint.get("scores_step") == checkpoint["step"]  # a save between validations holds older scores
    unchanged = exported == what_was_tested(checkpoint, checkpoint["config"])
    found = [("validation", validation) if current and unchanged else None, _test_scores(tested, exported)]
    rows = [
        f"| {data} | {name} | {value:.4g} |"
        for data, values in filter(None, found)
        for name, value in values.items()
        if value is not None and math.isfinite(value)
    ]
    table = ["| Data | Score | Value |", "| --- | --- | --- |", *rows]
    lines += ["", "## Scores", "", *(table if rows else ["None were measured at this step, with these settings."])]
    if usage := hasattr(loader, "usage") and loader.usage(model):
        lines += ["", "## Use", "", "```python", f"NAME = {source!r}", "", usage.strip(), "```"]
    settings = {key: config.get(key) for key in ("seed", "optimizer", "lr_scheduler", "loss")}
    settings |= {key: getattr(loader, key, None) for key in ("batch_size", *getattr(loader, "decides", ()))}
    rows = [f"| {key} | `{to_json(value)}` |" for key, value in settings.items() if value is not None]
    return "\n".join([*lines, "", "## Training", "", "| Setting | Value |", "| --- | --- |", *rows, ""])
