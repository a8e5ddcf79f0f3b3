"""Tokenizers and architectures from the Hub."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from utils.errors import ConfigError, RunError, UserError, nearest, shorten, suggest
from utils.isolation import quiet_transformers
from utils.options import load_option
from utils.text.files import local_path
from utils.types import Json, JsonObject
from utils.untrusted import check_may_load

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as PretrainedConfig
    from transformers import PreTrainedModel as PretrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:  # importing these takes seconds, so it waits until a model or a tokenizer is built
    PretrainedModel = PretrainedConfig = object

    class Tokenizer:
        """As an annotation, it keeps a config from giving a text in place of one."""


TRAINED_TOKENIZERS = ("wordpiece", "bpe", "word")
# Settings through which transformers would fetch or run code, or read other files. __float__ is its infinity.
_UNSAFE = re.compile(
    r"_(?!_float__$).*|auto_map|custom_pipelines|trust_remote_code|quantization_config|.*_implementation|.*_files?"
)


@dataclass
class UntrainedTokenizer:
    """A request to train one. Only the loader knows the text: see utils/text/tokenizers.py."""

    kind: str
    args: JsonObject


def without_unsafe(value: Json) -> Json:
    if isinstance(value, list):
        return list(map(without_unsafe, value))
    if not isinstance(value, dict):
        return value
    return {key: without_unsafe(item) for key, item in value.items() if not _UNSAFE.fullmatch(str(key))}


def is_adapter_folder(name: str) -> bool:
    return (local_path(name) / "adapter_config.json").exists() and not (local_path(name) / "config.json").exists()


@contextlib.contextmanager
def from_hub(name: str, path: str) -> Iterator[JsonObject]:
    """Yields the arguments for a `from_pretrained` call, and explains its failure. `path` is the config's key."""
    check_may_load(name, path)
    source = name
    if local_path(name).exists():
        source = str(local_path(name))
    try:
        with quiet_transformers():
            if is_adapter_folder(name):
                source = load_option("lora", name).adapter_files(name)
            yield {"pretrained_model_name_or_path": source, "trust_remote_code": False}
    except RunError:
        raise
    except Exception as error:  # each weight format has errors of its own
        raise ConfigError(f"{path}: {_explain_failure(name, path, error)}") from None


def _explain_failure(name: str, path: str, error: Exception) -> str:
    folder = local_path(name)
    first_line = str(error).strip().partition("\n")[0]
    cause = shorten(first_line, 200)
    if "gated repo" in str(error).lower():
        return f"{name} is gated. Request access at https://huggingface.co/{name}, and then run `hf auth login`."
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


def model_config(model_args: JsonObject) -> PretrainedConfig | None:
    """Return the model's own config: a checkpoint's, the named model's, or the architecture's. None if it has none."""
    from transformers import CONFIG_MAPPING, AutoConfig

    fields = model_args.get("stored_config") or model_args.get("architecture") or {}
    if model_args.get("name") and not model_args.get("stored_config"):
        with from_hub(model_args["name"], "model.args.name") as source:
            config = AutoConfig.from_pretrained(**source)
    elif isinstance(fields, dict) and str(fields.get("model_type")) in CONFIG_MAPPING:
        config = CONFIG_MAPPING[fields["model_type"]]()
    else:
        return None
    # Only what loaders ask about is taken over, as the model has yet to check the rest.
    for key in ("is_encoder_decoder", "max_position_embeddings", "n_positions", "task_specific_params"):
        if isinstance(fields.get(key), dict if key == "task_specific_params" else int):
            setattr(config, key, fields[key])
    return config


def optional_model_config(model_args: JsonObject) -> PretrainedConfig | None:
    """The same, for a model whose `name` may not be one of transformers'."""
    with contextlib.suppress(UserError):
        return model_config(model_args)
    return None


def tokenizer_from_config(spec: Json, model_name: object) -> Tokenizer | UntrainedTokenizer:
    """Return what the config's `tokenizer` entry asks for. With no type, that is the tokenizer of `model_name`."""
    spec = {"type": spec} if isinstance(spec, str) else spec or {}
    kind = spec.get("type") or model_name
    args = spec.get("args") or {}
    if not isinstance(kind, str):
        raise ConfigError("tokenizer.type is missing from the config, and there is no model.args.name to take it from.")

    if kind in TRAINED_TOKENIZERS and model_name:
        raise ConfigError(
            f"tokenizer: the ids of a newly trained one would mean nothing to {model_name}. "
            "Set tokenizer to null to use the model's own."
        )
    if kind in TRAINED_TOKENIZERS:
        return UntrainedTokenizer(kind, args)
    if (match := nearest(kind, TRAINED_TOKENIZERS, 0.8)) and not Path(kind).exists():
        raise ConfigError(f"tokenizer.type: unknown type {kind!r}. Did you mean {match!r}?")
    return load_tokenizer(kind, "tokenizer.type" if spec.get("type") else "model.args.name", **args)


def load_tokenizer(name: str, path: str, **args: Json) -> Tokenizer:
    from transformers import AutoTokenizer

    new_tokens = args.pop("add_tokens", None) or []
    if not isinstance(new_tokens, list) or not all(token and isinstance(token, str) for token in new_tokens):
        raise ConfigError("tokenizer.args.add_tokens: expected a list of texts.")
    with from_hub(name, path) as source:
        tokenizer = AutoTokenizer.from_pretrained(**(without_unsafe(args) | source))
    # transformers accepts any argument, so a misspelt one would silently leave the default.
    known = {"revision", "subfolder", "use_fast"}
    known.update(parameter.name for parameter in constructor_parameters(type(tokenizer)))
    for key in args.keys() - known:
        if not hasattr(tokenizer, key):
            raise ConfigError(f"tokenizer.args.{key}: unknown key. {suggest(key, known)}")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of a folder with no vocabulary
        raise ConfigError(f"{path}: {name} has no tokenizer files. Name a tokenizer under the key tokenizer.")
    ensure_pad_token(tokenizer)
    add_tokens(tokenizer, new_tokens)
    return tokenizer


def constructor_parameters(tokenizer_class: type[Tokenizer]) -> Iterator[inspect.Parameter]:
    for parent in tokenizer_class.__mro__:
        constructor = vars(parent).get("__init__", lambda: None)
        yield from inspect.signature(constructor).parameters.values()


def ensure_pad_token(tokenizer: Tokenizer) -> None:
    if tokenizer.pad_token is None:  # decoder-only models often have none; the attention mask hides it
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token


def add_tokens(tokenizer: Tokenizer, tokens: list[str]) -> None:
    """They are matched before the text is normalised, which would turn a line break into a space."""
    from tokenizers import AddedToken

    size = len(tokenizer)
    for token in tokens:
        is_word = token.isalnum() and len(token) > 1 and token.lower() != token.upper()  # in a script that has spaces
        tokenizer.add_tokens(AddedToken(token, normalized=not token.isspace(), single_word=is_word))
    # The model may have spare rows for them, which it has never trained.
    tokenizer.new_token_ids = [*getattr(tokenizer, "new_token_ids", []), *range(size, len(tokenizer))]


def frame_of(tokenizer: Tokenizer, as_target: bool = False) -> tuple[list[int], list[int]]:
    """The ids that it puts before and after a text, such as [CLS] and [SEP]. A translation may get others."""
    text = {"text_target" if as_target else "text": "a"}
    encoded = tokenizer(**text, return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    text_positions = [position for position, special in enumerate(encoded["special_tokens_mask"]) if not special]
    return ids[: text_positions[0]], ids[text_positions[-1] + 1 :]


def unknown_token_id(tokenizer: Tokenizer) -> int:
    """-1 if it has none. Byte-level tokenizers need none, and some give the role to their end token."""
    if tokenizer.unk_token in (None, tokenizer.eos_token):
        return -1
    return tokenizer.unk_token_id


def prepare_for_pairs(tokenizer: Tokenizer) -> None:
    """Have it mark where the second text begins. The change is saved with it, and so reaches an export."""
    from tokenizers.processors import TemplateProcessing

    set_input_names(tokenizer, ["input_ids", "token_type_ids", *tokenizer.model_input_names])
    if tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add():
        return
    # A decoder's tokenizer joins the two with nothing between.
    separator = tokenizer.sep_token_id or tokenizer.eos_token_id
    if separator is None or not tokenizer.is_fast:
        raise ConfigError("data_loader.args.pair_column: this tokenizer has no token to put between two texts.")
    opening, closing = frame_of(tokenizer)
    names = {number: tokenizer.convert_ids_to_tokens(number) for number in [*opening, separator, *closing]}
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[*map(names.get, opening), "$A", *map(names.get, closing)],
        pair=[*map(names.get, opening), "$A", names[separator], "$B:1", *map(names.get, closing)],
        special_tokens=[(name, number) for number, name in names.items()],
    )


def set_input_names(tokenizer: Tokenizer, names: list[str]) -> None:
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = list(dict.fromkeys(names))
