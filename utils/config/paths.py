"""Reading and setting a config's values by dotted path, such as optimizer.args.lr."""

import json

from utils.errors import ConfigError
from utils.types import Config, Json, JsonObject


def value_at(config: Config, path: str) -> Json:
    """None if there is nothing at that dotted path."""
    value: Json = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def args_of(config: Config, key: str) -> JsonObject:
    """Return the `args` under a top-level key, of a config that may not have been checked."""
    args = value_at(config, f"{key}.args")
    return args if isinstance(args, dict) else {}


def real_key(key: str) -> str:
    """`arch` is another name for `model`."""
    return "model" if key == "arch" else key


def set_value(config: Config, path: str, value: Json) -> None:
    """Set the value at a dotted path (or one with semicolons), making the objects on the way."""
    first, *others = path.split(";" if ";" in path else ".")
    node: Json = config
    key: Json = real_key(first)
    for name in others:
        child = node[key] if isinstance(node, list) else node.get(key)
        if child is None:
            child = {}
        elif isinstance(child, str) and name == "args":  # a bare name is short for {"type": name}
            child = {"type": child}
        node[key] = child

        is_index = isinstance(child, list) and name.isdecimal() and int(name) < len(child)
        if not is_index and not isinstance(child, dict):
            raise ConfigError(f"Cannot set {path}: {key} is {json.dumps(child)}.")
        node, key = child, int(name) if is_index else name
    node[key] = value


def differences(old: Json, new: Json, path: str = "") -> list[str]:
    """The dotted paths at which two configs differ."""
    if old == new:
        return []
    if not isinstance(old, dict) or not isinstance(new, dict):
        return [path]
    found = []
    for key in old | new:
        found += differences(old.get(key), new.get(key), f"{path}.{key}".removeprefix("."))
    return found
