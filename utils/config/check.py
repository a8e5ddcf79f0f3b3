"""Checking a config against the schema, and which of its keys may change once there is a checkpoint."""

import contextlib
import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from utils.addresses import without_secrets
from utils.config.paths import args_of, differences, set_value, value_at
from utils.config.read import as_json
from utils.config.sample import leave_sample_data
from utils.config.schema import SECTIONS, SPLITS, MetricSection, TopLevel, TrainerSettings
from utils.errors import ConfigError, format_names, nearest, suggest
from utils.types import Config, Json, JsonObject
from utils.validation import check_finite, check_section, validate

_TOP_LEVEL = TopLevel.__annotations__
_TRAINER = TrainerSettings.__annotations__

# Where each setting belongs here, with the names that people bring from other trainers.
_OTHER_NAMES = {
    "optimizer": "optim",
    "optimizer.args.lr": "lr|learning[-_]?[rR]ate",
    "optimizer.args": "adam_.*",
    "optimizer.weight_decay": "weight_decay",
    "lr_scheduler": "scheduler|lr_scheduler_type",
    "lr_scheduler.args.warmup": "(num_)?warmup(_steps|_ratio)?",
    "loss": "criterion",
    "loss.args.label_smoothing": "label_smoothing(_factor)?",
    "model.args.name": "(pretrained_)?model_(name|id)(_or_path)?",
    "model.args.lora": "(use_)?lora(_r|_rank|_alpha|_config)?|peft(_config)?",
    "model.args.architecture": r"(\w+_)?dropout(_prob|_rate)?",
    "data_loader.args.batch_size": "(per_device_)?(train_)?batch_size",
    "data_loader.args.eval_batch_size": "(per_device_)?eval_batch_size",
    "data_loader.args.max_length": "max_(seq_)?len(gth)?",
    "data_loader.args.num_workers": "(dataloader_)?num_workers",
    "data_loader.args": r"data_dir|validation_split|\w+_column",
    "data_loader.data_files": "data_files|(train|validation|test)_file",
    "trainer.epochs": "(n|num|max)_(train_)?epochs",
    "trainer": "train(ing)?_(args|arguments)",
    "trainer.max_steps": "(num|total|train)_(train(ing)?_)?steps|max_iters",
    "trainer.early_stop": "early_stopping(_patience)?|patience",
    "trainer.micro_batch_size": "gradient_accumulation_steps|accumulate_grad_batches",
    "trainer.max_grad_norm": "gradient_clip_val|grad_clip",
    "trainer.precision": "bf16|fp32",
    "trainer.eval_every": "eval_steps|eval(uation)?_strategy",
    "trainer.save_every": "save_steps|save_strategy",
    "trainer.log_every": "logging_steps",
    "trainer.keep_checkpoints": "save_total_limit",
    "trainer.save_dir": "output_dir",
    "trainer.monitor": "metric_for_best_model|greater_is_better|load_best_model_at_end",
    "that key in a config file": "extends",
}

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


def _check_own_keys(keys: set[str], ours: Collection[str], elsewhere: dict[str, str], prefix: str = "") -> None:
    """Refuse a key that is one of ours misspelt, or that belongs in another place, unless the user's code reads it."""
    for key in sorted(keys.difference(ours)):
        known = [place for place, names in _OTHER_NAMES.items() if re.fullmatch(names, key)]
        match = next(iter(known), None) or _misspelt(key, ours) or elsewhere.get(nearest(key, elsewhere, 0.85) or "")
        if match and not _is_read(key, prefix):
            raise ConfigError(f"{prefix}{key}: unknown key. Did you mean {match!r}? If it is your own, rename it.")


def _is_read(key: str, prefix: str) -> bool:
    """Return whether the project's code looks the key up, as in config["trainer"].get("name")."""
    project = Path(__file__).parents[2]
    files = [file for pattern in ("*.py", "trainer/*.py", "recipes/*/*.py") for file in project.glob(pattern)]
    section = r"\[.trainer.\]" if prefix else ""
    lookup = rf"""config{section}(\[|\.get\()["']{re.escape(key)}["']"""
    return any(re.search(lookup, re.sub("(?m)#.*", "", file.read_text(encoding="utf-8"))) for file in files)


def _misspelt(key: str, names: Iterable[str]) -> str | None:
    """epoch, sead and optimiser are misspellings. optimizer_d, model2, ema_every and notes are the user's own."""
    match = nearest(key, [name for name in names if abs(len(name) - len(key)) <= 2], 0.75 if len(key) < 7 else 0.85)
    return None if not match or re.search(rf"^{match}[_\d]|_{match}$", key) else match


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
        patterns.append(r"model\.args\.(lora.*|freeze|dtype)")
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

    own_keys = changed.keys() - saved.keys()
    places = {name: f"{section}.args.{name}" for section in SECTIONS for name in args_of(changed, section)}
    _check_own_keys(own_keys, _TOP_LEVEL, places | {key: f"trainer.{key}" for key in _TRAINER})
    for key in own_keys - {*_TOP_LEVEL, *config, *changes}:  # as with --set data.args.batch_size=1
        raise ConfigError(f"--set: the config has no top-level key {key}. {suggest(key, _TOP_LEVEL)}")
    changed = check_config(changed)
    _check_own_keys(
        changed["trainer"].keys() - saved.get("trainer", {}),
        _TRAINER,
        places | {"seed": "seed", "n_gpu": "n_gpu"},
        "trainer.",
    )
    return changed


def given_settings(config: Config, changes: Mapping[str, object]) -> Config:
    """Return what the user's own command sets, as one config."""
    given = copy.deepcopy(config)
    for path, value in changes.items():
        with contextlib.suppress(ConfigError):  # a path that makes sense only in the whole config
            set_value(given, path, as_json(value, path))
    return given
