"""What a checkpoint says about its model and data, so that both can be rebuilt from it alone."""

import json
from typing import Any

from utils.checkpoint import Checkpoint
from utils.errors import ConfigError, listing
from utils.log import log
from utils.pretrained import tokenizer_to_data


def describe(thing: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(thing.describe() if hasattr(thing, "describe") else {}))
    except TypeError as error:
        raise ConfigError(f"{type(thing).__name__}.describe() must return JSON data: {error}.") from None


def describe_run(model: Any, loader: Any, earlier: Checkpoint | None) -> Checkpoint:
    """Also warns of data files that differ from those of the `earlier` checkpoint."""
    files = loader.fingerprints() if loader is not None else {}
    for split, before in (earlier or {}).get("data_files", {}).items():
        now = files.get(split, {})
        if list(now.values()) != list(before.values()):
            changed = [name for name, digest in now.items() if digest not in before.values()] or list(before)
            log.warning(
                f"The {split} data changed since the checkpoint: {listing(changed)}. The run goes on with the data "
                "as it is now, so it will not match an uninterrupted one. For a clean start, use --init."
            )
    tokenizer = getattr(loader, "tokenizer", None) or getattr(model, "tokenizer", None)
    return {
        "model": describe(model),
        "data_loader": describe(loader),
        "tokenizer": tokenizer_to_data(tokenizer),
        "data_files": files,
    }
