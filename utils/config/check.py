"""Checking a config against the schema, and which of its keys may change once there is a checkpoint."""

import contextlib
import copy
import re
from collections.abc import Mapping, Sequence

from utils.addresses import without_secrets
from utils.config.paths import args_of, differences, set_value, value_at
from utils.config.read import as_json
from utils.config.sample import leave_sample_data
from utils.config.schema import SECTIONS, SPLITS, MetricSection, TopLevel, TrainerSettings
from utils.errors import ConfigError, format_names, suggest
from utils.options import has_option, load_option
from utils.types import Config, Json, JsonObject
from utils.validation import check_finite, check_section, validate

_TOP_LEVEL = TopLevel.__annotations__
_TRAINER = TrainerSettings.__annotations__

_CHANGEABLE_ON_RESUME = re.compile(
    r"trainer\.(?!monitor$|type$|teacher$|teacher\.).*|trainer\.teacher\.(checkpoint|name|weight|temperature)"
    r"|n_gpu|optimizer\.args\.lr|test_metrics|data_loader\.data_files.*"
    r"|data_loader\.args\.(data_dir|sha256.*|encoding|num_workers|eval_batch_size|eval_max_tokens|score_trained_rows"
    r"|format|delimiter|quoting|quote|sheet|skip_rows|skip_empty)"  # which only say how to read the rows
)
_FIXED_BY_WEIGHTS = r"model\.(type|args\.(name|architecture.*|keep_layers.*))|tokenizer.*"


def check_config(config: Config) -> Config:
    """Return the config with its values checked and the top-level defaults filled in. `args` wait for their type."""
    for key, value in config.items():
        check_finite(value, key)
    checked = vars(TopLevel()) | _validated(config, _TOP_LEVEL)
    checked["data_loader"] = without_secrets(checked["data_loader"], keep_prose=True)
    for key, section in SECTIONS.items():
        checked[key] = check_section(checked[key], section, key)
    checked["trainer"] = _validated(checked["trainer"], _TRAINER, "trainer.")
    TrainerSettings.from_section(checked["trainer"])  # which checks the keys against each other

    for key in ("metrics", "test_metrics"):
        checked[key] = [
            check_section(entry, MetricSection, f"{key}.{index}") for index, entry in enumerate(checked[key] or [])
        ]
    for split in (value_at(checked, "data_loader.data_files") or {}).keys() - SPLITS:
        raise ConfigError(f"data_loader.data_files.{split}: unknown split. {suggest(split, SPLITS)}")
    check_folder_name(checked["name"], "name")
    return checked


def _validated(section: JsonObject, hints: Mapping[str, object], prefix: str = "") -> JsonObject:
    """Return a section in which the user may add keys, with ours checked."""
    return {key: validate(value, hints.get(key, object), prefix + key) for key, value in section.items()}


def check_folder_name(name: str, path: str) -> None:
    if not name.strip(". ") or re.search(r"[/\\\0]", name):
        raise ConfigError(f"{path}: {name!r} becomes the name of one folder, so it cannot be empty or a path.")


def _trains_part(config: Config) -> bool:
    args = args_of(config, "model")
    return args.get("lora") is not None or bool(args.get("freeze"))


def _moves_base(path: str, saved: Config) -> bool:
    """Such a checkpoint lacks the weights of its base, which may be elsewhere now. Their checksums are checked."""
    return path == "model.args.name" and _trains_part(saved)


def check_resume_changes(saved: Config, config: Config) -> list[str]:
    """The paths that differ from the checkpoint's config, if a running experiment can take them all."""
    changed = differences(saved, config)
    ours = [path for path in changed if path.split(".")[0] in _TOP_LEVEL]
    fixed = [path for path in ours if not _CHANGEABLE_ON_RESUME.fullmatch(path) and not _moves_base(path, saved)]
    if fixed:
        raise ConfigError(
            f"{format_names(fixed)} cannot change on resume. "
            "To start a new run from these weights, use: python train.py -c CONFIG --init CHECKPOINT"
        )
    return changed


def check_inference_changes(saved: Config, config: Config, loader_args: Sequence[str] = ()) -> None:
    """Refuse changes to what the weights depend on. `loader_args` are the loader's `fixed_by_weights`."""
    patterns = [_FIXED_BY_WEIGHTS, *(rf"data_loader\.args\.{name}" for name in loader_args)]
    if _trains_part(saved):
        patterns.append(r"model\.args\.(lora.*|freeze|dtype|quantize)")
    changed = [path for path in differences(saved, config) if not _moves_base(path, saved)]
    if fixed := [path for path in changed if re.fullmatch("|".join(patterns), path)]:
        raise ConfigError(f"{format_names(fixed)} cannot change: the checkpoint's weights depend on it.")


def changed_config(config: Config, changes: Mapping[str, object], saved: Mapping[str, Json] = {}) -> Config:
    """Return a checked copy of `config`, with `changes`, which map dotted paths to values as --set does.

    `saved` is the config of the checkpoint, if there is one. The keys that it has stay welcome.
    """
    changed = copy.deepcopy(config)
    for path, value in changes.items():
        set_value(changed, path, as_json(value, path))
    if not saved:
        leave_sample_data(changed, config, given_settings({}, changes))

    if has_option("statistics"):
        load_option("statistics").check_own_keys(changed, saved)
    for key in changed.keys() - {*saved, *_TOP_LEVEL, *config, *changes}:  # as with --set data.args.batch_size=1
        raise ConfigError(f"--set: the config has no top-level key {key}. {suggest(key, _TOP_LEVEL)}")
    return check_config(changed)


def given_settings(config: Config, changes: Mapping[str, object]) -> Config:
    """Return what the user's own command sets, as one config."""
    given = copy.deepcopy(config)
    for path, value in changes.items():
        with contextlib.suppress(ConfigError):  # a path that makes sense only in the whole config
            set_value(given, path, as_json(value, path))
    return given
