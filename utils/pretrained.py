"""Tokenizers and architectures from the hub, and as the plain data that a checkpoint keeps."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.errors import CheckpointError, ConfigError, shorten
from utils.log import show_bars
from utils.text_files import local_path

Tokenizer = Any  # one of transformers' tokenizers

TRAINED_TOKENIZERS = ("wordpiece", "bpe", "word")
# Settings through which transformers would fetch or run code, or read other files.
_UNSAFE = re.compile(r"_.*|auto_map|custom_pipelines|trust_remote_code|quantization_config|.*_implementation|.*_files?")


@dataclass
class UntrainedTokenizer:
    """A request to train one. Only the loader knows the text: see data_loader/tokenizers.py."""

    kind: str
    args: dict[str, Any]


def without_unsafe(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_unsafe(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not _UNSAFE.fullmatch(str(key))
    }


@contextlib.contextmanager
def from_hub(name: str, path: str) -> Iterator[dict[str, Any]]:
    """Yields the arguments for a `from_pretrained` call, and explains its failure."""
    from transformers.utils import logging

    folder = local_path(name)
    logging.set_verbosity_error()  # we report what did not load ourselves, more briefly
    logging.enable_progress_bar() if show_bars() else logging.disable_progress_bar()
    try:
        yield {"pretrained_model_name_or_path": str(folder) if folder.exists() else name, "trust_remote_code": False}
    except (OSError, ValueError) as error:
        cause = shorten(str(error).strip().partition("\n")[0], 200)
        if folder.exists() or not isinstance(error, OSError):
            raise ConfigError(f"{path}: cannot load {name}: {cause}") from None
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ConfigError(f"{path}: there is no folder {name}.") from None
        raise ConfigError(
            f"{path}: {name} is not a folder here, and could not be fetched from huggingface.co ({cause})\n"
            "Check the spelling, and run `hf auth login` if it is private. With no network, run "
            f"`hf download {name} --local-dir DIR` elsewhere, copy DIR here and set {path} to it."
        ) from None


def load_tokenizer(name: str, path: str, **args: Any) -> Tokenizer:
    from transformers import AutoTokenizer

    with from_hub(name, path) as source:
        tokenizer = AutoTokenizer.from_pretrained(**{**without_unsafe(args), **source})
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of a folder with no vocabulary
        raise ConfigError(f"{path}: {name} has no tokenizer files. Name a tokenizer under the key tokenizer.")
    if tokenizer.pad_token is None:  # decoder-only models often have none; the attention mask hides it
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def tokenizer_to_data(tokenizer: Tokenizer) -> dict[str, str] | None:
    """Its files by name. Latin-1 carries any bytes as text."""
    if not hasattr(tokenizer, "save_pretrained"):
        return None
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()  # left over from the last call
        backend.no_padding()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(filter(Path.is_file, Path(folder).iterdir()))
        return {file.name: file.read_bytes().decode("latin-1") for file in files}


def tokenizer_from_data(files: dict[str, str]) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            if not re.fullmatch(r"\w[\w.-]*", name) or name == "config.json":
                raise CheckpointError(f"The checkpoint's tokenizer has a file with a bad name: {name!r}.")
            content = text.encode("latin-1")
            if name == "tokenizer_config.json":
                content = json.dumps(without_unsafe(json.loads(content))).encode()
            (Path(folder) / name).write_bytes(content)
        return load_tokenizer(folder, "the checkpoint's tokenizer")
