"""The keys that a config may have, with their types and defaults. docs/config.md explains each."""

import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Literal, Self

from utils.compat import keeps_old_names
from utils.config.arguments import Amount, Count, Positive, Share, Signature, StepsOrShare, Within
from utils.errors import ConfigError
from utils.types import Json, JsonObject

SPLITS = ("train", "valid", "test", "unlabelled")


@keeps_old_names
@dataclass(frozen=True)
class TrainerSettings:
    """The project's keys in the `trainer` section. Read keys of your own from config["trainer"]."""

    epochs: Positive | None = None
    max_steps: Positive | None = None
    micro_batch_size: Positive | None = None
    micro_batch_tokens: Literal["auto"] | Positive | None = None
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
    wandb: bool | JsonObject | None = None
    mlflow: bool | JsonObject | None = None
    push_to_hub: str | Literal[False] | JsonObject | None = None
    eval_at_start: Literal["auto"] | bool = "auto"
    use_kernels: bool = False
    link_latest: bool = True
    teacher: JsonObject | None = None
    fast_paths: bool = True

    @classmethod
    def names(cls) -> list[str]:
        return [setting.name for setting in fields(cls)]

    @classmethod
    def from_section(cls, section: JsonObject) -> Self:
        return cls(**{key: section[key] for key in cls.names() if key in section})

    def __post_init__(self) -> None:
        if self.fp16:
            if self.precision not in ("auto", "fp16"):
                raise ConfigError(f"trainer.fp16 is true, but trainer.precision is {self.precision}. Keep one.")
            object.__setattr__(self, "precision", "fp16")
        check_section(self.wandb, WandbSection, "trainer.wandb")
        check_section(self.mlflow, MlflowSection, "trainer.mlflow")
        check_section(self.push_to_hub, PushSection, "trainer.push_to_hub")
        _ = self.teacher_settings  # which checks them
        if self.cpu_offload and self.strategy != "fsdp":
            raise ConfigError('trainer.cpu_offload needs trainer.strategy "fsdp".')
        if not re.fullmatch(r"auto|off|(min|max) +\S+", self.monitor or "off"):
            raise ConfigError(
                f'trainer.monitor: expected "off", or min or max and a name, such as "min val_loss". '
                f"Got {self.monitor!r}."
            )

    def micro_limits_on(self, device_type: str) -> tuple[int | None, int | None]:
        """The most examples and tokens in a micro-batch."""
        tokens = self.micro_batch_tokens
        if tokens == "auto":  # about the fewest that keep such a device busy
            tokens = 192 if device_type == "cpu" else 2048
        return self.micro_batch_size, tokens

    @property
    def push(self) -> "PushSection | None":
        """`push_to_hub`, in whichever way it was written."""
        if not self.push_to_hub:
            return None
        if isinstance(self.push_to_hub, str):
            return PushSection(self.push_to_hub)
        return PushSection(self.push_to_hub["repo"], bool(self.push_to_hub.get("public")))

    @property
    def teacher_settings(self) -> "TeacherSection | None":
        if self.teacher is None:
            return None
        return TeacherSection(**check_section(self.teacher, TeacherSection, "trainer.teacher"))

    def total_steps(self, steps_per_epoch: int) -> int:
        """The run ends after `epochs` or `max_steps`, whichever comes first."""
        limits = []
        if self.epochs:
            limits.append(self.epochs * steps_per_epoch)
        if self.max_steps:
            limits.append(self.max_steps)
        if not limits:
            raise ConfigError("trainer needs epochs or max_steps, to know when to stop.")
        return min(limits)


@dataclass
class WandbSection:
    project: str | None = None
    entity: str | None = None
    name: str | None = None


@dataclass
class MlflowSection:
    experiment: str | None = None
    name: str | None = None


@dataclass
class PushSection:
    repo: str
    public: bool = False


@dataclass
class TeacherSection:
    checkpoint: str | None = None
    name: str | None = None
    weight: Share = 0.5
    temperature: Annotated[float, Within("a number from 0.01 to 100", lambda x: 0.01 <= x <= 100)] = 2.0
    label_names: list[str] | None = None
    pseudo_targets: bool | JsonObject | None = None
    joint: bool = False

    def __post_init__(self) -> None:
        if bool(self.checkpoint) == bool(self.name):
            raise ConfigError("trainer.teacher needs either a checkpoint, or the name of a Hub model or a folder.")
        if self.joint and not self.weight:
            raise ConfigError("trainer.teacher.joint needs a weight above 0, as the teacher scores the samples.")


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
    weight_decay: Amount | None = None
    groups: list[JsonObject] | None = None


@dataclass
class SchedulerSection(ObjectSection):
    interval: Literal["step", "epoch"] | None = None


@dataclass
class TopLevel:
    name: str = "run"
    seed: Annotated[int, Within("a whole number from 0 to 2^63", lambda x: 0 <= x <= 2**63)] = 42
    n_gpu: Annotated[int, Within("a number of GPUs, or -1 for all", lambda x: x >= -1)] = 1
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


def check_section(value: Json, section: type, path: str) -> Json:
    """An object, checked against one of the classes above. A bare name or null passes as it is."""
    if not isinstance(value, dict):
        return value
    signature = Signature.of(section)
    checked = signature.check(value, path)
    for name in signature.required:
        if name not in checked:
            raise ConfigError(f"{path}.{name} is missing.")
    return checked
