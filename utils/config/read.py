"""Reading a config file, merging it over the one it extends, and applying overrides."""

import copy
import json
import re
from pathlib import Path
from typing import Any

from utils.errors import ConfigError, DataError
from utils.text_files import MAX_NESTING, MAX_RECORD, TextFile, local_path

Config = dict[str, Any]

_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"|//|/\*|[#{}\[\],:\'“”]|[^\s"#{}\[\],:/]+')


def read_config(path: str | Path, children: tuple[Path, ...] = ()) -> Config:
    file = local_path(path)
    if file.resolve() in (child.resolve() for child in children):
        raise ConfigError(f"{children[-1]}: extends is circular: {' -> '.join(map(str, (*children, file)))}.")
    try:
        text = ""
        for chunk in TextFile(file, remedy="").chunks():
            text += chunk
            if len(text) > MAX_RECORD:
                raise ConfigError(f"{file} is too large to be a config.")
    except DataError as error:
        raise ConfigError(f"{children[-1]}: extends: {error}" if children else str(error)) from None
    config = parse_json(text, str(file))
    if not isinstance(config, dict):
        raise ConfigError(f"{file}: a config is a JSON object, starting with {{.")
    config = with_model_key(config)
    parent = config.pop("extends", None)
    if parent is None:
        return config
    if not isinstance(parent, str):
        raise ConfigError(f"{file}: extends must be the path of one config file.")
    # Relative to the file that names it, or failing that to the working folder.
    beside, here = file.parent / local_path(parent), local_path(parent)
    use_here = not beside.exists() and here.exists()
    return merge(read_config(here if use_here else beside, (*children, file)), config)


def parse_json(text: str, source: str) -> Any:
    """json.loads, but naming the slips of hand-written JSON, among them the repeated keys that it accepts."""

    def fail(position: int, problem: str) -> ConfigError:
        place = json.JSONDecodeError("", text, position)
        return ConfigError(f"{source}, line {place.lineno}, column {place.colno}: {problem}.")

    keys: list[set[str]] = []
    before, start = "", 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("//", "/*", "#"):
            raise fail(match.start(), "JSON has no comments. Remove it, or put notes under a top-level key")
        if token in ("'", "“", "”"):
            raise fail(match.start(), 'JSON needs straight double quotes (")')
        if token in ("{", "["):
            keys.append(set())
            if len(keys) > MAX_NESTING:
                raise fail(match.start(), f"nested more than {MAX_NESTING} levels deep")
        elif token in ("}", "]") and keys:
            keys.pop()
            if before == ",":
                raise fail(start, "a trailing comma, which JSON does not allow")
        elif token == ":" and keys and before.startswith('"'):
            if before in keys[-1]:
                raise fail(start, f"the key {before} is repeated. Keep one")
            keys[-1].add(before)
        before, start = token, match.start()
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise fail(error.pos, f"broken JSON: {error.msg}" if text.strip() else "the file is empty") from None
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None


def with_model_key(config: Config) -> Config:
    if "arch" in config and "model" in config:
        raise ConfigError("arch is another name for model: keep one of them.")
    return {"model" if key == "arch" else key: value for key, value in config.items()}


def merge(under: Config, over: Config) -> Config:
    """Objects merge key by key, except that the args of a new type replace those of the old one."""
    merged = copy.deepcopy(under)
    if "args" in over and over.get("type", under.get("type")) != under.get("type"):
        merged.pop("args", None)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else copy.deepcopy(value)
    return merged


def parse_override(text: str) -> tuple[str, Any]:
    """The path and value of one --set KEY=VALUE."""
    path, equals, value = text.partition("=")
    if not equals or not all(path.strip().split(".")):
        raise ConfigError(f"--set {text}: write it as KEY=VALUE, such as --set trainer.epochs=3.")
    try:
        return path.strip(), parse_json(value, "")
    except ConfigError:
        return path.strip(), value


def set_value(config: Config, path: str, value: Any) -> None:
    """Set the value at a dotted path (or one with semicolons), making the objects on the way."""
    keys = path.split(";" if ";" in path else ".")
    keys[0] = "model" if keys[0] == "arch" else keys[0]
    node: Any = config
    for depth, name in enumerate(keys, 1):
        key: Any = int(name) if isinstance(node, list) and name.isdecimal() and int(name) < len(node) else name
        if not isinstance(node, dict) and not isinstance(key, int):
            raise ConfigError(f"Cannot set {path}: {'.'.join(keys[: depth - 1])} is {json.dumps(node)}.")
        if depth == len(keys):
            node[key] = value
            return
        child = node[key] if isinstance(key, int) else node.get(key)
        if isinstance(child, str) and keys[depth] == "args":  # a bare name is short for {"type": name}
            child = {"type": child}
        node[key] = {} if child is None else child
        node = node[key]


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """The dotted paths at which two configs differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        prefix = f"{path}." if path else ""
        return [found for key in {**old, **new} for found in differences(old.get(key), new.get(key), prefix + key)]
    return [] if old == new else [path]
