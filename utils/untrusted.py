"""Marking the texts that come from an untrusted checkpoint, so that none is used as a model's name or as a path."""

from collections.abc import Collection

from utils.errors import CheckpointError, shorten
from utils.types import Json


class Untrusted(str):
    """A text that must not name a model or a tokenizer to load."""

    def __str__(self) -> str:
        return self  # so that str(name) keeps the mark


class UntrustedPath(Untrusted):
    """One that must not name a data file either."""


def mark_untrusted(value: Json, texts: Collection[str], mark: type[Untrusted] = Untrusted) -> Json:
    """Return JSON data in which each of `texts` is marked."""
    if isinstance(value, dict):
        return {key: mark_untrusted(item, texts, mark) for key, item in value.items()}
    if isinstance(value, list):
        return [mark_untrusted(item, texts, mark) for item in value]
    if isinstance(value, str) and value in texts:
        return mark(value)
    return value


def check_may_load(name: str, key: str) -> None:
    """Call before loading a model or a tokenizer by its name or folder. `key` is its place in the config."""
    if isinstance(name, Untrusted):
        raise CheckpointError(
            f"{key}: the checkpoint asks for {shorten(name)!r}, which lies outside it. "
            "If you trust it, give that setting again with --set."
        )


def check_may_read_data(name: object) -> None:
    """Call before opening or fetching a data file by a name from the config."""
    if isinstance(name, UntrustedPath):
        raise untrusted_data_error(name)


def untrusted_data_error(name: object) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint asks for the data {shorten(str(name), 200)!r}, and it is not where its run was trained, so it "
        "may be anyone's. If you trust it, name the data yourself: with --data, "
        "or with --set data_loader.args.data_dir "
        "or data_loader.data_files."
    )
