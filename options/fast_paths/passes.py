"""The passes of model/passes.py, without padding and without the outputs that nothing reads."""

import torch
from torch import Tensor

from model.passes import Passes
from options.fast_paths.known_code import has_only_known_code
from options.fast_paths.layers import ATTENTION
from options.fast_paths.packing import Packing
from options.fast_paths.padding_free import ENCODERS, T5, padding_free_output
from options.fast_paths.projection import narrowed_output
from utils.pretrained import PretrainedModel
from utils.tensors import host_copy, on_host, take
from utils.types import Json


class FastPasses(Passes):
    """Each gives the stock pass's result, and takes that pass for a model or an input that it does not know."""

    def sequence_logits(self, transformer: PretrainedModel, **inputs: Tensor) -> Tensor:
        if _reads_first_position(transformer) and inputs.get("input_ids") is not None:
            output = padding_free_output(transformer, _first_positions(inputs["input_ids"]), inputs)
            if output is not None:
                return output.logits
        return super().sequence_logits(transformer, **inputs)

    def sequence_logits_and_states(
        self, transformer: PretrainedModel, positions: Tensor, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        if _reads_first_position(transformer):
            first = _first_positions(positions)
            chosen = host_copy(positions)
            wanted = first | chosen
            output = padding_free_output(transformer, wanted, {**inputs, "output_hidden_states": True})
            if output is not None:
                logits = take(output.logits[:, None], first[wanted])
                return logits, take(output.hidden_states[-1], chosen[wanted])
        return super().sequence_logits_and_states(transformer, positions, **inputs)

    def token_logits(self, transformer: PretrainedModel, **inputs: Tensor) -> Tensor:
        is_real = on_host(inputs["attention_mask"]).bool()
        if transformer.config.model_type not in T5:
            output = padding_free_output(transformer, is_real, inputs)
            if output is not None:
                logits = self.head_output(output)
                return Packing(is_real, logits).pad(logits.flatten(0, 1))
        return super().token_logits(transformer, **inputs)

    def token_states(self, transformer: PretrainedModel, **inputs: Tensor) -> Tensor:
        is_real = on_host(inputs["attention_mask"]).bool()
        if transformer.config.model_type not in T5:
            output = padding_free_output(transformer, is_real, inputs)
            if output is not None:
                return Packing(is_real, output.last_hidden_state).pad(output.last_hidden_state.flatten(0, 1))
        return super().token_states(transformer, **inputs)

    def output_at(self, transformer: PretrainedModel, positions: Tensor, **inputs: Json) -> Json:
        if not inputs.get("output_hidden_states"):
            output = padding_free_output(transformer, positions, inputs)
            if output is not None:
                output.logits = output.logits.flatten(0, 1)
                return output
            if has_only_known_code(transformer):
                return narrowed_output(transformer, positions, **inputs)
        return super().output_at(transformer, positions, **inputs)

    def takes_any_shape(self, transformer: PretrainedModel) -> bool:
        return has_only_known_code(transformer)

    def packs_sequences(self, transformer: PretrainedModel) -> bool:
        return transformer.config._attn_implementation == ATTENTION and _layers_know_their_masks(transformer)


def _layers_know_their_masks(transformer: PretrainedModel) -> bool:
    """A stock layer gets the mask of its entry in `layer_types`. A packed one has only the window that it passes on."""
    config = transformer.config
    windows = {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}
    kinds = getattr(config, "layer_types", None) or []
    attentions = [vars(module) for module in transformer.modules() if "layer_idx" in vars(module)]
    return set(kinds) <= windows.keys() and all(
        attention["sliding_window"] == windows[kinds[attention["layer_idx"]]]
        for attention in attentions
        if kinds and "sliding_window" in attention
    )


def _reads_first_position(transformer: PretrainedModel) -> bool:
    """And no other."""
    return transformer.config.model_type in ENCODERS and "ForSequenceClassification" in type(transformer).__name__


def _first_positions(like: Tensor) -> Tensor:
    first = torch.zeros(like.shape, dtype=torch.bool)
    first[:, :1] = True
    return first
