"""Matrix products through oneDNN, against torch's own. They are forced here, whatever the processor and the size."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from options.fast_paths import layers as fast_layers
from options.fast_paths import onednn, vocabulary_layers
from options.fast_paths.known_code import has_only_known_code
from options.fast_paths.onednn import onednn_is_faster
from options.fast_paths.tests.test_speed import MODELS, gradients, inputs, stock
from options.lora.half_weights import allow_half_weights

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The shape of each product that oneDNN computes."""
    for module in (onednn, fast_layers):
        monkeypatch.setattr(module, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(onednn, "SMALLEST", 1)
    monkeypatch.setattr(vocabulary_layers, "SLICE", 16)
    shapes = []
    multiply = torch.ops.mkldnn._linear_pointwise

    def recorded(*args):
        result = multiply(*args)
        shapes.append(tuple(result.shape))
        return result

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", recorded)
    torch.manual_seed(0)
    return shapes


def whole_numbers(*shape):
    """Sums of 130 of their products are exact in float32, while bf16 could not even hold the numbers."""
    return torch.randint(-350, 350, shape).float()


LAYOUTS = {
    "rows": lambda rows, columns: whole_numbers(rows, columns),
    "columns": lambda rows, columns: whole_numbers(columns, rows).T,
    "gaps": lambda rows, columns: whole_numbers(2 * rows, 2 * columns)[1::2, 1::2],
    "repeated": lambda rows, columns: whole_numbers(columns).expand(rows, columns),
}


def test_every_layout_gives_the_exact_product_and_gradients(calls):
    for layouts, (rows, inner, columns) in itertools.product(
        itertools.product(LAYOUTS.values(), repeat=3), [(70, 130, 90), (5, 1, 3), (5, 3, 1)]
    ):
        left, right, gradient = layouts[0](rows, inner), layouts[1](inner, columns), layouts[2](rows, columns)
        ours = [tensor.requires_grad_() for tensor in (left, right, whole_numbers(2 * columns)[::2])]
        exact = [tensor.detach().double().requires_grad_() for tensor in ours]
        calls.clear()
        found = onednn.product(*ours)
        expected = exact[0] @ exact[1] + exact[2]
        assert calls == [(rows, columns)]
        torch.testing.assert_close(
            [found, *torch.autograd.grad(found, ours, gradient)],
            [expected, *torch.autograd.grad(expected, exact, gradient.double())],
            check_dtype=False,
            rtol=0,
            atol=0,
        )


@pytest.mark.parametrize("rows", [2, 3])  # fewer positions than the width, and more
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_has_the_stock_gradient_and_its_copies_do(kind, rows, calls):
    batches = [{name: value[:rows] for name, value in inputs(kind, seed).items()} for seed in range(2)]
    plain, fast = stock(kind).eval(), stock(kind).eval()
    fast_layers.speed_up_layers(fast)
    assert has_only_known_code(fast)
    expected = gradients(plain, batches)
    assert not calls
    for model in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast):
        calls.clear()
        torch.testing.assert_close(gradients(model, batches), expected, rtol=1e-4, atol=1e-5)
        assert len(calls) >= 2 * 2 * 4 * 3  # batches, layers, linear layers in each, and products for each


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_frozen_weights_in_half_precision_use_it_too(kind, calls):
    plain, half = (stock(kind).eval().bfloat16().float().requires_grad_(False) for _ in range(2))
    for weight in allow_half_weights(half, with_vocabulary=False):
        weight.data = weight.data.bfloat16()
    results = []
    for model in (plain, half):
        assert not calls
        embedded = model.get_input_embeddings()(inputs(kind)["input_ids"]).requires_grad_()
        logits = model(inputs_embeds=embedded).logits
        results.append([logits, torch.autograd.grad(logits.square().mean(), embedded)])
    assert len(calls) >= 2 * 4 * 2  # layers, linear layers in each, and passes
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_second_and_batched_derivatives_are_torchs():
    tensors = [torch.randn(*shape, requires_grad=True) for shape in [(2, 3, 4), (5, 4), (5,)]]
    directions = torch.randn(6, 2, 3, 5)
    results = []
    for linear in (onednn.linear, F.linear):
        first = torch.autograd.grad(linear(*tensors).sin().sum(), tensors, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), tensors)
        batched = torch.autograd.grad(linear(*tensors).relu_(), tensors, directions, is_grads_batched=True)
        results.append([first, second, batched])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_frozen_layer_does_not_keep_its_input():
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
        onednn.linear(torch.randn(7, 4, requires_grad=True), torch.randn(5, 4))
    assert kept == [(4, 5)]


def test_what_onednn_would_change_is_left_to_torch(calls, monkeypatch):
    values, weight = torch.randn(7, 4), torch.randn(5, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert onednn.linear(values, weight).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        onednn.linear(values, weight)
    assert counter.get_total_flops() == 2 * 7 * 4 * 5
    assert onednn.linear(values.double(), weight.double()).dtype == torch.float64
    assert onednn.linear(values[:0], weight).shape == (0, 5)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        onednn.linear(values, weight.T)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    onednn.linear(values, weight)
    assert not calls


@pytest.mark.parametrize(
    ("name", "instructions", "expected"),
    [("AMD EPYC", "AVX512", True), ("AMD Ryzen 9 5950X", "AVX2", False), ("Intel Xeon", "AVX512", False)],
)
def test_only_amds_processors_with_avx512_use_it(name, instructions, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    assert onednn_is_faster.__wrapped__() is expected
