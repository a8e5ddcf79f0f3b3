"""A checkpoint outside its own run folder may be anyone's. What it asks for beyond itself must be asked for again."""

import copy
import os
from pathlib import Path

from utils.config.paths import value_at
from utils.files import sha256_of
from utils.log import log
from utils.run.folder import BEST, LATEST
from utils.text.files import local_path
from utils.types import Checkpoint, Config, Json

_OUTWARD_SETTINGS = ("push_to_hub", "wandb", "mlflow", "save_dir")


def without_outward_settings(saved: Config, path: Path, given: Config) -> Config:
    """The config of an untrusted checkpoint at `path`. `given` holds what the user's command sets."""
    saved = copy.deepcopy(saved)
    settings = saved.setdefault("trainer", {})
    for key in _OUTWARD_SETTINGS:
        if key == "save_dir" and _is_link_in(settings.get(key), path):  # it can write nowhere but beside itself
            continue
        if settings.pop(key, None) not in (None, False, "saved/") and key not in (given.get("trainer") or {}):
            log.warning(
                f"{path} is not where its run was trained, so its trainer.{key} applies only if given with --set."
            )
    return saved


def _is_link_in(save_dir: Json, path: Path) -> bool:
    if not isinstance(save_dir, str) or path.name not in (LATEST, BEST) or "\0" in save_dir:
        return False
    return local_path(save_dir).resolve() == path.parent.resolve()


def untrusted_texts(checkpoint: Checkpoint, given: Config, includes_config: bool) -> set[str]:
    """Return every text in it that could be taken for a name or a path, but for those that the user has given."""
    parts = [checkpoint.get("model"), checkpoint.get("data_loader")]
    if includes_config:
        parts.append(checkpoint["config"])
    return texts_in(parts) - texts_in(given)


def texts_in(value: Json) -> set[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return {text for item in value for text in texts_in(item)}
    if isinstance(value, str):
        return {value}
    return set()


def unrecorded_test_files(checkpoint: Checkpoint) -> list[str]:
    """Return the sha256 of a moved older run's test files, if they lie beside training files that it has recorded."""
    recorded = checkpoint.get("data_files", {}).get("train", {})
    folders = {
        Path(name).parent for name in recorded if os.path.isfile(name) and sha256_of(Path(name)) == recorded[name]
    }
    names = texts_in(value_at(checkpoint["config"], "data_loader.data_files.test"))
    return [sha256_of(file) for folder in folders for name in names for file in folder.glob(Path(name).name)]
