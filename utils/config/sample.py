"""Keeping a config that names its own training file from being scored on the sample data that it inherits."""

import glob

from utils.log import log
from utils.text_files import local_path, locate
from utils.types import Config, Json, JsonObject

_SAMPLE = "sample://"


def leave_sample_data(config: Config, inherited: Config, own: Config) -> None:
    """`config` is `own` merged over `inherited`. Like --data, it drops the sample's splits and holds out a tenth."""
    files, args = _loader_entries(config)
    inherited_files, inherited_args = _loader_entries(inherited)
    own_files, own_args = _loader_entries(own)
    data_dir = str(args.get("data_dir") or ".")
    in_sample = data_dir.startswith(_SAMPLE)
    has_left_sample = str(inherited_args.get("data_dir")).startswith(_SAMPLE) and "://" not in data_dir

    # A name that is not one of the sample's, and that is here, means the file here.
    for split, patterns in own_files.items():
        if not in_sample or not all(map(_is_here, _listed(patterns) or [""])):
            continue
        if patterns in inherited_files.values():
            advice = f"For the one in this folder, write ./{patterns}"
            log.warning("data_loader.data_files.%s: %s is read from %s. %s.", split, patterns, data_dir, advice)
        else:
            files[split] = locate(patterns) if isinstance(patterns, str) else list(map(locate, patterns))

    def is_sample(patterns: Json) -> bool:
        return any(name.startswith(_SAMPLE) or (in_sample and not _stands_alone(name)) for name in _listed(patterns))

    if not own_files.get("train") or is_sample(files["train"]):
        return

    def is_left_behind(patterns: Json) -> bool:
        """A name of the sample's, which the user's own data_dir has no file for."""
        names = [name for name in _listed(patterns) if not _stands_alone(name)]
        return has_left_sample and any(not _is_here(f"{data_dir}/{name}") for name in names)

    inherited_splits = [split for split in ("valid", "test") if split in files and split not in own_files]
    dropped = [split for split in inherited_splits if is_sample(files[split]) or is_left_behind(files[split])]
    for split in dropped:
        del files[split]
    if "valid" in dropped and "validation_split" not in own_args and not args.get("validation_split"):
        config["data_loader"]["args"] = args | {"validation_split": 0.1}


def _loader_entries(config: Config) -> tuple[JsonObject, JsonObject]:
    """Its data_files and its args. The config has not been checked yet, so either may be anything."""
    loader = _as_object(config.get("data_loader"))
    return _as_object(loader.get("data_files")), _as_object(loader.get("args"))


def _as_object(value: Json) -> JsonObject:
    if isinstance(value, dict):
        return value
    return {}


def _listed(patterns: Json) -> list[str]:
    if isinstance(patterns, str):
        return [patterns]
    if isinstance(patterns, list) and all(isinstance(name, str) for name in patterns):
        return patterns
    return []


def _stands_alone(name: str) -> bool:
    return "://" in name or local_path(name).is_absolute()


def _is_here(name: str) -> bool:
    return bool(name) and "\0" not in name and (local_path(name).exists() or bool(glob.glob(str(local_path(name)))))
