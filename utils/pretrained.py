"""Tokenizers and architectures from the Hub, and as the plain data that a checkpoint keeps."""

import contextlib
import inspect
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from utils.building import check_may_load
from utils.errors import CheckpointError, ConfigError, RunError, shorten, suggest
from utils.isolation import quiet_transformers
from utils.text_files import local_path
from utils.types import Json, JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as PretrainedConfig
    from transformers import PreTrainedModel as PretrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:  # importing these takes seconds, so it waits until a model or a tokenizer is built
    PretrainedModel = PretrainedConfig = Tokenizer = object

TRAINED_TOKENIZERS = ("wordpiece", "bpe", "word")
# Settings through which transformers would fetch or run code, or read other files.
_UNSAFE = re.compile(r"_.*|auto_map|custom_pipelines|trust_remote_code|quantization_config|.*_implementation|.*_files?")


@dataclass
class UntrainedTokenizer:
    """A request to train one. Only the loader knows the text: see data_loader/tokenizers.py."""

    kind: str
    args: JsonObject


def without_unsafe(settings: JsonObject) -> JsonObject:
    safe = {}
    for key, value in settings.items():
        if _UNSAFE.fullmatch(str(key)):
            continue
        if isinstance(value, dict):
            value = without_unsafe(value)
        safe[key] = value
    return safe


@contextlib.contextmanager
def from_hub(name: str, path: str) -> Iterator[JsonObject]:
    """Yields the arguments for a `from_pretrained` call, and explains its failure. `path` is the config's key."""
    check_may_load(name, path)
    source = name
    if local_path(name).exists():
        source = str(local_path(name))
    try:
        with quiet_transformers():
            yield {"pretrained_model_name_or_path": source, "trust_remote_code": False}
    except RunError:
        raise
    except Exception as error:  # each weight format has errors of its own
        raise ConfigError(f"{path}: {_explain_failure(name, path, error)}") from None


def _explain_failure(name: str, path: str, error: Exception) -> str:
    folder = local_path(name)
    first_line = str(error).strip().partition("\n")[0]
    cause = shorten(first_line, 200)
    if (folder / ".gitattributes").exists():
        return f"cannot load {name}: {cause}\nIf it is a Git clone, run `git lfs pull` in it."
    if folder.exists() or not isinstance(error, OSError):
        return f"cannot load {name}: {cause}"
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):  # so it cannot be a name on the Hub
        return f"there is no folder {name}."
    return (
        f"{name} is not a folder here, and could not be fetched from huggingface.co ({cause})\n"
        "Check the spelling, and run `hf auth login` if it is private. With no network, run "
        f"`hf download {name} --local-dir DIR` elsewhere, copy DIR here and set {path} to it."
    )


def model_folder(name: str) -> Path:
    """The folder itself, or a download of the Hub's repository."""
    from huggingface_hub import snapshot_download

    with from_hub(name, "model.args.name"):
        if local_path(name).exists():
            return local_path(name)
        return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


def is_encoder_decoder(model_args: JsonObject) -> bool | None:
    """From the model's own config: a checkpoint's, the named model's, or the architecture's."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if stored := model_args.get("stored_config"):
        return bool(stored.get("is_encoder_decoder"))
    if name := model_args.get("name"):
        with from_hub(name, "model.args.name") as source:
            return AutoConfig.from_pretrained(**source).is_encoder_decoder
    architecture = model_args.get("architecture") or {}
    if architecture.get("model_type") in CONFIG_MAPPING:
        return CONFIG_MAPPING[architecture["model_type"]]().is_encoder_decoder
    return None


def load_tokenizer(name: str, path: str, **args: Json) -> Tokenizer:
    from transformers import AutoTokenizer

    with from_hub(name, path) as source:
        tokenizer = AutoTokenizer.from_pretrained(**(without_unsafe(args) | source))
    # transformers accepts any argument, so a misspelt one would silently leave the default.
    known = {"revision", "subfolder", "use_fast"}
    for parent in type(tokenizer).__mro__:
        known.update(inspect.signature(vars(parent).get("__init__", lambda: None)).parameters)
    for key in args.keys() - known:
        if not hasattr(tokenizer, key):
            raise ConfigError(f"tokenizer.args.{key}: unknown key. {suggest(key, known)}")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of a folder with no vocabulary
        raise ConfigError(f"{path}: {name} has no tokenizer files. Name a tokenizer under the key tokenizer.")
    if tokenizer.pad_token is None:  # decoder-only models often have none; the attention mask hides it
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def frame_of(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that it puts before and after a text, such as [CLS] and [SEP]."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    text_positions = [position for position, special in enumerate(encoded["special_tokens_mask"]) if not special]
    return ids[: text_positions[0]], ids[text_positions[-1] + 1 :]


def end_token_id(tokenizer: Tokenizer) -> int:
    for token_id in (tokenizer.eos_token_id, tokenizer.sep_token_id):
        if token_id is not None:
            return token_id
    raise ConfigError("tokenizer: it has no token to end a text with.")


def unknown_token_id(tokenizer: Tokenizer) -> int:
    """-1 if it has none. Byte-level tokenizers need none, and some give the role to their end token."""
    if tokenizer.unk_token in (None, tokenizer.eos_token):
        return -1
    return tokenizer.unk_token_id


def tokenizer_to_data(tokenizer: Tokenizer) -> dict[str, str] | None:
    """Its files by name. Latin-1 carries any bytes as text."""
    if not hasattr(tokenizer, "save_pretrained"):
        return None
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()  # left over from the last call
        backend.no_padding()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = [file for file in sorted(Path(folder).iterdir()) if file.is_file()]
        return {file.name: file.read_bytes().decode("latin-1") for file in files}


def tokenizer_from_data(files: dict[str, str]) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            if not re.fullmatch(r"\w[\w.-]*", name) or name == "config.json":
                raise CheckpointError(f"The checkpoint's tokenizer has a file with a bad name: {name!r}.")
            content = text.encode("latin-1")
            if name == "tokenizer_config.json":
                settings = without_unsafe(json.loads(content))
                content = json.dumps(settings).encode()
            (Path(folder) / name).write_bytes(content)
        return load_tokenizer(folder, "the checkpoint's tokenizer")
