"""What a checkpoint says about its model and data, so that both can be rebuilt from it alone."""

import json
from pathlib import Path
from typing import Any

from utils.errors import ConfigError, listing
from utils.log import log
from utils.pretrained import tokenizer_to_data
from utils.run.checkpoint import Checkpoint


def describe(thing: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(thing.describe() if hasattr(thing, "describe") else {}))
    except TypeError as error:
        raise ConfigError(f"{type(thing).__name__}.describe() must return JSON data: {error}.") from None


def warn_about_changed_data(loader: Any, checkpoint: Checkpoint | None, consequence: str) -> None:
    for split, before in (checkpoint or {}).get("data_files", {}).items():
        now = loader.fingerprints().get(split, {})
        if list(now.values()) != list(before.values()):
            changed = [name for name, digest in now.items() if digest not in before.values()] or list(before)
            log.warning(f"The {split} data changed since the checkpoint: {listing(map(Path, changed))}. {consequence}")


def describe_run(model: Any, loader: Any, earlier: Checkpoint | None) -> Checkpoint:
    consequence = "The run goes on with it as it is now, and will not match an unbroken one. --init starts afresh."
    warn_about_changed_data(loader, earlier, consequence)
    tokenizer = getattr(loader, "tokenizer", None) or getattr(model, "tokenizer", None)
    return {
        "model": describe(model),
        "data_loader": describe(loader),
        "tokenizer": tokenizer_to_data(tokenizer),
        "data_files": loader.fingerprints() if loader is not None else {},
    }
