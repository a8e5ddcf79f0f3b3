"""A config may have keys of the user's own at its top level and under `trainer`, so a wrong one would go unnoticed."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from data_loader.data_files import DataFiles, names_of
from utils.config.binding import Binding
from utils.config.paths import args_of
from utils.config.schema import SECTIONS, TopLevel, TrainerSettings
from utils.errors import ConfigError, nearest, suggest
from utils.text.files import address_of
from utils.types import Config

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


def check_own_keys(config: Config, saved: Config) -> None:
    """The keys of `saved`, a checkpoint's config, stay welcome."""
    trainer_keys = TrainerSettings.__annotations__
    places = {name: f"{section}.args.{name}" for section in SECTIONS for name in args_of(config, section)}
    in_trainer = {key: f"trainer.{key}" for key in trainer_keys}
    _check_keys(config.keys() - saved.keys(), TopLevel.__annotations__, places | in_trainer)
    if isinstance(trainer := config.get("trainer"), dict):
        at_top = {"seed": "seed", "n_gpu": "n_gpu"}
        _check_keys(trainer.keys() - saved.get("trainer", {}), trainer_keys, places | at_top, "trainer.")


def _check_keys(keys: set[str], ours: Collection[str], elsewhere: dict[str, str], prefix: str = "") -> None:
    """Refuse a key that is one of ours misspelt, or that belongs in another place, unless the user's code reads it."""
    for key in sorted(keys.difference(ours)):
        known = [place for place, names in _OTHER_NAMES.items() if re.fullmatch(names, key)]
        match = next(iter(known), None) or _misspelt(key, ours) or elsewhere.get(nearest(key, elsewhere, 0.85) or "")
        if match and not _is_read(key, prefix):
            raise ConfigError(f"{prefix}{key}: unknown key. Did you mean {match!r}? If it is your own, rename it.")


def _is_read(key: str, prefix: str) -> bool:
    """Return whether the project's code looks the key up, as in config["trainer"].get("name")."""
    project = Path(__file__).parents[3]
    files = [file for pattern in ("*.py", "trainer/*.py", "recipes/*/*.py") for file in project.glob(pattern)]
    section = r"\[.trainer.\]" if prefix else ""
    lookup = rf"""config{section}(\[|\.get\()["']{re.escape(key)}["']"""
    return any(re.search(lookup, re.sub("(?m)#.*", "", file.read_text(encoding="utf-8"))) for file in files)


def _misspelt(key: str, names: Iterable[str]) -> str | None:
    """epoch, sead and optimiser are misspellings. optimizer_d, model2, ema_every and notes are the user's own."""
    match = nearest(key, [name for name in names if abs(len(name) - len(key)) <= 2], 0.75 if len(key) < 7 else 0.85)
    return None if not match or re.search(rf"^{match}[_\d]|_{match}$", key) else match


def check_checksum_names(files: DataFiles, other_files: Sequence[str]) -> None:
    """A checksum under a misspelt name would check nothing."""
    names = [*other_files, *names_of(files.patterns.values())]
    addresses = [address_of(files.data_dir, name) for name in names]
    for key in files.sha256 or {}:
        # A glob or a folder may stand for any name.
        if not any(key in address or "*" in address or os.path.isdir(address) for address in addresses):
            raise ConfigError(f"data_loader.args.sha256: {key} is not a name in data_files. {suggest(key, names)}")


def check_passed_on(binding: Binding, error: Exception) -> None:
    """Raise a ConfigError if a parent's constructor has refused what **kwargs passed on to it."""
    match = re.search(r"(\w+)\.__init__\(\) (got|missing) .*?'(\w+)'", str(error))
    if not match or match[1] not in [parent.__name__ for parent in getattr(binding.target, "__mro__", ())]:
        return
    key = match[3]
    if match[2] == "missing":
        raise binding.missing(key) from None
    if key in binding.args:
        others = binding.signature.hints.keys() - {key}
        raise ConfigError(f"{binding.path}.args.{key}: unknown key. {suggest(key, others)}") from None
