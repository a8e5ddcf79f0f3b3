"""Packed weights against the stock layers. They are forced here, whatever the processor."""

import pytest
import torch

from options.fast_paths import layers
from options.fast_paths.known_code import has_only_known_code
from options.fast_paths.packed_weights import pack_weights
from options.fast_paths.tests.test_speed import MODELS, inputs, stock

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(layers, "onednn_is_faster", lambda: True)


def packed(kind):
    model = stock(kind).eval()
    layers.speed_up_layers(model)
    pack_weights(model)
    return model


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_a_model_gives_the_stock_logits_and_holds_no_weight_twice(kind):
    plain, model = stock(kind).eval(), packed(kind)
    torch.testing.assert_close(model(**inputs(kind)).logits, plain(**inputs(kind)).logits, rtol=1e-4, atol=1e-4)
    assert has_only_known_code(model)
    assert len(list(plain.parameters())) - len(list(model.parameters())) >= 2 * 4  # layers, and matrices in each
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert is_tied == plain.config.tie_word_embeddings


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 0, 16), (2, 3, 4, 16)])
@pytest.mark.parametrize(
    ("kind", "name"), [("llama", "model.layers.0.mlp.up_proj"), ("gpt2", "transformer.h.0.mlp.c_fc")]
)
def test_a_layer_takes_any_input_and_its_weight_reads_as_before(kind, name, shape):
    plain, layer = (model.get_submodule(name) for model in (stock(kind), packed(kind)))
    torch.testing.assert_close(layer.weight * 1, plain.weight, rtol=0, atol=0)
    values = torch.randn(*shape[:-1], 32)[..., ::2]
    expected = values @ (plain.weight if kind == "gpt2" else plain.weight.T)  # their biases start at zero
    with torch.no_grad():
        torch.testing.assert_close(layer(values), expected)
    torch.testing.assert_close(layer(values.requires_grad_()), expected)
