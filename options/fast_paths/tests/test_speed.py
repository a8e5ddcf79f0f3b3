"""What makes training fast must leave its result alone."""

import copy
import itertools
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import assert_same_run, finish, token_config
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import train
from base import BaseDataLoader
from base.batching import shard_batch
from model.passes import mark_as_built
from options.fast_paths import layers as fast_layers
from options.fast_paths import vocabulary_layers
from options.fast_paths.micro_batches import cost_of_a_pass
from utils.hardware.gradients import clip_gradients

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "bert": ("AutoModelForMaskedLM", {"intermediate_size": 32}),
    "gpt2": ("AutoModelForCausalLM", {"initializer_range": 0.5}),  # large enough for the activation to matter
    "t5": ("AutoModelForSeq2SeqLM", {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 2}),
    "llama": ("AutoModelForCausalLM", {"intermediate_size": 32, "num_key_value_heads": 1, "attention_dropout": 0.1}),
}


def stock(kind):
    torch.manual_seed(0)
    auto, fields = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **fields, pad_token_id=0, eos_token_id=1, bos_token_id=1)
    model = getattr(transformers, auto).from_config(config).train()
    mark_as_built(model)  # as make_transformer does
    return model


def inputs(kind, seed=0, padded=True):
    ids = torch.randint(50, (3, 7), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(7) < torch.tensor([[7], [4], [2]] if padded else [[7]] * 3)).long()
    return {"input_ids": ids, "attention_mask": mask} | ({"decoder_input_ids": ids.flip(1)} if kind == "t5" else {})


def gradients(model, batches):
    for batch in batches:
        model(**batch, use_cache=False).logits[batch["attention_mask"].bool()].square().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_fast_layers_give_the_gradient_of_the_stock_ones(kind, padded, monkeypatch):
    """Dropout stays on, so that its code paths run, but is made to keep everything."""
    plain, batches = stock(kind), [inputs(kind, seed, padded) for seed in range(2)]
    fast = copy.deepcopy(plain)
    expected = gradients(plain.eval(), batches)
    fast_layers.speed_up_layers(fast)
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: attend(*a, **k | {"dropout_p": 0.0}))
    monkeypatch.setattr(F, "dropout", lambda values, *_, **__: values)
    monkeypatch.setattr(fast_layers, "dropout", lambda values, p: values)
    torch.testing.assert_close(gradients(fast, batches), expected, rtol=1e-4, atol=1e-5)


def test_attention_drops_as_the_stock_one_does():
    query, key, value = torch.randn(3, 1, 2, 5, 4, generator=torch.Generator().manual_seed(0)).expand(
        -1, 4000, -1, -1, -1
    )
    torch.manual_seed(0)
    ours, theirs = (
        attend(torch.nn.Identity(), query, key, value, None, dropout=0.3, is_causal=False)[0]
        for attend in (fast_layers._attention, sdpa_attention_forward)
    )
    torch.testing.assert_close(ours.mean(0), theirs.mean(0), atol=0.06, rtol=0)
    torch.testing.assert_close(ours.std(0), theirs.std(0), atol=0.06, rtol=0)


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_dropout_has_its_rate_and_keeps_the_mean(p):
    torch.manual_seed(0)
    values = torch.ones(1001, 999, requires_grad=True)
    first, second = fast_layers.dropout(values, p), fast_layers.dropout(values, p)
    dropped = first == 0
    assert dropped.float().mean().item() == pytest.approx(p, abs=0.002)
    for other in (second == 0, dropped.roll(1, 1)):  # independent of the next call, and of its neighbour
        assert (dropped & other).float().mean().item() == pytest.approx(p * p, abs=0.002)
    assert p == 1 or first[~dropped].unique().item() == pytest.approx(1 / (1 - p), rel=1e-4)
    assert torch.equal(torch.autograd.grad(first.sum(), values)[0], first)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_gradient_checkpointing_draws_the_same_masks_again(kind):
    fast_layers.speed_up_layers(model := stock(kind))
    recomputing = copy.deepcopy(model)
    recomputing.gradient_checkpointing_enable({"use_reentrant": False})
    found = []
    for each in (model, recomputing):
        torch.manual_seed(1)
        found.append(gradients(each, [inputs(kind)]))
    torch.testing.assert_close(*found)


def test_a_used_model_still_gets_dense_gradients_after_pickling():
    fast_layers.speed_up_layers(model := stock("bert"))
    gradients(model, [inputs("bert")])
    model.zero_grad()
    assert not any(grad.is_sparse for grad in gradients(pickle.loads(pickle.dumps(model)), [inputs("bert")]).values())


@pytest.mark.parametrize(("layer", "cuts"), [(torch.nn.BatchNorm1d, False), (torch.nn.LayerNorm, True)])
def test_only_batch_norm_keeps_a_batch_whole(layer, cuts):
    model = torch.nn.Sequential(layer(2))
    model.register_buffer("as_in_bart", torch.zeros(2))
    assert bool(cost_of_a_pass(model, torch.device("cpu"))) == cuts


def padded_size(parts, lengths):
    return sum(len(part) * lengths[part].max() for part in parts)


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_is_cut_only_where_that_pays(seed):
    rng = np.random.default_rng(seed)
    lengths, batch = rng.geometric(0.05, 100).astype(np.uint16), rng.permutation(100)[:32]
    (parts,) = shard_batch(batch, lengths, 1, None, None, padding=60)
    assert sorted(np.concatenate(parts)) == sorted(batch)
    assert len(parts) > 1 and padded_size([batch], lengths) - padded_size(parts, lengths) > 60 * (len(parts) - 1)
    for part, at in itertools.product(parts, range(1, 32)):
        if at < len(part):
            assert padded_size([part], lengths) - padded_size(np.split(part, [at]), lengths) <= 60


def test_cutting_off_padding_changes_nothing(project, monkeypatch):
    sizes, load = [], BaseDataLoader.load
    monkeypatch.setattr(BaseDataLoader, "load", lambda *a, **k: sizes.append(len(a[1])) or load(*a, **k))
    config = token_config(data_loader={"args": {"group_by_length": False}})
    whole = project.train(config, "--set", "trainer.micro_batch_padding=null").folder
    passes = len(sizes)
    assert_same_run(project.train(config, "--set", "trainer.micro_batch_padding=1").folder, whole, 1e-5)
    assert len(sizes) > 2 * passes


@pytest.mark.parametrize("kind", MODELS)
def test_only_the_model_that_is_sped_up_changes(kind, monkeypatch):
    plain, fast = stock(kind), stock(kind)
    fast_layers.speed_up_layers(fast)
    shapes, dropout = [], fast_layers.dropout
    monkeypatch.setattr(fast_layers, "dropout", lambda values, p: shapes.append(values.shape) or dropout(values, p))
    plain(**inputs(kind))
    assert not shapes
    if kind != "llama":  # whose heads share keys
        fast(**inputs(kind))
        assert (3, 2, 7, 7) in shapes


def test_an_embedding_s_gradient_is_dense_wherever_it_can_be_seen(monkeypatch):
    fast_layers.speed_up_layers(model := stock("bert"))
    table, seen = model.eval().bert.embeddings.position_embeddings.weight, []
    (direct,) = torch.autograd.grad(model(**inputs("bert")).logits.sum(), table)
    monkeypatch.setattr(torch.Tensor, "to_dense", lambda self, old=torch.Tensor.to_dense: seen.append(1) or old(self))
    model(**inputs("bert")).logits.sum().backward()
    assert seen  # so the fast path was taken
    torch.testing.assert_close(direct, table.grad)
    table.register_hook(seen.append)
    model(**inputs("bert")).logits.sum().backward()
    assert [value.is_sparse for value in seen if torch.is_tensor(value)] == [False]


def test_the_norm_of_a_large_gradient_is_exact():
    table = torch.nn.Parameter(torch.empty(30_000, 384))
    table.grad = torch.randn(table.shape, generator=torch.Generator().manual_seed(0))
    exact = np.linalg.norm(table.grad.double().numpy())
    assert float(clip_gradients([table], 2.0)) == pytest.approx(exact, rel=2e-6)
    assert np.linalg.norm(table.grad.double().numpy()) == pytest.approx(2.0, rel=2e-6)


def test_the_head_notices_a_weight_that_changes_before_the_backward_pass():
    head = vocabulary_layers.Head(4, 9)
    logits = head(torch.ones(2, 4, requires_grad=True))
    with torch.no_grad():
        head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.sum().backward()


@pytest.mark.parametrize("kind", MODELS)
def test_the_head_gives_the_stock_logits_and_adds_up_their_gradients(kind, monkeypatch):
    monkeypatch.setattr(vocabulary_layers, "SLICE", 16)  # so that there are several, and a short one
    plain, fast = stock(kind).eval(), stock(kind).eval()
    fast_layers.speed_up_layers(fast)
    assert type(fast.get_output_embeddings()) is vocabulary_layers.Head
    results = []
    for model in (plain, fast):
        weight, hooked = model.get_output_embeddings().weight, []
        model(**inputs(kind))  # a hook from before the first pass would turn the fast gradient off
        weight.register_post_accumulate_grad_hook(lambda weight, hooked=hooked: hooked.append(weight.grad + 0))
        logits = [model(**inputs(kind, seed)).logits for seed in range(4)]
        direct = torch.autograd.grad(logits[0].sin().sum(), weight)
        assert weight.grad is None
        logits[1].sin().sum().backward()
        (logits[2].sin().sum() + logits[3].cos().sum()).backward()
        results.append([logits, direct, hooked, [parameter.grad for parameter in model.parameters()]])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_the_head_has_second_derivatives():
    head = vocabulary_layers.Head(3, 5, dtype=torch.float64)
    hidden = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda hidden, *_: head(hidden).sin(), (hidden, head.weight, head.bias))


def test_help_is_given_before_torch_is_imported(project):
    output = finish(project.start("-X", "importtime", "train.py", "--help", cold=True))
    assert "--run-id" in output
    assert re.search(r"\| +argparse$", output, re.MULTILINE)
    assert not re.search(r"\| +(torch|numpy|transformers)$", output, re.MULTILINE)


@pytest.mark.parametrize("key", ["optimiser", "trainer.epocs"])
def test_a_misspelt_key_is_found_before_anything_is_built(project, monkeypatch, key):
    monkeypatch.setattr(train, "build_trainer", lambda config: pytest.fail("it went on to build"))
    assert key in project.refused(token_config(), "--set", f"{key}=1")


def test_a_hook_that_was_there_first_gets_a_dense_gradient():
    table, seen = vocabulary_layers.Embedding(5, 3), []
    table.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.is_sparse))
    table(torch.tensor([1, 2])).sum().backward()
    assert seen == [False]


def test_a_model_can_be_unpickled_where_none_was_built(monkeypatch):
    fast_layers.speed_up_layers(model := stock("bert").eval())
    pickled = pickle.dumps(model)
    expected = model(**inputs("bert")).logits
    monkeypatch.delitem(transformers.AttentionInterface._global_mapping, fast_layers.ATTENTION)
    torch.testing.assert_close(pickle.loads(pickled)(**inputs("bert")).logits, expected)
