"""A tokenizer as the plain data that a checkpoint keeps, which may come from anyone."""

import inspect
import json
import re
import tempfile
from pathlib import Path

from utils.errors import CheckpointError, RunError, one_line, shorten
from utils.isolation import quiet_transformers
from utils.pretrained import Tokenizer, constructor_parameters, ensure_pad_token
from utils.types import Json, JsonObject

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


def is_savable(tokenizer: object) -> bool:
    """Return whether it is one of transformers'. A loader of the user's may have any other kind, or none."""
    return hasattr(tokenizer, "save_pretrained")


def tokenizer_to_data(tokenizer: Tokenizer) -> dict[str, str] | None:
    """Its files by name. Latin-1 carries any bytes as text."""
    if not is_savable(tokenizer):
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
    ensure_pad_token(tokenizer)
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
    for parameter in constructor_parameters(tokenizer_class):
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
