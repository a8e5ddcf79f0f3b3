"""What the recipes built on transformers share: starting from a name, an architecture or a checkpoint."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from base import BaseModel
from model.loading import AutoClass, load_pretrained
from model.passes import Passes, mark_as_built
from model.stored_config import checked_stored_config, limited_modules
from utils.errors import CheckpointError, ConfigError, RunError, one_line, shorten, suggest
from utils.log import log
from utils.options import load_option
from utils.pretrained import (
    PretrainedConfig,
    PretrainedModel,
    Tokenizer,
    from_hub,
    is_adapter_folder,
    set_input_names,
    without_unsafe,
)
from utils.tensors import concatenate, host_copy
from utils.types import JsonObject
from utils.validation import validate

_LAYER_COUNT = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers")
# Architectures in which padding reaches the other positions, by a convolution or the like, whatever the attention mask.
READS_PADDING = ("fnet", "convbert", "mobilebert", "nystromformer", "yoso", "funnel", "canine")


class TransformerModel(BaseModel):
    """Holds a transformers model as `transformer`, the same name in every recipe, so that --init finds its weights."""

    transformer: PretrainedModel
    passes = Passes()
    _starts_trained: bool | None = None

    @property
    def starts_trained(self) -> bool:
        """Unless it has been set: whether every weight that predicting uses came from the pretrained model."""
        if self._starts_trained is not None:
            return self._starts_trained
        return getattr(self.transformer, "is_pretrained", False) and not self._own_parts()

    @starts_trained.setter
    def starts_trained(self, value: bool) -> None:
        self._starts_trained = value

    def _own_parts(self) -> list[str]:
        """The attributes with weights that predicting uses, besides the transformer."""
        parts = {name.partition(".")[0] for name in self.state_dict()}
        return sorted(parts - {"transformer", *self.training_only})

    @property
    def reads_segments(self) -> bool:
        """Whether it takes token_type_ids, which the tokenizer may give all the same."""
        config = self.transformer.config
        return getattr(config, "type_vocab_size", 0) > 1 or config.model_type in ("xlnet", "funnel")

    def by_length(self, function: Callable[..., Tensor], inputs: dict[str, Tensor]) -> Tensor:
        """Return `function(**inputs)`, a tensor with a row for each text, such that no text's depends on the others.

        A model that reads its padding is called once for each length, with none. Its padding must be on the right.
        """
        if self.transformer.config.model_type not in READS_PADDING or "attention_mask" not in inputs:
            return function(**inputs)
        lengths = host_copy(inputs["attention_mask"]).sum(1)
        order = lengths.argsort(stable=True)
        outputs = []
        for rows in order.split(lengths.unique(return_counts=True)[1].tolist()):
            length = int(lengths[rows[0]])
            outputs.append(function(**{key: value[rows.tolist(), :length] for key, value in inputs.items()}))
        return concatenate(outputs)[order.argsort().tolist()]

    @property
    def export_needs_its_class(self) -> bool:  # type: ignore[override]
        return bool(self._own_parts())

    def head_input(self) -> nn.Module | None:
        """Return the module whose first output a vocabulary head reads, so that the fast paths can narrow it."""
        return None

    def describe(self) -> JsonObject:
        config = json.loads(self.transformer.config.to_json_string(use_diff=False))
        return {"stored_config": without_unsafe(config)}

    def card_metadata(self) -> JsonObject:
        return {} if self._own_parts() else {"library_name": "transformers"}

    def export(self, folder: Path, arguments: JsonObject) -> None:
        """Write transformers' own format, unless that would lose a layer of the user's. LoRA is merged, for good."""
        if self.trained_part:
            self.trained_part.merge()
        if self._own_parts():
            description = {key: value for key, value in self.describe().items() if key in arguments}
            super().export(folder, arguments | description)
        else:
            self.transformer._keys_to_ignore_on_save = set()  # Marian would leave out its positions, though they train
            self.transformer.save_pretrained(folder)
        # The tokenizer is saved next, and must not give the model an input that it would misread.
        tokenizer = arguments.get("tokenizer")
        if tokenizer is not None and not self.reads_segments:
            set_input_names(tokenizer, [name for name in tokenizer.model_input_names if name != "token_type_ids"])


def make_config(
    name: str | None, architecture: JsonObject | None, stored: JsonObject | None, tokenizer: Tokenizer
) -> PretrainedConfig:
    """A checkpoint's config, else the named model's with `architecture` changing it, else `architecture` alone."""
    from transformers import AutoConfig

    if stored:
        config = _from_checkpoint(stored)
    elif name:
        with from_hub(name, "model.args.name") as source:
            config = AutoConfig.from_pretrained(**source)
        if architecture:
            changes = _checked(architecture, config)
            config = _construct(type(config), config.to_dict() | changes)
    else:
        fields = dict(architecture or {})
        default = _config_class(fields)()
        del fields["model_type"]
        config = _construct(type(default), _from_tokenizer(default, tokenizer) | _checked(fields, default))

    if tokenizer is not None:
        _make_room(config, tokenizer, is_pretrained=bool(name and not stored))
        # This is how a decoder finds the last real token. A model of several parts keeps it with the one for text.
        config.pad_token_id = tokenizer.pad_token_id
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return config


def _make_room(config: PretrainedConfig, tokenizer: Tokenizer, is_pretrained: bool) -> None:
    """Tokens that were added to the model's own tokenizer get new embeddings, once its weights are loaded."""
    size = getattr(config.get_text_config(), "vocab_size", len(tokenizer))
    if len(tokenizer) <= size:
        return
    added = set(tokenizer.get_added_vocab().values())
    if not is_pretrained or not added.issuperset(range(size, len(tokenizer))):
        raise ConfigError(
            f"tokenizer: it has {len(tokenizer)} tokens, but the model has room for {size}. "
            "Use the model's own tokenizer."
        )
    config._grow_vocabulary_to = len(tokenizer)


def _from_checkpoint(stored: JsonObject) -> PretrainedConfig:
    fields = checked_stored_config(stored)
    try:
        return _construct(_config_class(fields), fields)
    except ConfigError as error:
        cause = str(error).removeprefix("model.args.architecture: ")
        raise CheckpointError(f"The checkpoint's stored_config cannot be used: {cause}") from None


def _config_class(fields: JsonObject) -> type[PretrainedConfig]:
    from transformers import CONFIG_MAPPING

    if "model_type" not in fields:
        raise ConfigError('model.args needs a name, or an architecture with a model_type such as "bert".')
    kind = fields["model_type"]
    if str(kind) not in CONFIG_MAPPING:
        hint = suggest(kind, CONFIG_MAPPING.keys())
        raise ConfigError(f"model.args.architecture.model_type: unknown type {kind!r}. {hint}")
    return CONFIG_MAPPING[kind]


def _from_tokenizer(default: PretrainedConfig, tokenizer: Tokenizer) -> JsonObject:
    """The fields of a new architecture that must agree with the tokenizer."""
    if tokenizer is None:
        return {}
    fields = {"vocab_size": len(tokenizer)}
    for role, fallback in {"pad": "pad", "bos": "cls", "eos": "sep", "cls": "bos", "sep": "eos"}.items():
        token_id = getattr(tokenizer, f"{role}_token_id")
        if token_id is None:
            token_id = getattr(tokenizer, f"{fallback}_token_id")
        if hasattr(default, f"{role}_token_id"):
            fields[f"{role}_token_id"] = token_id
    if default.is_encoder_decoder:
        fields["decoder_start_token_id"] = tokenizer.pad_token_id
    return fields


def _checked(fields: JsonObject, config: PretrainedConfig) -> JsonObject:
    """transformers accepts any field, so a misspelt one would silently leave the default."""
    defaults = without_unsafe(config.to_dict())
    aliases = config.attribute_map
    checked = {}
    for key, value in fields.items():
        path = f"model.args.architecture.{key}"
        field = aliases.get(key, key)
        if field not in defaults:
            raise ConfigError(f"{path}: {config.model_type} has no such field. {suggest(key, [*defaults, *aliases])}")
        default = defaults[field]
        if value is not None and type(default) is int and _LAYER_COUNT.fullmatch(field):
            value = validate(value, PositiveInt, path)
        elif value is not None and type(default) in (int, float):
            value = validate(value, int | float, path)
        checked[field] = value
    return checked


def _construct(kind: type[PretrainedConfig], fields: JsonObject) -> PretrainedConfig:
    try:
        return kind(**{key: value for key, value in fields.items() if key != "model_type"})
    except Exception as error:  # transformers' validators raise classes of their own
        raise ConfigError(f"model.args.architecture: {one_line(error)}") from None


@runtime_checkable
class PretrainedBase(Protocol):
    """What an option gives a constructor, to load the pretrained weights in its own way."""

    is_named_by_checkpoints: bool  # in place of their holding it

    def load(self, auto_class: AutoClass, config: PretrainedConfig) -> PretrainedModel: ...


def make_transformer(
    auto_class: AutoClass, config: PretrainedConfig, name: str | None, base: PretrainedBase | None = None
) -> PretrainedModel:
    """Build it with float32 weights: those of `base`, or of `name`, or else random ones."""
    if type(config) not in auto_class._model_mapping:
        raise ConfigError(f"model.args: {auto_class.__name__} does not support {config.model_type} models.")
    if base:
        model = base.load(auto_class, config)
    elif name and is_adapter_folder(name):
        model = load_option("lora").load_merged(auto_class, config, name)
    elif name:
        model = load_pretrained(auto_class, config, name)
    else:
        model = _random(auto_class, config)
    mark_as_built(model)
    return model


def _random(auto_class: AutoClass, config: PretrainedConfig) -> PretrainedModel:
    try:
        with limited_modules():
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except RunError:
        raise
    except Exception as error:  # a field with an odd value can fail in any way
        cause = shorten(repr(error), 300)
        raise ConfigError(f"model.args.architecture: transformers cannot build it: {cause}") from None

    # from_pretrained leaves nothing frozen, not even sinusoidal positions. See match_structure.
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.trainable_if_pretrained = True
    return model


def check_length(transformer: PretrainedModel, max_length: int | None, setting: str = "max_length") -> None:
    """A text that is too long for learnt positions would otherwise fail in the middle of an epoch."""
    positions = getattr(transformer.config.get_text_config(), "max_position_embeddings", None) or -1
    embeddings = getattr(transformer.base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    padding_idx = getattr(table, "padding_idx", None)
    if padding_idx is not None:  # RoBERTa numbers its positions from after the pad id
        positions -= padding_idx + 1
    if not max_length or not 0 < positions < max_length:
        return
    problem = f"data_loader.args.{setting} is {max_length}"
    if not _has_relative_positions(transformer):
        raise ConfigError(f"{problem}, but the model takes at most {positions}.")
    log.info(f"{problem}, above the {positions} that the model was made for. Its positions are relative, so it runs.")


def _has_relative_positions(transformer: PretrainedModel) -> bool:
    """DeBERTa-v3's, T5's, or rotary ones that are computed for each length."""
    config = transformer.config.get_text_config()
    if not getattr(config, "position_biased_input", True) or hasattr(config, "relative_attention_max_distance"):
        return True
    names = [name.rpartition(".")[2] for name, _ in transformer.named_buffers()]
    has_table = any("position_embeddings" in name for name, _ in transformer.named_parameters())
    return any(name.endswith("inv_freq") for name in names) and not has_table
