"""Checks on a checkpoint's `stored_config`, which may be a stranger's, before transformers acts on it."""

import contextlib
import math
import re
from collections.abc import Iterator

from torch import nn

from utils.errors import CheckpointError, ConfigError, shorten
from utils.pretrained import without_unsafe
from utils.types import Json, JsonObject

MAX_COUNT = 4096  # of layers, heads and the like
MAX_MODULES = 50_000  # BERT-large has about 450

# Fields that transformers turns into a Python loop or list, which no limit on tensors would catch.
_COUNT = re.compile(
    r"(.*_)?(layers?|labels|heads?|blocks|groups|depth|cycles|loops|passes|iters|functions|hashes|networks|ngram)"
    r"|.*_(per_block|per_stack|group_num)|first_k_dense_replace"
)
_LIST_OF_COUNTS = ("attention_types", "block_sizes", "block_repeats", "depths")
# Fields that name a model on the Hub or in timm, or a file.
_OUTSIDE = re.compile(r"backbone(_config|_kwargs)?|model_args")
# Fields that say where a model came from or how to call it, which is for the code to decide.
_IGNORED = ("name_or_path", "transformers_weights", "return_dict")
# Parts of models that a recipe takes, which have parts of their own.
_COMPOSITE_PARTS = ("t5gemma2_encoder", "nemotron3_diarization", "nemotron3_5_transcribe_audio")
_LABELS = ("id2label", "label2id")  # their keys are the user's words, and not fields


def _checked_fields(fields: JsonObject) -> JsonObject:
    checked = {}
    for key, value in fields.items():
        if key in _IGNORED:
            continue
        if key not in _LABELS:
            _check_field(key, value)
            value = _checked_value(value)
        checked[key] = value
    return checked


def _checked_value(value: Json) -> Json:
    if isinstance(value, list | tuple):
        return [_checked_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes infinity in JSON
        return float(value["__float__"])
    return _checked_fields(value)


def _check_field(key: str, value: Json) -> None:
    is_address = key == "architecture" and re.search(r"[:/]", str(value))  # timm takes "hf-hub:owner/name"
    if is_address or (_OUTSIDE.fullmatch(key) and value):
        raise ValueError(f"{key} asks for a model that lies outside it")
    if key == "model_type":
        _check_type(value)
    is_count = _COUNT.fullmatch(key) and isinstance(value, int | float) and not key.startswith(("d_", "dim_"))
    if (is_count or key in _LIST_OF_COUNTS) and not _total(value) <= MAX_COUNT:
        raise ValueError(f"{key} is above {MAX_COUNT}")


def _total(value: Json) -> float:
    if isinstance(value, list | tuple):
        return math.fsum(map(_total, value))
    if isinstance(value, int | float):
        return abs(value)
    return 1


def _check_type(kind: str) -> None:
    """A config that holds no other can only describe layers. Those that do must be a recipe's, or part of one."""
    import transformers

    if kind not in transformers.CONFIG_MAPPING:  # the parts of some models have names of their own
        return
    config_class = transformers.CONFIG_MAPPING[kind]
    recipes = (
        transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    )
    is_plain = not config_class.sub_configs and not kind.startswith("timm")
    if not is_plain and kind not in _COMPOSITE_PARTS and not any(config_class in mapping for mapping in recipes):
        raise ValueError(f"no recipe takes {kind} models")


def checked_stored_config(stored: JsonObject) -> JsonObject:
    """The fields to build it from. Raises if they reach outside the checkpoint, or ask for too much."""
    from transformers import CONFIG_MAPPING

    try:
        fields = _checked_fields(without_unsafe(stored))
        if fields.get("model_type") not in CONFIG_MAPPING:
            raise ValueError(f"this version of transformers has no model_type {fields.get('model_type')!r}")
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = shorten(ascii(str(error))[1:-1], 200)
        raise CheckpointError(f"The checkpoint's stored_config cannot be used: {cause}.") from None

    # A config takes any field as an attribute, even one that would hide a method.
    config_class = CONFIG_MAPPING[fields["model_type"]]
    return {key: value for key, value in fields.items() if not callable(getattr(config_class, key, None))}


@contextlib.contextmanager
def limited_modules() -> Iterator[None]:
    """Counts multiply, as in layers of experts, so the modules that come of them are counted too."""
    made = 0

    def count(parent: nn.Module, name: str, module: nn.Module) -> None:
        nonlocal made
        made += 1
        if made > MAX_MODULES:
            raise ConfigError(f"model.args: the architecture has over {MAX_MODULES:,} modules.")

    with nn.modules.module.register_module_module_registration_hook(count):
        yield
