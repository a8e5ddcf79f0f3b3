"""What the recipes built on transformers share: starting from a name, an architecture or a checkpoint."""

import json
from pathlib import Path
from typing import Any

import torch

from base import BaseModel
from model.fast_layers import speed_up
from utils.config.arguments import conform
from utils.errors import ConfigError, listing, one_line, suggest
from utils.log import log
from utils.pretrained import Tokenizer, from_hub, without_unsafe


class TransformerModel(BaseModel):
    """Holds a transformers model as `transformer`, the same name in every recipe, so that --init finds its weights."""

    transformer: Any

    @property
    def reads_segments(self) -> bool:
        """Whether it takes token_type_ids, which the tokenizer may give all the same."""
        return getattr(self.transformer.config, "type_vocab_size", 0) > 1

    def describe(self) -> dict[str, Any]:
        return {"stored_config": without_unsafe(json.loads(self.transformer.config.to_json_string(use_diff=False)))}

    def card_metadata(self) -> dict[str, Any]:
        return {"library_name": "transformers"}

    def export(self, folder: Path, arguments: dict[str, Any]) -> None:
        """In transformers' own format, to be loaded by its Auto classes."""
        self.transformer.save_pretrained(folder)
        if (tokenizer := arguments.get("tokenizer")) is not None and not self.reads_segments:  # it is saved next
            names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names


def make_config(
    name: str | None, architecture: dict[str, Any] | None, stored: dict[str, Any] | None, tokenizer: Tokenizer
) -> Any:
    """A checkpoint's config, else the named model's with `architecture` changing it, else `architecture` alone."""
    from transformers import CONFIG_MAPPING, AutoConfig

    fields = without_unsafe(stored) if stored else dict(architecture or {})
    if name and not stored:
        with from_hub(name, "model.args.name") as source:
            config = AutoConfig.from_pretrained(**source)
        if fields:
            config = _construct(type(config), config.to_dict() | _checked(fields, config))
    elif "model_type" not in fields:
        raise ConfigError('model.args needs a name, or an architecture with a model_type such as "bert".')
    elif (kind := fields.pop("model_type")) not in CONFIG_MAPPING:
        raise ConfigError(
            f"model.args.architecture.model_type: unknown type {kind!r}. {suggest(kind, CONFIG_MAPPING.keys())}"
        )
    elif stored:
        config = _construct(CONFIG_MAPPING[kind], fields)
    else:
        default = CONFIG_MAPPING[kind]()
        config = _construct(type(default), _from_tokenizer(default, tokenizer) | _checked(fields, default))
    if tokenizer is not None:
        if len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
            raise ConfigError(
                f"tokenizer: it has {len(tokenizer)} tokens, but the model has room for {config.vocab_size}. "
                "Use the model's own tokenizer."
            )
        config.pad_token_id = tokenizer.pad_token_id  # how a decoder finds the last real token
    return config


def _from_tokenizer(default: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    if tokenizer is None:
        return {}
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos", "cls", "sep")}
    for role, stand_in in (("bos", "cls"), ("eos", "sep"), ("cls", "bos"), ("sep", "eos")):
        if ids[f"{role}_token_id"] is None:
            ids[f"{role}_token_id"] = ids[f"{stand_in}_token_id"]
    fields = {"vocab_size": len(tokenizer)} | {key: value for key, value in ids.items() if hasattr(default, key)}
    return fields | ({"decoder_start_token_id": tokenizer.pad_token_id} if default.is_encoder_decoder else {})


def _checked(fields: dict[str, Any], config: Any) -> dict[str, Any]:
    """transformers accepts any field, so a misspelt one would silently leave the default."""
    known, aliases, checked = without_unsafe(config.to_dict()), config.attribute_map, {}
    for key, value in fields.items():
        path, real = f"model.args.architecture.{key}", aliases.get(key, key)
        if real not in known:
            raise ConfigError(f"{path}: {config.model_type} has no such field. {suggest(key, [*known, *aliases])}")
        kind = type(known[real])
        checked[real] = (
            conform(value, int | float if kind is int else float, path)
            if kind in (int, float) and value is not None
            else value
        )
    return checked


def _construct(kind: Any, fields: dict[str, Any]) -> Any:
    try:
        return kind(**{key: value for key, value in fields.items() if key != "model_type"})
    except Exception as error:  # transformers' validators raise classes of their own
        raise ConfigError(f"model.args.architecture: {one_line(error)}") from None


def make_transformer(auto_class: Any, config: Any, name: str | None) -> Any:
    """With float32 weights: those of `name`, or else random ones."""
    if type(config) not in auto_class._model_mapping:
        raise ConfigError(f"model.args: {auto_class.__name__} does not support {config.model_type} models.")
    model = _pretrained(auto_class, config, name) if name else _random(auto_class, config)
    speed_up(model)
    return model


def _random(auto_class: Any, config: Any) -> Any:
    try:
        return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except (ValueError, KeyError, ArithmeticError, RuntimeError, AssertionError) as error:
        raise ConfigError(f"model.args.architecture: transformers cannot build it: {error!r}") from None


def _pretrained(auto_class: Any, config: Any, name: str) -> Any:
    with from_hub(name, "model.args.name") as source:
        model, loading = auto_class.from_pretrained(
            **source, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
        )
    resized = sorted(entry[0] for entry in loading["mismatched_keys"])
    if inner := [key for key in resized if key.startswith(f"{model.base_model_prefix}.")]:
        raise ConfigError(f"model.args.architecture does not fit the weights of {name}: {listing(inner, 3)}.")
    if len(loading["missing_keys"]) > len(model.state_dict()) / 2:
        found = listing(sorted(loading["unexpected_keys"]), 3)
        raise ConfigError(
            f"model.args.name: {name} lacks most of this model's weights. It has others, such as {found}."
        )
    if resized:
        log.warning("The head of %s has another number of labels, so it gets a new head: %s.", name, listing(resized))
    if loading["missing_keys"]:
        log.info("Newly initialised, as %s lacks them: %s.", name, listing(sorted(loading["missing_keys"])))
    return model


def check_length(transformer: Any, max_length: int | None, setting: str = "max_length") -> None:
    """A text that is too long for learnt positions would otherwise fail in the middle of an epoch."""
    positions = getattr(transformer.config, "max_position_embeddings", None) or -1
    table = getattr(getattr(transformer.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa numbers its positions from after the pad id
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    if max_length and 0 < positions < max_length:
        raise ConfigError(f"data_loader.args.{setting} is {max_length}, but the model takes at most {positions}.")
