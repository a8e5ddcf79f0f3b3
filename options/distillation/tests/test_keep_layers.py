"""keep_layers against the whole model, with its other layers passed over."""

import pytest
import torch
import transformers

from base.builder import Builder
from model.transformer import TransformerModel, make_config, make_transformer
from utils.errors import ConfigError

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4, "pad_token_id": 0}
SMALL |= {"initializer_range": 0.5}
LLAMA = {"intermediate_size": 16, "num_key_value_heads": 2}
EXPERTS = LLAMA | {"num_experts_per_tok": 1, "moe_intermediate_size": 16}
GLM = EXPERTS | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 2}


class Body(TransformerModel):
    def __init__(self, name=None, stored_config=None):
        super().__init__()
        config = make_config(name, None, stored_config, None)
        self.transformer = make_transformer(transformers.AutoModel, config, None if stored_config else name)

    def forward(self, ids):
        return self.transformer(ids, use_cache=False).last_hidden_state


def whole_and_kept(folder, kind, fields, layers):
    whole = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SMALL | fields))
    whole.save_pretrained(folder)
    model = {"type": "Body", "args": {"name": str(folder), "keep_layers": layers}}
    builder = Builder({"model": model, "seed": 0, "trainer": {"epochs": 1, "fast_paths": False}}, [Body])
    return whole.eval(), builder.init_obj("model", []).eval()


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("qwen3_moe", EXPERTS | {"num_experts": 2, "mlp_only_layers": [1]}),
        ("qwen3_moe", EXPERTS | {"num_experts": 2, "decoder_sparse_step": 2}),
        ("glm4_moe", GLM),
        ("gpt_neo", {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 4}),
        ("smollm3", LLAMA | {"use_sliding_window": True, "sliding_window": 4}),
        ("gpt2", {}),
    ],
)
def test_each_layer_keeps_its_own_settings(tmp_path, kind, fields):
    whole, kept = whole_and_kept(tmp_path, kind, fields, [1, 3])
    layers = whole.h if kind.startswith("gpt") else whole.layers
    for number in (0, 2):
        layers[number].forward = lambda hidden, *args, **options: (hidden, None) if kind == "gpt_neo" else hidden
    ids = torch.randint(1, 50, (2, 12), generator=torch.manual_seed(0))
    expected = whole(ids, use_cache=False).last_hidden_state
    torch.testing.assert_close(kept(ids), expected)

    rebuilt = Body(**kept.describe()).eval()
    rebuilt.load_state_dict(kept.state_dict())
    torch.testing.assert_close(rebuilt(ids), expected)


@pytest.mark.parametrize(
    ("kind", "fields", "layers"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, [1, 3]),
        ("modernbert", {"intermediate_size": 16}, [1, 3]),  # whose first layer has no norm
        ("glm4_moe", GLM, [3, 1]),
    ],
)
def test_a_layer_that_would_change_is_refused(tmp_path, kind, fields, layers):
    with pytest.raises(ConfigError, match=f"keep_layers: layer {layers[0]} "):
        whole_and_kept(tmp_path, kind, fields, layers)
    whole_and_kept(tmp_path, kind, fields, [0, 1])
