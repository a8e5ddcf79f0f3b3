"""The shapes of the data that passes between the parts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, TypeAlias, Union

from pydantic import GetPydanticSchema, JsonValue, NonNegativeInt
from typing_extensions import TypedDict

if TYPE_CHECKING:  # so that train.py --help need not import torch
    from torch import Tensor

# Raw JSON from a config or a data file, before it has been checked.
Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Json]
Config: TypeAlias = JsonObject

_PlainData: TypeAlias = Annotated[JsonObject, GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, JsonValue]))]

# An object whose class is named by raw JSON. Annotate the variable that takes it with a contract.
Built: TypeAlias = Json

# A batch's data or target, or a model's output. Lists may hold other things too, such as strings.
Nested: TypeAlias = Union["Tensor", Mapping[str, "Nested"], Sequence[object]]

# What a `state_dict` method gives: JSON data with tensors in it.
State: TypeAlias = dict[str, Json]

# Whether fine-tuning goes on from the head that trainer.fit_head has fitted. None if there is none.
FittedHead: TypeAlias = Literal["keep", "shrink"] | None


class Unfinished(str):
    """A generated text that ran into its length limit. As a target, it gets no end token."""


class Calibration(Protocol):
    """What test.py --fit has chosen: a temperature, in the last layer, and thresholds. See options/statistics."""

    def record(self) -> JsonObject:
        """Return it as JSON data."""

    def sentence(self) -> str:
        """Return what a report or a model card should say of it."""

    def move_predictions(self, loader: Built) -> None:
        """Have the loader predict by the thresholds."""

    def usage(self, code: str, description: JsonObject) -> str:
        """Return a model card's code with the thresholds added. `description` is the loader's."""


class Checkpoint(TypedDict, total=False):
    """The contents of a checkpoint file. The template's CONTRIBUTING.md has each key. Loading checks these types."""

    format_version: NonNegativeInt
    step: NonNegativeInt
    epoch: NonNegativeInt
    config: _PlainData
    state_dict: State
    model: _PlainData
    data_loader: _PlainData
    tokenizer: dict[str, str] | None
    scores: dict[str, float]
    scores_step: NonNegativeInt | None
    data_files: dict[str, dict[str, str]]
    base_model: str | None
    run: dict[str, str | None]
    held_out: State | None
    training_size: NonNegativeInt
    validation_size: NonNegativeInt | None
    rules_version: NonNegativeInt
    fitted_head: FittedHead
    seen: Json
    known_files: list[str]
    untrusted_data: list[str]
    frozen: list[str] | None
    loss: State
    stateful: dict[str, State]
    # Needed only to resume.
    parameters: State
    optimizer: State
    lr_scheduler: State
    scaler: State
    progress: State
    logs: dict[str, NonNegativeInt]
