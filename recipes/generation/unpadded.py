"""A decoder-only model's pass over a batch as one row with no padding, in which no example attends to another."""

import torch
from torch import Tensor

from utils.pretrained import PretrainedModel
from utils.tensors import on_host, take, to_device

# In these, only attention mixes positions, and `logits_of` is all that follows the body. Each is tested.
ARCHITECTURES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "phi", "phi3", "olmo2", "olmo3"),
    *("gemma", "gemma2", "gemma3_text", "granite", "cohere", "starcoder2", "gpt2", "gpt_neox"),
)


def is_known(transformer: PretrainedModel) -> bool:
    config = transformer.config
    mixes_rows = getattr(config, "output_router_logits", False)
    looks_ahead = getattr(config, "use_bidirectional_attention", False) or getattr(config, "is_causal", None) is False
    return config.model_type in ARCHITECTURES and not mixes_rows and not looks_ahead


def hidden_states_at(transformer: PretrainedModel, wanted: Tensor, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Each [batch, length], padded on the right -> [wanted, width], in the order of `tensor[wanted]`."""
    is_real = on_host(attention_mask).bool()
    places = torch.arange(is_real.shape[1], device=is_real.device).expand_as(is_real)
    positions = to_device(places[is_real][None], input_ids.device)
    lengths = is_real.sum(1).tolist()
    states = unmasked_states(transformer, take(input_ids, is_real)[None], positions, sequence_lengths=lengths)
    return take(states, wanted[is_real][None])


def padded_hidden_states(transformer: PretrainedModel, input_ids: Tensor) -> Tensor:
    """For a GPU. No real token looks ahead to padding on its right, so attention needs no mask, and is faster."""
    length = input_ids.shape[1]
    positions = torch.arange(length, device=input_ids.device)[None]
    return unmasked_states(transformer, input_ids, positions, sequence_lengths=[length])


def unmasked_states(transformer: PretrainedModel, input_ids: Tensor, positions: Tensor, **attention: object) -> Tensor:
    """The last hidden states. `attention` tells the attention in options/fast_paths/layers.py what each token sees."""
    output = transformer.base_model(
        input_ids=input_ids,
        position_ids=positions,
        attention_mask=input_ids.new_zeros(1, 1, 0, 0).bool(),  # or transformers would make one of tokens x tokens
        use_cache=False,
        **attention,
    )
    return output.last_hidden_state


def logits_of(transformer: PretrainedModel, hidden: Tensor) -> Tensor:
    """[positions, width] -> [positions, vocabulary], as the model's own forward pass ends."""
    config = transformer.config
    logits = transformer.get_output_embeddings()(hidden)
    if config.model_type == "cohere":
        return logits * config.logit_scale
    if config.model_type == "granite":
        return logits / config.logits_scaling
    if cap := getattr(config, "final_logit_softcapping", None):
        return (logits / cap).tanh() * cap
    return logits
