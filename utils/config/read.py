"""Reading a config from a file or a dict, merging it over the one it extends, and applying overrides."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path

from utils.config.paths import real_key
from utils.config.sample import leave_sample_data
from utils.errors import ConfigError, shorten
from utils.text.files import MAX_RECORD, local_path
from utils.text.json_text import explain_json_error, parse_json
from utils.types import Config, Json


def read_config(path: str | Path, children: tuple[Path, ...] = ()) -> Config:
    """Return a config file's values, merged over those that it extends. `children` are the files that extend it."""
    file = local_path(path)
    chain = " extends ".join(map(str, [*children, file]))
    if file.resolve() in [child.resolve() for child in children]:
        raise ConfigError(f"extends is circular: {chain}.")
    try:
        with file.open("rb") as opened:
            config = parse_json(opened.read(MAX_RECORD))
    except OSError as error:
        raise ConfigError(f"Cannot read {chain}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{file}, {explain_json_error(error)}") from None
    return with_parent(config, (*children, file))


def with_parent(config: Json, files: tuple[Path, ...] = ()) -> Config:
    """Merge a config over the one that it extends. `files` ends with the one that it came from, if any."""
    if not isinstance(config, dict):
        raise ConfigError(
            f"{files[-1] if files else 'config'}: a config is a JSON object, not {shorten(repr(config))}."
        )
    if "arch" in config and "model" in config:
        raise ConfigError("arch is another name for model: keep one of them.")
    config = {real_key(key): value for key, value in config.items()}

    name = config.pop("extends", None)
    if name is None:
        return config
    if not isinstance(name, str):
        raise ConfigError(f"extends must be the path of one config file, not {json.dumps(name)}.")

    # It is relative to the file that names it, or failing that to the working folder.
    parent = local_path(name)
    if files and ((files[-1].parent / parent).exists() or not parent.exists()):
        parent = files[-1].parent / parent

    inherited = read_config(parent, files)
    merged = merge(inherited, config)
    leave_sample_data(merged, inherited, config)
    return merged


def as_json(value: object, path: str) -> Json:
    """A value from Python as the JSON data that a file would give. Tuples, paths and NumPy's types are welcome."""

    def convert(item: object) -> object:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist") and not callable(item):
            return item.tolist()
        raise TypeError(f"{item!r} is not JSON data")

    try:
        return json.loads(json.dumps(value, default=convert))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{path}: {error}. Give a class or function by its name, and list it in extra.") from None


def merge(under: Config, over: Config) -> Config:
    """Objects merge key by key, except that the args of a new type replace those of the old one."""
    merged = copy.deepcopy(under)
    has_new_type = "type" in over and over["type"] != under.get("type")
    if has_new_type and "args" in over:
        merged.pop("args", None)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merge(merged[key], value)
        else:
            merged[key] = copy.deepcopy(value)
    return merged


def parse_override(text: str) -> tuple[str, Json]:
    """The path and value of one --set KEY=VALUE. A value that is not JSON is text."""
    path, equals, value = text.partition("=")
    path = path.strip()
    if not equals or not all(path.split(".")):
        raise ConfigError(f"--set {text}: write it as KEY=VALUE, such as --set trainer.epochs=3.")
    try:
        return path, parse_json(value)
    except ValueError:
        return path, value
