"""The keys that a config may have, their defaults, and which of them may change on resume."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from utils.config.arguments import Amount, Count, Positive, Signature, StepsOrShare, Within, check_finite, conform
from utils.config.read import Config, differences
from utils.errors import ConfigError, listing, nearest, suggest
from utils.log import log


@dataclass(frozen=True)
class TrainerSettings:
    """The `trainer` section. docs/config.md explains each key."""

    epochs: Positive | None = None
    max_steps: Positive | None = None
    micro_batch_size: Positive | None = None
    micro_batch_tokens: Positive | None = None
    micro_batch_padding: Literal["auto"] | Count | None = "auto"
    max_grad_norm: Amount | None = None
    deterministic: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    fp16: bool = False
    strategy: Literal["auto", "ddp", "zero", "fsdp"] = "auto"
    cpu_offload: bool = False
    gradient_checkpointing: bool = False
    compile: bool = False
    eval_every: StepsOrShare | None = None
    save_every: StepsOrShare | None = None
    save_period: Count | None = 1
    test_period: Count | None = None
    save_minutes: Amount | None = 15
    keep_checkpoints: Positive | None = 2
    keep_optimizer: bool = True
    monitor: str | None = "auto"
    early_stop: int | None = None
    log_every: Count | None = 20
    save_dir: str = "saved/"
    verbosity: Literal[0, 1, 2] = 1
    tensorboard: bool = True
    wandb: bool | dict[str, Any] | None = None
    mlflow: bool | dict[str, Any] | None = None
    push_to_hub: str | Literal[False] | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.fp16:
            if self.precision not in ("auto", "fp16"):
                raise ConfigError(f"trainer.fp16 is true, but trainer.precision is {self.precision}. Keep one.")
            object.__setattr__(self, "precision", "fp16")
        for key, section in {"wandb": _Wandb, "mlflow": _Mlflow, "push_to_hub": _Push}.items():
            _check_section(getattr(self, key), section, f"trainer.{key}")
        if self.cpu_offload and self.strategy != "fsdp":
            raise ConfigError('trainer.cpu_offload needs trainer.strategy "fsdp".')
        if not re.fullmatch(r"auto|off|(min|max) +\S+", self.monitor or "off"):
            raise ConfigError(
                f'trainer.monitor: expected "off", or min or max and a name, such as "min val_loss". '
                f"Got {self.monitor!r}."
            )

    @property
    def micro_limits(self) -> tuple[int | None, int | None]:
        return self.micro_batch_size, self.micro_batch_tokens

    def total_steps(self, steps_per_epoch: int) -> int:
        limits = [limit for limit in (self.max_steps, (self.epochs or 0) * steps_per_epoch) if limit]
        if not self.epochs and not self.max_steps:
            raise ConfigError("trainer needs epochs or max_steps, to know when to stop.")
        return min(limits, default=0)


@dataclass
class _Wandb:
    project: str | None = None
    entity: str | None = None
    name: str | None = None


@dataclass
class _Mlflow:
    experiment: str | None = None
    name: str | None = None


@dataclass
class _Push:
    repo: str
    public: bool = False


@dataclass
class _Object:
    type: str
    args: dict[str, Any] | None = None


@dataclass
class _Metric(_Object):
    name: str | None = None


@dataclass
class _Loader(_Object):
    data_files: dict[str, str | list[str] | None] | None = None


@dataclass
class _Optimizer(_Object):
    weight_decay: Amount | None = None
    groups: list[dict[str, Any]] | None = None


@dataclass
class _Scheduler(_Object):
    interval: Literal["step", "epoch"] | None = None


@dataclass
class _Top:
    name: str = "run"
    seed: Annotated[int, Within("a whole number from 0 to 2^63", lambda x: 0 <= x <= 2**63)] = 42
    n_gpu: Annotated[int, Within("a number of GPUs, or -1 for all", lambda x: x >= -1)] = 1
    model: dict[str, Any] | None = None
    tokenizer: str | dict[str, Any] | None = None
    data_loader: dict[str, Any] | None = None
    optimizer: dict[str, Any] | None = None
    lr_scheduler: dict[str, Any] | None = None
    loss: str | dict[str, Any] | None = None
    metrics: list[str | dict[str, Any]] | None = None
    test_metrics: list[str | dict[str, Any]] | None = None
    trainer: dict[str, Any] = field(default_factory=dict)


_SECTIONS = {
    "model": _Object,
    "tokenizer": _Object,
    "data_loader": _Loader,
    "optimizer": _Optimizer,
    "lr_scheduler": _Scheduler,
    "loss": _Object,
    "trainer": TrainerSettings,
}
SPLITS = ("train", "valid", "test")


def check_config(config: Config) -> Config:
    """The config with its values checked and the top-level defaults filled in. `args` wait for their type."""
    top = Signature.of(_Top)
    checked = {**vars(_Top()), **config}
    for key, value in config.items():
        check_finite(value, key)
        if key in top.hints:
            checked[key] = conform(value, top.hints[key], key)
        elif match := _slip_for(key, [*top.hints, "extends", "arch"]):
            raise ConfigError(f"{key}: unknown key. Did you mean {match!r}? If it is your own, rename it.")
    for key, section in _SECTIONS.items():
        checked[key] = _check_section(checked[key], section, key)
    for key in ("metrics", "test_metrics"):
        checked[key] = [_check_section(item, _Metric, f"{key}.{i}") for i, item in enumerate(checked[key] or [])]
    for split in (checked["data_loader"] or {}).get("data_files") or {}:
        if split not in SPLITS:
            raise ConfigError(f"data_loader.data_files.{split}: unknown split. {suggest(split, SPLITS)}")
    check_folder_name(checked["name"], "name")
    TrainerSettings(**checked["trainer"])
    return checked


def _slip_for(key: str, ours: list[str]) -> str | None:
    """optimiser and sead are slips. optimizer_d, model2 and notes are the user's own."""
    match = nearest(key, ours, 0.75)
    if not match or abs(len(key) - len(match)) > 2 or re.search(rf"^{match}[_\d]|_{match}$", key):
        return None
    return match


def _check_section(value: Any, section: type, path: str) -> Any:
    if not isinstance(value, dict):
        return value
    signature = Signature.of(section)
    checked = signature.check(value, path)
    if missing := [name for name in signature.required if name not in checked]:
        raise ConfigError(f"{path}.{missing[0]} is missing.")
    return checked


def check_folder_name(name: str, path: str) -> None:
    if not name.strip(". ") or re.search(r"[/\\\0]", name):
        raise ConfigError(f"{path}: {name!r} becomes the name of one folder, so it cannot be empty or a path.")


_USUAL_NAMES = {
    **dict.fromkeys(["lr", "learning_rate"], "optimizer.args.lr"),
    **{key: f"data_loader.args.{key}" for key in ("batch_size", "num_workers", "max_length", "data_dir")},
    **{"scheduler": "lr_scheduler", "optim": "optimizer", "criterion": "loss"},
    **{key: f"trainer.{key}" for key in Signature.of(TrainerSettings).hints},
}


def warn_about_misplaced(config: Config) -> None:
    for key in config.keys() & _USUAL_NAMES.keys():
        log.warning(
            "The top-level key %s has no effect, unless your code reads it. Did you mean %s?", key, _USUAL_NAMES[key]
        )


def check_not_misplaced(config: Config, path: str) -> None:
    """Catch --set epochs=3 and --set optim.args.lr=1, which would otherwise pass as keys of the user's own."""
    key, *rest = re.split("[.;]", path)
    ours = [*Signature.of(_Top).hints, "arch"]
    if key == "extends":
        raise ConfigError("--set extends: this key works only in a config file.")
    if key in config or key in ours:
        return
    homes = dict(_USUAL_NAMES)
    for section in ("model", "data_loader", "optimizer", "lr_scheduler"):
        if isinstance(spec := config.get(section), dict):
            homes |= {name: f"{section}.{name}" for name in spec}
            homes |= {name: f"{section}.args.{name}" for name in spec.get("args") or {}}
    if key in homes or rest:
        hint = f"Did you mean {homes[key]}?" if key in homes else suggest(key, ours)
        raise ConfigError(f"--set {path}: the config has no top-level key {key}. {hint}")


_LEARNING_RATE = r"optimizer\.args\.lr"
_CHANGEABLE = (
    rf"trainer\.(?!monitor$).*|n_gpu|{_LEARNING_RATE}|test_metrics|data_loader\.data_files.*"
    r"|data_loader\.args\.(data_dir|sha256.*|encoding|num_workers|eval_batch_size|eval_max_tokens)"
)


def check_resume_changes(saved: Config, config: Config) -> list[str]:
    """The paths that differ from the checkpoint's config, if a running experiment can take them all."""
    changed = differences(saved, config)
    ours = Signature.of(_Top).hints
    if fixed := [path for path in changed if path.split(".")[0] in ours and not re.fullmatch(_CHANGEABLE, path)]:
        raise ConfigError(
            f"{listing(fixed)} cannot change on resume. "
            "To start a new run from these weights, use: python train.py -c CONFIG --init CHECKPOINT"
        )
    return changed


def check_inference_changes(saved: Config, config: Config) -> None:
    stored = r"model\.(type|args\.(name|architecture.*))|tokenizer.*|data_loader\.args\.label_names"
    if fixed := [path for path in differences(saved, config) if re.fullmatch(stored, path)]:
        raise ConfigError(f"{listing(fixed)} cannot change: the checkpoint's weights depend on it.")
