"""Tokenizers and architectures from the hub, and as the plain data that a checkpoint keeps."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from utils.config.arguments import Signature
from utils.errors import CheckpointError, ConfigError, RunError, shorten
from utils.log import show_bars
from utils.text_files import local_path

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as PretrainedConfig
    from transformers import PreTrainedModel as PretrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:  # importing transformers takes seconds, so it waits until a model or a tokenizer is built
    PretrainedModel = PretrainedConfig = Tokenizer = object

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
    except RunError:
        raise
    except Exception as error:  # each weight format has errors of its own
        cause = shorten(str(error).strip().partition("\n")[0], 200)
        if folder.exists() or not isinstance(error, OSError):
            hint = "\nIf it is a Git clone, run `git lfs pull` in it." if (folder / ".gitattributes").exists() else ""
            raise ConfigError(f"{path}: cannot load {name}: {cause}{hint}") from None
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ConfigError(f"{path}: there is no folder {name}.") from None
        raise ConfigError(
            f"{path}: {name} is not a folder here, and could not be fetched from huggingface.co ({cause})\n"
            "Check the spelling, and run `hf auth login` if it is private. With no network, run "
            f"`hf download {name} --local-dir DIR` elsewhere, copy DIR here and set {path} to it."
        ) from None


def model_folder(name: str) -> Path:
    """The folder itself, or a download of the Hub's repository."""
    from huggingface_hub import snapshot_download

    with from_hub(name, "model.args.name"):
        if local_path(name).exists():
            return local_path(name)
        return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


def is_encoder_decoder(model_args: dict[str, Any]) -> bool | None:
    """From the model's own config: a checkpoint's, the named model's, or the architecture's."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if stored := model_args.get("stored_config"):
        return bool(stored.get("is_encoder_decoder"))
    if name := model_args.get("name"):
        with from_hub(name, "model.args.name") as source:
            return AutoConfig.from_pretrained(**source).is_encoder_decoder
    kind = (model_args.get("architecture") or {}).get("model_type")
    return CONFIG_MAPPING[kind]().is_encoder_decoder if kind in CONFIG_MAPPING else None


def load_tokenizer(name: str, path: str, **args: Any) -> Tokenizer:
    from transformers import AutoTokenizer

    with from_hub(name, path) as source:
        tokenizer = AutoTokenizer.from_pretrained(**{**without_unsafe(args), **source})
    signature = Signature.of(type(tokenizer))
    for key in args.keys() - signature.hints.keys() - {"revision", "subfolder", "use_fast"}:
        if not hasattr(tokenizer, key):
            raise signature.unknown(key, "tokenizer.args")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of a folder with no vocabulary
        raise ConfigError(f"{path}: {name} has no tokenizer files. Name a tokenizer under the key tokenizer.")
    if tokenizer.pad_token is None:  # decoder-only models often have none; the attention mask hides it
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def frame_of(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that it puts before and after a text, such as [CLS] and [SEP]."""
    framed = tokenizer("a", return_special_tokens_mask=True)
    ids, added = framed["input_ids"], framed["special_tokens_mask"]
    return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


def end_token_id(tokenizer: Tokenizer) -> int:
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise ConfigError("tokenizer: it has no token to end a text with.")
    return end


def unknown_token_id(tokenizer: Tokenizer) -> int:
    """-1 if it has none. Byte-level tokenizers need none, and some give the role to their end token."""
    return -1 if tokenizer.unk_token in (None, tokenizer.eos_token) else tokenizer.unk_token_id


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
