"""Reading a config from a file or a dict, merging it over the one it extends, and applying overrides."""

import copy
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from utils.config.sample import leave_sample_data
from utils.errors import ConfigError, DataError
from utils.text_files import MAX_NESTING, MAX_RECORD, TextFile, local_path
from utils.types import Config, Json, JsonObject

# What people write in JSON by habit, known by the character at which the parser stops.
_HINTS = {
    "/#": "JSON has no comments. Remove it, or put notes under a top-level key",
    "'“”": 'JSON needs straight double quotes (")',
}


def read_config(path: str | Path, children: tuple[Path, ...] = ()) -> Config:
    """`children` are the files that extend this one, which is how a circle is noticed."""
    file = local_path(path)
    if file.resolve() in [child.resolve() for child in children]:
        circle = " -> ".join(map(str, [*children, file]))
        raise ConfigError(f"{children[-1]}: extends is circular: {circle}.")
    try:
        text = _read_text(file)
    except DataError as error:
        if children:
            raise ConfigError(f"{children[-1]}: extends: {error}") from None
        raise ConfigError(str(error)) from None
    config = parse_json(text, str(file))
    if not isinstance(config, dict):
        raise ConfigError(f"{file}: a config is a JSON object, starting with {{.")
    return _extend(config, (*children, file))


def config_from_dict(values: Mapping[str, object]) -> Config:
    """A copy as JSON data, merged over the file that it extends, if any."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"A config is a dict, not a {type(values).__name__}.")
    return _extend(as_json(values, "config"), ())


def _read_text(file: Path) -> str:
    text = ""
    for chunk in TextFile(file, remedy="").chunks():
        text += chunk
        if len(text) > MAX_RECORD:
            raise ConfigError(f"{file} is too large to be a config.")
    return text


def _extend(config: Config, files: tuple[Path, ...]) -> Config:
    """`files` ends with the one that `config` came from, and is empty for a dict."""
    config = with_model_key(config)
    name = config.pop("extends", None)
    if name is None:
        return config
    if not isinstance(name, str):
        raise ConfigError(f"extends must be the path of one config file, not {json.dumps(name)}.")
    # It is relative to the file that names it, or failing that to the working folder.
    parent = local_path(name)
    if files:
        beside = files[-1].parent / parent
        if beside.exists() or not parent.exists():
            parent = beside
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


def parse_json(text: str, source: str) -> Json:
    """json.loads, with errors that name their place. It also refuses a repeated key."""
    too_deep = f"{source}: nested more than {MAX_NESTING} levels deep."
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{source}, {_explain(error)}.") from None
    except _RepeatedKey as repeated:
        place = _place(text, _find_repeat(text, repeated.key))
        raise ConfigError(f'{source}, {place}: the key "{repeated.key}" is repeated. Keep one.') from None
    except RecursionError:
        raise ConfigError(too_deep) from None
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None
    if _is_deeper_than(value, MAX_NESTING):
        raise ConfigError(too_deep)
    return value


class _RepeatedKey(Exception):
    def __init__(self, key: str) -> None:
        self.key = key


def _without_repeats(pairs: list[tuple[str, Json]]) -> JsonObject:
    values: JsonObject = {}
    for key, value in pairs:
        if key in values:
            raise _RepeatedKey(key)
        values[key] = value
    return values


def _find_repeat(text: str, key: str) -> int:
    """json does not say where a key stands. The repeat is the last use of it that, renamed, ends the complaint."""
    starts = [match.start() for match in re.finditer(rf'"{re.escape(key)}"\s*:', text)]
    for start in reversed(starts):
        try:
            json.loads(f'{text[:start]}"~{text[start + 1 :]}', object_pairs_hook=_without_repeats)
        except (_RepeatedKey, ValueError) as error:
            if getattr(error, "key", None) == key:
                continue
        return start
    return max(starts, default=0)


def _place(text: str, position: int) -> str:
    error = json.JSONDecodeError("", text, position)
    return f"line {error.lineno}, column {error.colno}"


def _explain(error: json.JSONDecodeError) -> str:
    problem = f"broken JSON: {error.msg}"
    character = error.doc[error.pos : error.pos + 1]
    before = error.doc[: error.pos].rstrip()
    for characters, hint in _HINTS.items():
        if character and character in characters:
            problem = hint
    if not error.doc.strip():
        problem = "the file is empty"
    elif character in ("]", "}") and before.endswith(","):
        return f"{_place(error.doc, len(before) - 1)}: a trailing comma, which JSON does not allow"
    return f"{_place(error.doc, error.pos)}: {problem}"


def _is_deeper_than(value: Json, levels: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return False
    return levels == 0 or any(_is_deeper_than(item, levels - 1) for item in value)


def real_key(key: str) -> str:
    """`arch` is another name for `model`."""
    if key == "arch":
        return "model"
    return key


def with_model_key(config: Config) -> Config:
    if "arch" in config and "model" in config:
        raise ConfigError("arch is another name for model: keep one of them.")
    return {real_key(key): value for key, value in config.items()}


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
        return path, parse_json(value, "")
    except ConfigError:
        return path, value


def set_value(config: Config, path: str, value: Json) -> None:
    """Set the value at a dotted path (or one with semicolons), making the objects on the way."""
    keys = path.split(".")
    if ";" in path:
        keys = path.split(";")
    keys[0] = real_key(keys[0])
    node: Json = config
    for depth, name in enumerate(keys):
        key: str | int = name
        if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
            key = int(name)
            child = node[key]
        elif isinstance(node, dict):
            child = node.get(key)
        else:
            raise ConfigError(f"Cannot set {path}: {'.'.join(keys[:depth])} is {json.dumps(node)}.")
        if depth == len(keys) - 1:
            child = value
        elif child is None:
            child = {}
        elif isinstance(child, str) and keys[depth + 1] == "args":  # a bare name is short for {"type": name}
            child = {"type": child}
        node[key] = child
        node = child


def value_at(config: Config, path: str) -> Json:
    """None if there is nothing at that dotted path."""
    value: Json = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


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
