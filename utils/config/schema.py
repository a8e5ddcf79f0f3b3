"""The keys that a config may have, with their types and defaults. docs/config.md explains each."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from utils.errors import ConfigError
from utils.types import JsonObject
from utils.validation import StepsOrFraction

Limits = tuple[int | None, int | None]  # the most examples and tokens in a micro-batch
SPLITS = ("train", "valid", "test", "unlabelled", "corpus")


@dataclass(frozen=True)
class TrainerSettings:
    """The project's keys in the `trainer` section. Read keys of your own from config["trainer"]."""

    epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    micro_batch_size: PositiveInt | None = None
    micro_batch_tokens: Literal["auto"] | PositiveInt | None = None
    micro_batch_padding: Literal["auto"] | NonNegativeInt | None = "auto"
    max_grad_norm: NonNegativeFloat | None = None
    deterministic: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    fp16: bool = False
    strategy: Literal["auto", "ddp", "zero", "fsdp"] = "auto"
    cpu_offload: bool = False
    gradient_checkpointing: bool = False
    compile: bool = False
    eval_every: StepsOrFraction | None = None
    save_every: StepsOrFraction | None = None
    save_period: NonNegativeInt | None = 1
    test_period: NonNegativeInt | None = None
    save_minutes: NonNegativeFloat | None = 15
    keep_checkpoints: PositiveInt | None = 2
    keep_optimizer: bool = True
    monitor: str | None = "auto"
    early_stop: NonNegativeInt | None = None
    log_every: NonNegativeInt | None = 20
    save_dir: str = "saved/"
    verbosity: Annotated[int, Field(ge=0, le=2)] = 1
    tensorboard: bool = True
    wandb: bool | JsonObject | None = None
    mlflow: bool | JsonObject | None = None
    push_to_hub: str | Literal[False] | JsonObject | None = None
    eval_at_start: Literal["auto"] | bool = "auto"
    fit_head: bool = False
    weigh_classes: Literal["auto"] | bool = False
    use_kernels: bool = False
    link_latest: bool = True
    teacher: JsonObject | None = None
    fast_paths: bool = True
    type: str | None = None

    @classmethod
    def from_section(cls, section: JsonObject) -> Self:
        return cls(**{key: section[key] for key in cls.__annotations__ if key in section})

    def __post_init__(self) -> None:
        if self.fp16:
            if self.precision not in ("auto", "fp16"):
                raise ConfigError(f"trainer.fp16 is true, but trainer.precision is {self.precision}. Keep one.")
            object.__setattr__(self, "precision", "fp16")
        if not re.fullmatch(r"auto|off|(min|max) +\S+", self.monitor or "off"):
            raise ConfigError('trainer.monitor: write min or max and a name, such as "min val_loss", or else "off".')
        if self.cpu_offload and self.strategy != "fsdp":
            raise ConfigError('trainer.cpu_offload needs trainer.strategy "fsdp".')

    @property
    def weighs_classes(self) -> bool:
        """With "auto", whether the monitored score counts every class alike."""
        return "macro" in (self.monitor or "") if self.weigh_classes == "auto" else self.weigh_classes

    def micro_limits_on(self, device_type: str) -> Limits:
        """The most examples and tokens in a micro-batch."""
        tokens = self.micro_batch_tokens
        if tokens == "auto":  # about the fewest that keep such a device busy
            tokens = 192 if device_type == "cpu" else 2048
        return self.micro_batch_size, tokens

    def options(self) -> dict[str, str]:
        """Return each setting that is on and that an option serves, with the name of the option's folder."""
        folders = {
            "teacher": "distillation",
            "wandb": "trackers",
            "mlflow": "trackers",
            "push_to_hub": "hub",
            "strategy": "sharding",
        }
        return {
            f"trainer.{key}": name
            for key, name in folders.items()
            if getattr(self, key) not in (None, False, "", "auto", "ddp")
        }

    def total_steps(self, steps_per_epoch: int) -> int:
        """The run ends after `epochs` or `max_steps`, whichever comes first."""
        if not self.epochs and not self.max_steps:
            raise ConfigError("trainer needs epochs or max_steps, to know when to stop.")
        return min(filter(None, [(self.epochs or 0) * steps_per_epoch, self.max_steps]))


@dataclass
class ObjectSection:
    type: str
    args: JsonObject | None = None


@dataclass
class MetricSection(ObjectSection):
    name: str | None = None


@dataclass
class TokenizerSection:
    type: str | None = None  # by default, the pretrained model's own
    args: JsonObject | None = None


@dataclass
class LoaderSection(ObjectSection):
    data_files: dict[str, str | list[str] | None] | None = None


@dataclass
class OptimizerSection(ObjectSection):
    weight_decay: NonNegativeFloat | None = None
    groups: list[JsonObject] | None = None


@dataclass
class SchedulerSection(ObjectSection):
    interval: Literal["step", "epoch"] | None = None


@dataclass
class TopLevel:
    name: str = "run"
    seed: Annotated[int, Field(ge=0, le=2**63)] = 42
    n_gpu: Annotated[int, Field(ge=-1)] = 1
    model: JsonObject | None = None
    tokenizer: str | JsonObject | None = None
    data_loader: JsonObject | None = None
    optimizer: JsonObject | None = None
    lr_scheduler: JsonObject | None = None
    loss: str | JsonObject | None = None
    metrics: list[str | JsonObject] | None = None
    test_metrics: list[str | JsonObject] | None = None
    trainer: JsonObject = field(default_factory=dict)


SECTIONS = {
    "model": ObjectSection,
    "tokenizer": TokenizerSection,
    "data_loader": LoaderSection,
    "optimizer": OptimizerSection,
    "lr_scheduler": SchedulerSection,
    "loss": ObjectSection,
}
