"""The keys of trainer.teacher. README.md explains each."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from utils.config.schema import TrainerSettings
from utils.errors import ConfigError
from utils.types import JsonObject
from utils.validation import Fraction, check_section


@dataclass
class TeacherSection:
    checkpoint: str | None = None
    name: str | None = None
    weight: Fraction = 0.5
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 2.0
    label_names: list[str] | None = None
    pseudo_targets: bool | JsonObject | None = None
    joint: bool = False

    def __post_init__(self) -> None:
        if bool(self.checkpoint) == bool(self.name):
            raise ConfigError("trainer.teacher needs either a checkpoint, or the name of a Hub model or a folder.")
        if self.joint and not self.weight:
            raise ConfigError("trainer.teacher.joint needs a weight above 0, as the teacher scores the samples.")


def check_settings(settings: TrainerSettings) -> TeacherSection:
    return TeacherSection(**check_section(settings.teacher or {}, TeacherSection, "trainer.teacher"))
