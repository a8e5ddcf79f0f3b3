"""Tokenizers and architectures from the Hub, and as the plain data that a checkpoint keeps."""

import contextlib
import importlib.util
import inspect
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from utils.building import check_may_load
from utils.errors import CheckpointError, ConfigError, RunError, one_line, shorten, suggest
from utils.isolation import quiet_transformers
from utils.text_files import local_path
from utils.types import Json, JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as PretrainedConfig
    from transformers import PreTrainedModel as PretrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:  # importing these takes seconds, so it waits until a model or a tokenizer is built
    PretrainedModel = PretrainedConfig = object

    class Tokenizer:
        """As an annotation, it keeps a config from giving a text in place of one."""


TRAINED_TOKENIZERS = ("wordpiece", "bpe", "word")
# Settings through which transformers would fetch or run code, or read other files.
_UNSAFE = re.compile(r"_.*|auto_map|custom_pipelines|trust_remote_code|quantization_config|.*_implementation|.*_files?")

# What a checkpoint's tokenizer may set, besides its special tokens. None of these is ever taken for a path.
_TOKENIZER_SETTINGS = {
    *("tokenizer_class", "processor_class", "backend", "chat_template", "model_input_names", "added_tokens_decoder"),
    *("model_max_length", "max_len", "max_length", "stride", "pad_to_multiple_of", "pad_token_type_id"),
    *("padding_side", "truncation_side", "truncation_strategy", "errors", "never_split", "wordpieces_prefix", "unk_id"),
    *("additional_special_tokens", "extra_special_tokens", "mask_token_sent", "special_tokens_pattern"),
    *("token_type_ids_pattern", "word_tokenizer_type", "subword_tokenizer_type", "task", "language", "language_codes"),
    *("src_lang", "tgt_lang", "source_lang", "target_lang", "langs", "lang2id", "id2lang", "vocab_size"),
}
# Switches that are None by default, or that a constructor takes through **kwargs.
_TOKENIZER_SWITCHES = {
    *("add_prefix_space", "strip_accents", "keep_accents", "do_lower_case", "do_basic_tokenize", "legacy"),
    *("clean_up_tokenization_spaces", "split_special_tokens", "spaces_between_special_tokens", "trim_offsets"),
    *("use_default_system_prompt", "fix_mistral_regex", "token_type_ids_include_special_tokens"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
}
_NAMED_TOKENS = ("extra_special_tokens", "additional_special_tokens", "model_specific_special_tokens")
# These go on to other libraries, whose other options name files.
_BACKEND_OPTIONS = {
    "sp_model_kwargs": ("enable_sampling", "nbest_size", "alpha"),
    "mecab_kwargs": ("mecab_dic", "normalize_text"),
    "sudachi_kwargs": ("sudachi_dict_type", "sudachi_split_mode", "normalize_text", "trim_whitespace"),
}
_TOKEN_COUNTS = ("extra_ids", "offset", "num_madeup_words")  # the tokenizer makes up that many tokens
_MAX_MADE_UP_TOKENS = 10_000


@dataclass
class UntrainedTokenizer:
    """A request to train one. Only the loader knows the text: see data_loader/tokenizers.py."""

    kind: str
    args: JsonObject


def without_unsafe(settings: JsonObject) -> JsonObject:
    safe = {}
    for key, value in settings.items():
        if _UNSAFE.fullmatch(str(key)) and key != "__float__":  # which is how transformers writes infinity
            continue
        if isinstance(value, dict):
            value = without_unsafe(value)
        elif isinstance(value, list):
            value = [without_unsafe(item) if isinstance(item, dict) else item for item in value]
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
    if "gated repo" in str(error).lower():
        return f"{name} is gated. Request access at https://huggingface.co/{name}, and then run `hf auth login`."
    if "sentencepiece" in str(error).lower() and not importlib.util.find_spec("sentencepiece"):
        return f"{name} needs sentencepiece. Install it with: pip install sentencepiece"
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
        return isinstance(stored, dict) and bool(stored.get("is_encoder_decoder"))
    if name := model_args.get("name"):
        with from_hub(name, "model.args.name") as source:
            return AutoConfig.from_pretrained(**source).is_encoder_decoder
    architecture = model_args.get("architecture") or {}
    if architecture.get("model_type") in CONFIG_MAPPING:
        return CONFIG_MAPPING[architecture["model_type"]]().is_encoder_decoder
    return None


def label_names_of(name: str) -> list[str]:
    """What the named model calls the outputs of its head."""
    from transformers import AutoConfig

    with from_hub(name, "model.args.name") as source:
        names = AutoConfig.from_pretrained(**source).id2label
    return [str(names[index]) for index in sorted(names)]


def problem_type_of(name: str) -> str | None:
    """What the named classifier was trained for, if it says."""
    from transformers import AutoConfig

    with from_hub(name, "model.args.name") as source:
        return getattr(AutoConfig.from_pretrained(**source), "problem_type", None)


def load_tokenizer(name: str, path: str, **args: Json) -> Tokenizer:
    from transformers import AutoTokenizer

    new_tokens = args.pop("add_tokens", None) or []
    if not isinstance(new_tokens, list) or not all(token and isinstance(token, str) for token in new_tokens):
        raise ConfigError("tokenizer.args.add_tokens: expected a list of texts.")
    with from_hub(name, path) as source:
        tokenizer = AutoTokenizer.from_pretrained(**(without_unsafe(args) | source))
    # transformers accepts any argument, so a misspelt one would silently leave the default.
    known = {"revision", "subfolder", "use_fast"}
    known.update(parameter.name for parameter in _init_parameters(type(tokenizer)))
    for key in args.keys() - known:
        if not hasattr(tokenizer, key):
            raise ConfigError(f"tokenizer.args.{key}: unknown key. {suggest(key, known)}")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of a folder with no vocabulary
        raise ConfigError(f"{path}: {name} has no tokenizer files. Name a tokenizer under the key tokenizer.")
    _ensure_pad_token(tokenizer)
    add_tokens(tokenizer, new_tokens)
    return tokenizer


def _init_parameters(tokenizer_class: type[Tokenizer]) -> Iterator[inspect.Parameter]:
    for parent in tokenizer_class.__mro__:
        constructor = vars(parent).get("__init__", lambda: None)
        yield from inspect.signature(constructor).parameters.values()


def _ensure_pad_token(tokenizer: Tokenizer) -> None:
    if tokenizer.pad_token is None:  # decoder-only models often have none; the attention mask hides it
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token


def add_tokens(tokenizer: Tokenizer, tokens: list[str]) -> None:
    """They are matched before the text is normalised, which would turn a line break into a space."""
    from tokenizers import AddedToken

    size = len(tokenizer)
    tokenizer.add_tokens([AddedToken(token, normalized=not token.isspace()) for token in tokens])
    # The model may have spare rows for them, which it has never trained.
    tokenizer.new_token_ids = [*getattr(tokenizer, "new_token_ids", []), *range(size, len(tokenizer))]


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """By id: those that skip_special_tokens leaves out."""
    found = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    return found | {tokenizer.convert_tokens_to_ids(token): token for token in tokenizer.all_special_tokens}


def frame_of(tokenizer: Tokenizer, as_target: bool = False) -> tuple[list[int], list[int]]:
    """The ids that it puts before and after a text, such as [CLS] and [SEP]. A translation may get others."""
    text = {"text_target" if as_target else "text": "a"}
    encoded = tokenizer(**text, return_special_tokens_mask=True)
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
    """The files may be a stranger's, so transformers sees only those of them, and those settings, that are listed."""
    try:
        with tempfile.TemporaryDirectory() as folder, quiet_transformers():
            tokenizer_class, contents = _allowed_files(files)
            for name, content in contents.items():
                (Path(folder) / name).write_bytes(content)
            tokenizer = tokenizer_class.from_pretrained(folder)
        _check_works(tokenizer)
    except (KeyboardInterrupt, SystemExit, RunError):
        raise
    except BaseException as error:  # a panic in the tokenizers library is not an Exception
        cause = ascii(one_line(error, 200))[1:-1]
        raise CheckpointError(f"The checkpoint's tokenizer cannot be used: {cause}") from None
    _ensure_pad_token(tokenizer)
    return tokenizer


def _allowed_files(files: dict[str, str]) -> tuple[type[Tokenizer], dict[str, bytes]]:
    for name in files:
        if not re.fullmatch(r"\w[\w.-]*", name) or name == "config.json":
            raise CheckpointError(f"The checkpoint's tokenizer has a file with a bad name: {shorten(name)!r}.")
    contents = {name: text.encode("latin-1") for name, text in files.items()}
    settings = _json_object(contents, "tokenizer_config.json")
    tokenizer_class = _tokenizer_class(settings.get("tokenizer_class"))

    names = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"}
    if hasattr(tokenizer_class, "backend_tokenizer"):  # a fast tokenizer, which is whole in one file
        names.add("tokenizer.json")
        _check_backend(_json_object(contents, "tokenizer.json"))
    names.update(tokenizer_class.vocab_files_names.values())

    contents = {name: content for name, content in contents.items() if name in names}
    for name in contents.keys() & {"tokenizer_config.json", "special_tokens_map.json"}:
        allowed = _allowed_settings(_json_object(contents, name), tokenizer_class)
        contents[name] = json.dumps(allowed).encode()
    return tokenizer_class, contents


def _json_object(contents: dict[str, bytes], name: str) -> JsonObject:
    if name not in contents:
        raise ValueError(f"it has no {name}")
    value = json.loads(contents[name])
    if not isinstance(value, dict):
        raise ValueError(f"{name} is not a JSON object")
    return value


def _tokenizer_class(name: Json) -> type[Tokenizer]:
    """As AutoTokenizer chooses, which would also take any other class of transformers."""
    from transformers import PreTrainedTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    if not isinstance(name, str):
        raise ValueError("it has no tokenizer_class")
    found = tokenizer_class_from_name(name.removesuffix("Fast"))
    if found is None or found is PreTrainedTokenizer:
        return PreTrainedTokenizerFast
    if not inspect.isclass(found) or not issubclass(found, PreTrainedTokenizer | PreTrainedTokenizerFast):
        raise ValueError(f"{name} is not a tokenizer, or needs a package that is not installed")
    return found


def _check_backend(backend: JsonObject) -> None:
    """transformers would take a text in place of the vocabulary for a path."""
    model = backend.get("model") or {}
    vocab = model.get("vocab")
    if not isinstance(vocab, dict | list) or not isinstance(model.get("merges", []), list):
        raise ValueError("tokenizer.json does not hold its vocabulary")
    if isinstance(vocab, dict) and max(vocab.values(), default=0) > len(vocab) + _MAX_MADE_UP_TOKENS:
        raise ValueError("tokenizer.json has ids far beyond its vocabulary")


def _allowed_settings(settings: JsonObject, tokenizer_class: type[Tokenizer]) -> JsonObject:
    """The listed settings, the special tokens, and the switches that the class declares. The rest are dropped."""
    switches = set(_TOKENIZER_SWITCHES)
    for parameter in _init_parameters(tokenizer_class):
        if isinstance(parameter.default, bool):
            switches.add(parameter.name)

    allowed = {}
    for key, value in settings.items():
        if key in _TOKEN_COUNTS and value is not None and not 0 <= value <= _MAX_MADE_UP_TOKENS:
            raise ValueError(f"{key} is not between 0 and {_MAX_MADE_UP_TOKENS}")
        if key in _NAMED_TOKENS and isinstance(value, dict):  # each becomes an attribute of the tokenizer
            allowed[key] = {name: token for name, token in value.items() if name.endswith("_token")}
        elif key in _BACKEND_OPTIONS and isinstance(value, dict):
            allowed[key] = {name: value[name] for name in _BACKEND_OPTIONS[key] if name in value}
        elif key in switches or key in _TOKENIZER_SETTINGS or key in _TOKEN_COUNTS or key.endswith("_token"):
            allowed[key] = value
    return allowed


def _check_works(tokenizer: Tokenizer) -> None:
    """So that a damaged one fails here, and not at the first batch."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError("it has no vocabulary")
    if not isinstance(tokenizer.model_max_length, int | float):
        raise ValueError("model_max_length is not a number")
    tokenizer.decode(tokenizer("a")["input_ids"])
