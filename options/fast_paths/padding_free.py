"""A forward pass with no padding, and with the last layer computed only at the positions that are read.

The transformer's own code runs, with each real token as a row of its own. The attention in layers.py puts
the examples together again. A model or an input that this does not know is left to the stock pass.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from options.fast_paths.known_code import has_only_known_code
from options.fast_paths.layers import ATTENTION
from options.fast_paths.packing import AttentionLayout, Packing
from utils.pretrained import PretrainedModel
from utils.tensors import host_copy, to_device
from utils.types import Built

# In these, only attention mixes positions. Each is tested.
ENCODERS = ("bert", "distilbert", "electra", "roberta", "xlm-roberta", "camembert")
T5 = ("t5", "mt5")
_LAYERS = dict.fromkeys(ENCODERS, "encoder.layer") | {"distilbert": "transformer.layer", "gpt2": "h"}
_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "decoder_input_ids", "use_cache", "output_hidden_states"}

Arguments = tuple[tuple[Built, ...], dict[str, Built]]


def allow_padding_free(transformer: PretrainedModel) -> None:
    """Call once, after `speed_up_layers`. The hooks do nothing in a stock pass."""
    config = transformer.config
    if config.model_type in T5:
        for module in transformer.modules():
            if hasattr(module, "has_relative_attention_bias"):
                module.register_forward_pre_hook(_before_t5_attention, with_kwargs=True)
    elif config.model_type in _LAYERS:
        for layer in transformer.base_model.get_submodule(_LAYERS[config.model_type])[-1:]:
            layer.register_forward_pre_hook(_before_last_layer, with_kwargs=True)


def padding_free_output(transformer: PretrainedModel, wanted: Tensor, inputs: Mapping[str, Built]) -> Built:
    """The output of a head that is given [wanted positions, 1, width].

    `wanted` is bool [batch, length]. None means that this needs the stock pass.
    """
    inputs = {name: value for name, value in inputs.items() if value is not None}
    if torch.compiler.is_compiling() or not _takes(inputs) or not _is_known(transformer):
        return None
    is_real = torch.ones(inputs["input_ids"].shape, dtype=torch.bool)
    if "attention_mask" in inputs:
        is_real = host_copy(inputs["attention_mask"]).bool()
    wanted = host_copy(wanted)
    if not wanted.any() or not is_real.any(1).all():
        return None
    if transformer.config.model_type in T5:
        return _t5_pass(transformer, is_real, wanted, inputs)
    return _one_stack_pass(transformer, is_real, wanted, inputs)


def _takes(inputs: Mapping[str, Built]) -> bool:
    if "input_ids" not in inputs or not inputs.keys() <= _INPUTS:
        return False
    per_token = inputs.keys() & {"attention_mask", "token_type_ids"}
    return all(inputs[name].shape == inputs["input_ids"].shape for name in per_token)


def _is_known(transformer: PretrainedModel) -> bool:
    config = transformer.config
    if config.model_type not in (*_LAYERS, *T5) or config._attn_implementation != ATTENTION:
        return False
    if config.chunk_size_feed_forward or getattr(config, "is_causal", None) is not None:
        return False
    if getattr(config, "is_decoder", False) or getattr(config, "add_cross_attention", False):
        return False
    if config.model_type in T5:
        return _has_t5_hooks(transformer) and has_only_known_code(transformer)
    return _can_narrow_last_layer(transformer) and has_only_known_code(transformer)


def _has_t5_hooks(transformer: PretrainedModel) -> bool:
    attentions = [module for module in transformer.modules() if hasattr(module, "has_relative_attention_bias")]
    return all(
        _before_t5_attention in attention._forward_pre_hooks.values()
        and attention.config._attn_implementation == ATTENTION
        for attention in attentions
    )


def _can_narrow_last_layer(transformer: PretrainedModel) -> bool:
    for layer in transformer.base_model.get_submodule(_LAYERS[transformer.config.model_type])[-1:]:
        checkpointing = getattr(layer, "_gradient_checkpointing_func", None)
        is_reentrant = getattr(checkpointing, "keywords", {}).get("use_reentrant")  # which takes no tensor by keyword
        return _before_last_layer in layer._forward_pre_hooks.values() and not is_reentrant
    return False


def _is_padded_on_right(is_real: Tensor) -> bool:
    return bool((is_real[:, :-1] >= is_real[:, 1:]).all())


def _key_mask(keys: Packing, is_real: Tensor, device: torch.device) -> Tensor | None:
    if keys.indices is None:
        return None
    return to_device(is_real[:, None, None, :], device)


def _unused_mask(like: Tensor) -> Tensor:
    """transformers leaves a mask of four dimensions alone."""
    return like.new_zeros(1, 1, 0, 0, dtype=torch.bool)


# BERT and its kin, and GPT-2


@dataclass(frozen=True)
class _LastLayer:
    wanted: Tensor  # indices into the real tokens
    layout: AttentionLayout


def _one_stack_pass(
    transformer: PretrainedModel, is_real: Tensor, wanted: Tensor, inputs: Mapping[str, Built]
) -> Built:
    is_causal = transformer.config.model_type == "gpt2"
    if (wanted & ~is_real).any() or (is_causal and not _is_padded_on_right(is_real)):
        return None
    ids = inputs["input_ids"]
    tokens = Packing(is_real, ids)
    if is_causal:
        layout = AttentionLayout(tokens, tokens, is_causal=True)
        queries = Packing(wanted, ids)
    else:
        layout = AttentionLayout(tokens, tokens, _key_mask(tokens, is_real, ids.device))
        counts = wanted.sum(1, keepdim=True)
        queries = Packing(torch.arange(int(counts.max())) < counts, ids)  # a query's place does not matter here
    last_layer = _LastLayer(
        to_device(wanted[is_real].nonzero().squeeze(1), ids.device), replace(layout, queries=queries)
    )

    packed = dict(inputs, position_ids=_position_ids(transformer, ids), attention_mask=_unused_mask(ids))
    for name in packed.keys() & {"input_ids", "token_type_ids", "position_ids"}:
        packed[name] = tokens.unpad(packed[name])[:, None]
    return transformer(**packed, layout=layout, last_layer=last_layer)


def _position_ids(transformer: PretrainedModel, ids: Tensor) -> Tensor:
    pad_id = getattr(getattr(transformer.base_model, "embeddings", None), "padding_idx", None)
    if pad_id is None:
        return torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    is_token = ids != pad_id  # RoBERTa numbers its positions from after the pad id
    return is_token.cumsum(1) * is_token + pad_id


def _before_last_layer(layer: nn.Module, args: tuple[Built, ...], kwargs: dict[str, Built]) -> Arguments | None:
    """The layer goes on with the wanted positions. The others are needed only for their keys and values."""
    last_layer = kwargs.get("last_layer")
    if last_layer is None:
        return None
    hidden, *other_args = args
    wanted = hidden.index_select(0, last_layer.wanted)
    return (wanted, *other_args), kwargs | {"layout": last_layer.layout, "keys_values": _keys_values(layer, hidden)}


def _keys_values(layer: Built, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Each [tokens, 1, width]."""
    if hasattr(layer, "ln_1"):  # GPT-2
        _, keys, values = layer.attn.c_attn(layer.ln_1(hidden)).chunk(3, dim=2)
        return keys, values
    if hasattr(layer.attention, "k_lin"):  # DistilBERT
        return layer.attention.k_lin(hidden), layer.attention.v_lin(hidden)
    return layer.attention.self.key(hidden), layer.attention.self.value(hidden)


# T5


@dataclass(frozen=True)
class _T5Layouts:
    encoder: AttentionLayout
    decoder: AttentionLayout
    cross: AttentionLayout


def _t5_pass(transformer: PretrainedModel, is_real: Tensor, wanted: Tensor, inputs: Mapping[str, Built]) -> Built:
    if "decoder_input_ids" not in inputs or not _is_padded_on_right(wanted):
        return None
    ids = inputs["input_ids"]
    source = Packing(is_real, ids)
    target = Packing(wanted, ids)
    mask = _key_mask(source, is_real, ids.device)
    layouts = _T5Layouts(
        encoder=AttentionLayout(source, source, mask),
        decoder=AttentionLayout(target, target, is_causal=True),
        cross=AttentionLayout(target, source, mask),
    )
    return transformer(
        input_ids=source.unpad(ids)[:, None],
        decoder_input_ids=target.unpad(inputs["decoder_input_ids"])[:, None],
        attention_mask=_unused_mask(ids),
        decoder_attention_mask=_unused_mask(ids),
        use_cache=False,
        t5_layouts=layouts,
    )


def _before_t5_attention(attention: Built, args: tuple[Built, ...], kwargs: dict[str, Built]) -> Arguments | None:
    """Gives it its layout, and a position bias for the padded length, which it cannot tell from its input."""
    layouts = kwargs.get("t5_layouts")
    if layouts is None:
        return None
    layout = layouts.encoder
    if kwargs.get("key_value_states") is not None:
        layout = layouts.cross
    elif attention.is_decoder:
        layout = layouts.decoder

    bias = kwargs.get("position_bias")  # which the first layer hands on to the others
    if bias is None and attention.has_relative_attention_bias:
        bias = attention.compute_bias(layout.queries.shape[1], layout.keys.shape[1])
    elif bias is None:
        bias = args[0].new_zeros(1, 1, layout.queries.shape[1], layout.keys.shape[1])
    return args, kwargs | {"layout": layout, "position_bias": bias}
