"""However a config spells its sliding windows, a packed pass gives the stock one's result or is not taken."""

import pytest
import torch
import transformers

from options.fast_paths.layers import speed_up_layers
from options.fast_paths.passes import FastPasses
from recipes.generation.unpadded import ARCHITECTURES, hidden_states_at

SIZE = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "moe_intermediate_size": 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
SPELLINGS = [
    {},
    {"use_sliding_window": True},
    MIXED | {"use_sliding_window": True},
    MIXED | {"use_sliding_window": False},
]


@pytest.mark.parametrize("kind", dict.fromkeys(["smollm3", "mistral", "qwen3", "olmo3", *ARCHITECTURES]))
@pytest.mark.quick_cases(4)
@torch.no_grad()
def test_a_packed_pass_has_the_stock_windows(kind):
    ids = torch.randint(1, 20, (2, 9))
    mask = torch.arange(9) < torch.tensor([[6], [9]])
    packed = 0
    for fields in SPELLINGS:
        try:
            fields = SIZE | HEADS | fields | {"sliding_window": 3, "initializer_range": 0.5}
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **fields))
            expected = model.eval().base_model(ids, attention_mask=mask, use_cache=False).last_hidden_state[mask]
        except ValueError:  # transformers takes no such config
            continue
        speed_up_layers(model)
        if FastPasses().packs_sequences(model):
            packed += 1
            torch.testing.assert_close(hidden_states_at(model, mask, ids, mask), expected, atol=1e-4, rtol=1e-4)
    assert packed or kind == "gemma2"  # whose attention caps its scores
