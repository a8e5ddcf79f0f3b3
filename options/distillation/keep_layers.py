"""model.args.keep_layers: the config and the weights of a model with only some of its layers."""

import inspect
import re
from typing import Protocol, runtime_checkable

from pydantic import NonNegativeInt
from torch import Tensor, nn

from base.base_model import model_hook
from base.builder import Builder, describe
from base.weights import frozen_names, load_weights, match_structure
from model.transformer import TransformerModel
from options.distillation.quiet import silenced
from utils.config.binding import Binding
from utils.config.paths import args_of
from utils.errors import ConfigError, format_names, suggest
from utils.pretrained import PretrainedModel
from utils.types import Json, JsonObject
from utils.validation import validate

_PATH = "model.args.keep_layers"
# The fields in which architectures count each stack's layers.
_COUNTS = {
    "encoder": ("encoder_layers", "num_encoder_layers", "num_layers"),
    "decoder": ("decoder_layers", "num_decoder_layers"),
}
_PER_LAYER = re.compile(r".*layer_types|no_rope_layers|attention_(window|layers)")  # lists with an entry for each
_SHARED = "relative_attention_bias"  # T5's first layer holds the position bias of them all, so that stays in its place
_SETTINGS = (bool, int, float, str, type(None))


@runtime_checkable
class ChoosesLayers(Protocol):
    """A model that is no TransformerModel, and can keep some of its layers."""

    def with_layers(self, chosen: Json) -> tuple[JsonObject, dict[str, Tensor]]:
        """Return the description of this model with only those layers, and weights for it."""


def check_model(binding: Binding) -> None:
    """Check the setting, before anything slow is built."""
    kind = binding.target
    if not (inspect.isclass(kind) and issubclass(kind, TransformerModel | ChoosesLayers)):
        raise ConfigError(f"{_PATH}: unknown key. It is for a TransformerModel, and {kind.__name__} is none.")
    binding.reserved["keep_layers"] = validate(binding.reserved["keep_layers"], list[int] | JsonObject, _PATH)


def with_kept_layers(builder: Builder, whole: nn.Module, binding: Binding, args: tuple[object, ...]) -> nn.Module:
    """Build the smaller model from its description, just as it will be built from its checkpoints."""
    chosen = binding.reserved["keep_layers"]
    if chosen == args_of(builder.stored.get("config", {}), "model").get("keep_layers"):  # as --init's model has been
        return whole
    if part := model_hook(whole, "trained_part"):
        part.merge()
    lists: dict[str, list[int]] = {}
    if isinstance(whole, ChoosesLayers):
        description, weights = whole.with_layers(chosen)
    else:
        assert isinstance(whole, TransformerModel)  # as check_model has seen
        description = describe(whole)
        lists = _keep_in_config(whole.transformer, description["stored_config"], chosen)
        weights = whole.state_dict()
        for name, layers in lists.items():
            _renumber(weights, f"transformer.{name}", layers)

    builder.model_arguments |= description
    with silenced():
        model = binding.build(args, builder.model_arguments, {})
    for name, layers in lists.items():
        _check_alike(whole.get_submodule(f"transformer.{name}"), model.get_submodule(f"transformer.{name}"), layers)
    state = {name: weights.get(name, own) for name, own in model.state_dict().items()}
    match_structure(model, {"state_dict": state, "frozen": frozen_names(whole)})
    load_weights(model, {"state_dict": state})
    return model


def _keep_in_config(transformer: PretrainedModel, config: JsonObject, chosen: Json) -> dict[str, list[int]]:
    """Change `config`, which is the transformer's as JSON data. Return the layers to keep of each named list."""
    kept: dict[str, list[int]] = {}
    for stack, field, layers in _stacks(transformer, config, chosen):
        count = config[field]
        _check(layers, count)
        lists = _layer_lists(transformer, stack, count)
        if not lists:
            raise ConfigError(f"{_PATH}: {config['model_type']} keeps no list of its {count} layers to choose from.")
        kept |= dict.fromkeys(lists, layers)
        config[field] = len(layers)
        _renumber_settings(config, layers, count)
    return kept


def _renumber_settings(config: JsonObject, layers: list[int], count: int) -> None:
    """Have the settings that go by a layer's number follow the layer. `_check_alike` finds any that this misses."""
    for key, value in config.items():
        if _PER_LAYER.fullmatch(key) and isinstance(value, list) and len(value) == count:
            config[key] = [value[layer] for layer in layers]
    if "attention_types" in config:  # from which GPT-Neo makes attention_layers
        config["attention_types"] = [[config["attention_layers"], 1]]

    # A mixture of experts may have dense layers among the others.
    if config.get("first_k_dense_replace"):
        config["first_k_dense_replace"] = sum(layer < config["first_k_dense_replace"] for layer in layers)
    if step := "mlp_only_layers" in config and config.get("decoder_sparse_step"):
        dense = [layer for layer in layers if layer in (config["mlp_only_layers"] or []) or (layer + 1) % step]
        config |= {"mlp_only_layers": [layers.index(layer) for layer in dense], "decoder_sparse_step": 1}


def _stacks(transformer: PretrainedModel, config: JsonObject, chosen: Json) -> list[tuple[nn.Module, str, list[int]]]:
    """Each module to cut, with the config's field for its number of layers, and those to keep."""
    if not transformer.config.is_encoder_decoder:
        if isinstance(chosen, dict):
            raise ConfigError(
                f"{_PATH}: {config['model_type']} has one stack of layers, so give a list such as [0, 2]."
            )
        field = transformer.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
        return [(transformer, _count_field(config, (field,)), validate(chosen, list[NonNegativeInt], _PATH))]

    if not isinstance(chosen, dict):
        chosen = {"encoder": chosen, "decoder": chosen}
    stacks = []
    for side, layers in chosen.items():
        if side not in _COUNTS:
            raise ConfigError(f"{_PATH}.{side}: unknown key. {suggest(side, _COUNTS)}")
        if layers is not None:
            stack = getattr(transformer, f"get_{side}")()
            stacks.append(
                (stack, _count_field(config, _COUNTS[side]), validate(layers, list[NonNegativeInt], f"{_PATH}.{side}"))
            )
    return stacks


def _count_field(config: JsonObject, candidates: tuple[str, ...]) -> str:
    for field in candidates:
        if isinstance(config.get(field), int):
            return field
    raise ConfigError(f"{_PATH}: the config of {config['model_type']} has no {format_names(candidates)}.")


def _check(layers: list[int], count: int) -> None:
    if not layers or len(set(layers)) < len(layers) or max(layers) >= count:
        raise ConfigError(f"{_PATH}: expected one or more different layers from 0 to {count - 1}, got {layers}.")


def _layer_lists(transformer: PretrainedModel, stack: nn.Module, count: int) -> list[str]:
    """The names of the outermost lists of that length. XLM has one for each part of a layer."""
    inside = set(stack.modules())
    names: list[str] = []
    for name, module in transformer.named_modules():
        is_nested = any(name.startswith(f"{outer}.") for outer in names)
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == count and not is_nested:
            names.append(name)
    return names


def _renumber(state: dict[str, Tensor], prefix: str, layers: list[int]) -> None:
    original = dict(state)
    for place, layer in enumerate(layers):
        for name, tensor in original.items():
            if name.startswith(f"{prefix}.{layer}."):
                state[name.replace(f"{prefix}.{layer}.", f"{prefix}.{place}.", 1)] = tensor


def _check_alike(before: Json, after: Json, layers: list[int]) -> None:
    """Refuse a layer that would compute something else in its new place. `before` and `after` are lists of layers."""
    for place, layer in enumerate(layers):
        old, new = _traits(before[layer]), _traits(after[place])
        renumbered = [(layer, place), (len(before), len(after))]
        for name in old | new:
            values = old.get(name), new.get(name)
            is_renumbered = type(values[0]) is int and values in renumbered
            if values[0] != values[1] and not is_renumbered and _SHARED not in name:
                raise ConfigError(
                    f"{_PATH}: layer {layer} cannot become layer {place}, as in this architecture its "
                    f"{name.lstrip('.') or 'kind'} goes by its number. Choose layers that keep their places."
                )


def _traits(layer: nn.Module) -> dict[str, object]:
    """Return what decides a layer's result besides its weights: the kinds of its parts, their settings and shapes."""
    traits: dict[str, object] = {name: weight.shape for name, weight in layer.named_parameters(remove_duplicate=False)}
    for name, module in layer.named_modules():
        traits[name] = type(module).__name__
        for key, value in vars(module).items():
            if (
                isinstance(value, _SETTINGS)
                and not key.startswith("_")
                and key not in ("training", "built_as", "layer_id")
            ):
                traits[f"{name}.{key}"] = value
    return traits
