import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from safetensors.torch import load_model, save_model
from torch import nn

from base.contracts import TrainedPart
from utils.errors import ConfigError, one_line
from utils.files import write_json
from utils.pretrained import Tokenizer, load_tokenizer, model_folder
from utils.publish.sections import Section
from utils.tensors import call
from utils.types import Json, JsonObject, Nested


class BaseModel(nn.Module):
    """Called as `model(data)` for a tensor and `model(**data)` for a dict. It returns its output, never the loss."""

    starts_trained = False  # true if its first weights already do the job, so that step 0 is validated too
    training_only: tuple[str, ...] = ()  # submodules that predictions do not use, and that do not count as new
    skips_padding = False  # true if padding costs it nothing, so that batches are not cut to save any
    mixes_rows = False  # true if its loss depends on which rows share a pass, so that batches are not cut either
    export_needs_its_class = False  # true if the loader's `usage`, the code for its card, could not load it
    old_names: Sequence[str] = ()  # the labels that its head was trained on, where `adapt_weights` needs them
    head_problem = ""  # why the trained head of its base does not suit the labels, if it does not
    tokenizer: Tokenizer | None = None  # if it has one, and its loader does not
    trained_part: TrainedPart | None = None  # set by options/lora

    def describe(self) -> JsonObject:
        """Constructor arguments, as JSON data, that rebuild this architecture from a checkpoint alone."""
        return {}

    def adapt_weights(self) -> None:
        """Called once --init has loaded another run's weights."""

    def predict(self, data: Json) -> Nested:
        """What the loader's `readable` turns into predictions. Override it to decode or sample."""
        return call(self, data)

    def report(self) -> list[Section]:
        """What report.html should show of the model itself."""
        return []

    def card_metadata(self) -> JsonObject:
        """For the head of the exported model's card."""
        return {}

    def prepare_export(self) -> None:
        """Called before the weights, or an adapter, are exported."""

    def export(self, folder: Path, arguments: JsonObject) -> None:
        """Write what `from_pretrained` reads. `arguments` are those that this model was built with."""
        save_model(self, str(folder / "model.safetensors"))
        description: JsonObject = {
            "class": type(self).__name__,
            "args": {name: value for name, value in arguments.items() if name not in ("tokenizer", "pretrained_base")},
            "takes_tokenizer": "tokenizer" in arguments,
        }
        if "stored_config" in arguments:  # which is all that it needs, and the name may be a local path
            description["args"] |= dict.fromkeys(arguments.keys() & {"name"})
        write_json(folder / "config.json", description)

    @classmethod
    def exported_arguments(cls, name: str) -> JsonObject:
        """The constructor arguments of the export in a folder or on the Hub."""
        try:
            saved = json.loads((model_folder(name) / "config.json").read_bytes())
            class_name = saved["class"]
            arguments = dict(saved["args"])
        except (OSError, ValueError, KeyError, TypeError):
            raise ConfigError(f"model.args.name: {name} is not a {cls.__name__} written by export.py.") from None
        if class_name != cls.__name__:
            raise ConfigError(f"model.args.name: {name} holds a {class_name}, not a {cls.__name__}.")
        if saved["takes_tokenizer"]:
            arguments["tokenizer"] = load_tokenizer(name, "model.args.name")
        return arguments

    def load_exported(self, name: str) -> None:
        try:
            load_model(self, model_folder(name) / "model.safetensors")
        except Exception as error:  # safetensors has classes of its own
            cause = one_line(error)
            raise ConfigError(f"model.args.name: the weights in {name} do not load into this model. {cause}") from None

    @classmethod
    def from_pretrained(cls, name: str | Path, **changes: Json) -> Self:
        arguments = cls.exported_arguments(str(name)) | changes
        model = cls(**arguments)
        model.load_exported(str(name))
        return model.eval()

    def __str__(self) -> str:
        trainable = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        return f"{super().__str__()}\nTrainable parameters: {trainable}"


def model_hook(model: nn.Module, name: str) -> Json:
    """Return one of the attributes or methods that BaseModel declares. A plain nn.Module gets the default."""
    default = getattr(BaseModel, name)
    return getattr(model, name, functools.partial(default, model) if callable(default) else default)
