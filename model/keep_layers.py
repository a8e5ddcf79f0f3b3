"""model.args.keep_layers: the config and the weights of a model with only some of its layers."""

import copy
import re

from torch import Tensor, nn

from utils.config.arguments import Count, conform
from utils.errors import ConfigError, listing, suggest
from utils.log import log
from utils.pretrained import PretrainedModel
from utils.types import Json, JsonObject

_PATH = "model.args.keep_layers"
# The fields in which architectures count each stack's layers.
_COUNTS = {
    "encoder": ("encoder_layers", "num_encoder_layers", "num_layers"),
    "decoder": ("decoder_layers", "num_decoder_layers"),
}
_PER_LAYER = re.compile(r".*layer_types|no_rope_layers|attention_window")  # lists with an entry for each layer


def keep_layers(transformer: PretrainedModel, config: JsonObject, chosen: Json) -> tuple[JsonObject, dict[str, Tensor]]:
    """`config` is the transformer's, as JSON data. The weights come by their new names."""
    config = copy.deepcopy(config)
    state = transformer.state_dict()
    for stack, field, layers in _stacks(transformer, config, chosen):
        count = config[field]
        _check(layers, count)
        lists = _layer_lists(transformer, stack, count)
        if not lists:
            raise ConfigError(f"{_PATH}: {config['model_type']} keeps no list of its {count} layers to choose from.")
        for name in lists:
            _renumber(state, name, layers)
        config[field] = len(layers)
        for key, value in config.items():
            if _PER_LAYER.fullmatch(key) and isinstance(value, list) and len(value) == count:
                config[key] = [value[layer] for layer in layers]
    return config, state


def _stacks(transformer: PretrainedModel, config: JsonObject, chosen: Json) -> list[tuple[nn.Module, str, list[int]]]:
    """Each module to cut, with the config's field for its number of layers, and those to keep."""
    if not transformer.config.is_encoder_decoder:
        if isinstance(chosen, dict):
            raise ConfigError(
                f"{_PATH}: {config['model_type']} has one stack of layers, so give a list such as [0, 2]."
            )
        field = transformer.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
        return [(transformer, _count_field(config, (field,)), conform(chosen, list[Count], _PATH))]

    if not isinstance(chosen, dict):
        chosen = {"encoder": chosen, "decoder": chosen}
    stacks = []
    for side, layers in chosen.items():
        if side not in _COUNTS:
            raise ConfigError(f"{_PATH}.{side}: unknown key. {suggest(side, _COUNTS)}")
        if layers is not None:
            stack = getattr(transformer, f"get_{side}")()
            stacks.append((stack, _count_field(config, _COUNTS[side]), conform(layers, list[Count], f"{_PATH}.{side}")))
    return stacks


def _count_field(config: JsonObject, candidates: tuple[str, ...]) -> str:
    for field in candidates:
        if isinstance(config.get(field), int):
            return field
    raise ConfigError(f"{_PATH}: the config of {config['model_type']} has no {listing(candidates)}.")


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
    """What only a place has stays there: T5's first layer holds the position bias of them all."""
    original = dict(state)
    for place, layer in enumerate(layers):
        for name, tensor in original.items():
            if name.startswith(f"{prefix}.{layer}."):
                new_name = name.replace(f"{prefix}.{layer}.", f"{prefix}.{place}.", 1)
                state[new_name] = tensor
                if new_name not in original and layer != 0:
                    log.warning(f"{_PATH}: {name} is lost, as this architecture's layer {place} has no such part.")
