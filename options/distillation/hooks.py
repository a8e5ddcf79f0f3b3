"""What a teacher's run asks of some models and loaders. BaseDataLoader declares the hooks that every loader has."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from base import BaseDataLoader
from utils.types import Json, JsonObject


@runtime_checkable
class ClassifiesTexts(Protocol):
    """A loader with one target for each row. Its teacher runs once, and reads the texts with its own tokenizer."""

    problem_type: str


@runtime_checkable
class HasEncoderDecoderLayout(Protocol):
    """A loader whose batches differ between an encoder-decoder and a decoder-only model."""

    encoder_decoder: bool


@runtime_checkable
class MayOmitLogits(Protocol):
    """A model that computes the logits of all its positions only if this is true."""

    return_logits: bool


class Generator(Protocol):
    """The model of a loader that `takes_pseudo_targets`."""

    decoding: JsonObject  # its generation settings

    def decode_with(self, settings: JsonObject, path: str, /) -> None:
        """Replace those settings. `path` is their place in the config."""

    def sample(self, data: Json, seeds: list[int], /) -> Sequence[str]:
        """Return a text for each row, drawn with that row's seed. Only trainer.teacher.joint calls it."""


def problem_type(loader: BaseDataLoader) -> str | None:
    """Return the task of a loader that classifies texts, and None for any other."""
    return loader.problem_type if isinstance(loader, ClassifiesTexts) else None


def is_for_encoder_decoder(loader: BaseDataLoader) -> bool:
    return isinstance(loader, HasEncoderDecoderLayout) and loader.encoder_decoder
