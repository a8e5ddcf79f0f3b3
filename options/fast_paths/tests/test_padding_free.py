"""The pass with no padding must give the outputs and gradients of transformers' own, or leave the work to it."""

import copy
import functools

import pytest
import torch
import transformers

from model.passes import Passes
from model.transformer import TransformerModel, make_transformer
from options.fast_paths import layers as fast_layers
from options.fast_paths import padding_free, speed_up, vocabulary_layers
from options.fast_paths.passes import FastPasses

FAST = FastPasses()
PAD = 1
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": PAD}
OWN_SIZES = {
    "distilbert": {"hidden_dim": 32},
    "electra": {"intermediate_size": 32, "embedding_size": 8},
    "gpt2": {"bos_token_id": 2, "eos_token_id": 2},
    "t5": {"d_ff": 32, "d_kv": 4, "num_decoder_layers": 2, "initializer_factor": 1.0},
    "mt5": {"d_ff": 32, "d_kv": 4, "num_decoder_layers": 2},
}
HEADS = [(kind, head) for kind in padding_free.ENCODERS for head in ("SequenceClassification", "MaskedLM")]
HEADS += [("bert", "TokenClassification"), ("distilbert", "TokenClassification"), ("gpt2", "TokenClassification")]
HEADS += [("gpt2", "CausalLM"), *((kind, "Seq2SeqLM") for kind in padding_free.T5)]


class Owner(TransformerModel):
    def __init__(self, transformer, head):
        super().__init__()
        self.transformer, self.head = transformer, head

    def head_input(self):
        if self.head.endswith("LM"):
            return self.transformer.decoder if self.head == "Seq2SeqLM" else self.transformer.base_model
        return None


def pair(kind, head, sped_up=True, **fields):
    """The stock model, and ours with the same weights."""
    auto = getattr(transformers, f"AutoModelFor{head}")
    fields = SIZES | {"initializer_range": 0.3} | OWN_SIZES.get(kind, {"intermediate_size": 32}) | fields
    config = transformers.AutoConfig.for_model(kind, **fields)
    torch.manual_seed(0)
    stock = auto.from_config(copy.deepcopy(config))
    fast = make_transformer(auto, config, None)
    fast.load_state_dict(stock.state_dict())
    if sped_up:
        speed_up(Owner(fast, head))
    return stock.eval(), fast.eval()


def batch(kind, lengths=(7, 4, 2), left=False):
    """The inputs, and the positions that are predicted."""
    generator = torch.Generator().manual_seed(0)
    is_real = torch.arange(7) < torch.tensor(lengths)[:, None]
    is_real = is_real.flip(1) if left else is_real
    inputs = {"input_ids": torch.randint(2, 50, (3, 7), generator=generator).where(is_real, PAD)}
    inputs["attention_mask"] = is_real.long()
    if kind in padding_free.T5:
        inputs["decoder_input_ids"] = torch.randint(2, 50, (3, 5), generator=generator)
        return inputs, torch.arange(5) < torch.tensor([[2], [5], [1]])
    if kind in ("bert", "electra"):
        inputs["token_type_ids"] = torch.randint(2, (3, 7), generator=generator)
    positions = is_real & (torch.rand(3, 7, generator=generator) < 0.6)
    positions[1] = False  # a row with nothing to predict
    return inputs, positions


def ours(passes, model, head, inputs, positions):
    if head == "SequenceClassification":
        return passes.sequence_logits(model, **inputs)
    if head == "TokenClassification":
        return passes.token_logits(model, **inputs)[inputs["attention_mask"].bool()]
    return passes.output_at(model, positions, **inputs, **({} if head == "MaskedLM" else {"use_cache": False})).logits


def theirs(model, head, inputs, positions):
    logits = model(**inputs).logits
    if head == "SequenceClassification":
        return logits
    return logits[inputs["attention_mask"].bool() if head == "TokenClassification" else positions]


def with_gradients(model, *outputs):
    sum(output.sin().sum() for output in outputs).backward()
    return outputs, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_alike(stock, fast, head, inputs, positions, passes=FAST):
    """Returns the shapes of the ids that our model looked up."""
    shapes = []
    lookup = vocabulary_layers.Embedding.forward
    with pytest.MonkeyPatch.context() as patch:

        def watched(self, ids):
            if self.num_embeddings == SIZES["vocab_size"]:
                shapes.append(tuple(ids.shape))
            return lookup(self, ids)

        watched.__module__ = fast_layers.__name__
        patch.setattr(vocabulary_layers.Embedding, "forward", watched)
        found = with_gradients(fast, ours(passes, fast, head, inputs, positions))
    expected = with_gradients(stock, theirs(stock, head, inputs, positions))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    return shapes


@pytest.mark.parametrize("lengths", [(7, 4, 2), (7, 7, 7)])
@pytest.mark.parametrize(("kind", "head"), HEADS)
def test_real_tokens_alone_give_the_stock_outputs_and_gradients(kind, head, lengths):
    shapes = assert_alike(*pair(kind, head), head, *batch(kind, lengths))
    assert shapes[0] == (sum(lengths), 1)


@pytest.mark.parametrize(("kind", "head"), [("bert", "MaskedLM"), ("gpt2", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_with_no_mask_every_token_is_real(kind, head):
    inputs, positions = batch(kind, (7, 7, 7))
    del inputs["attention_mask"]
    assert assert_alike(*pair(kind, head), head, inputs, positions)[0] == (21, 1)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("kind", "head"), [("bert", "MaskedLM"), ("gpt2", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_and_so_they_do_in_training(kind, head, checkpointing, monkeypatch):
    """Dropout stays on, so that its code paths run, but is made to keep everything."""
    stock, fast = pair(kind, head)
    monkeypatch.setattr(fast_layers, "dropout", lambda values, p: values)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda values, *_, **__: values)
    if checkpointing:
        fast.gradient_checkpointing_enable({"use_reentrant": False})
    assert assert_alike(stock, fast.train(), head, *batch(kind))[0] == (13, 1)


@pytest.mark.parametrize(("kind", "head"), [*HEADS[:2], ("roberta", "MaskedLM"), *HEADS[-3:-1]])
def test_padding_on_the_left(kind, head):
    assert_alike(*pair(kind, head), head, *batch(kind, left=True))


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "albert"])
def test_a_classifier_s_states_at_chosen_positions(kind):
    stock, fast = pair(kind, "SequenceClassification")
    inputs, positions = batch(kind)
    positions[0, 0] = True
    output = stock(**inputs, output_hidden_states=True)
    torch.testing.assert_close(
        with_gradients(fast, *FAST.sequence_logits_and_states(fast, positions, **inputs)),
        with_gradients(stock, output.logits, output.hidden_states[-1][positions]),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("albert", {}), ("gpt2", {}), ("bert", {"is_decoder": True}), ("bert", {"chunk_size_feed_forward": 1})],
)
def test_what_is_not_known_takes_the_stock_pass(kind, fields):
    head = "SequenceClassification"
    assert assert_alike(*pair(kind, head, **fields), head, *batch(kind)) == [(3, 7)]


class MeanOverLength(torch.nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(1, keepdim=True)


def add_hook(body, layers):
    layers[-1].register_forward_hook(lambda module, args, output: MeanOverLength()(output))


def add_layer(body, layers):
    body.get_submodule("drop" if hasattr(body, "drop") else "embeddings.dropout").__class__ = MeanOverLength


def add_torch_layer(body, layers):
    last = layers[-1].mlp if hasattr(layers[-1], "mlp") else layers[-1].output
    last.dropout = torch.nn.Softmax(dim=1)


def wrap_forward(body, layers):
    forward = layers[0].forward
    layers[0].forward = functools.wraps(forward)(lambda *args, **kwargs: MeanOverLength()(forward(*args, **kwargs)))


def repeat_layer(body, layers):
    layers.append(copy.deepcopy(layers[-1]))


@pytest.mark.parametrize("edit", [add_hook, add_layer, add_torch_layer, wrap_forward, repeat_layer])
@pytest.mark.parametrize(("kind", "head"), [*HEADS[:2], ("gpt2", "CausalLM")])
def test_a_user_s_own_code_gets_the_batch_in_its_own_shape(kind, head, edit):
    models = pair(kind, head, use_cache=False)
    for model in models:
        edit(model.base_model, model.base_model.get_submodule(padding_free._LAYERS[kind]))
    assert assert_alike(*models, head, *batch(kind)) == [(3, 7)]


def test_inputs_may_be_none_or_broadcast_and_states_may_be_asked_for():
    inputs, positions = batch("bert")
    head = "SequenceClassification"
    assert assert_alike(*pair("bert", head), head, inputs | {"token_type_ids": None}, positions) == [(13, 1)]
    assert_alike(*pair("bert", head), head, inputs | {"token_type_ids": inputs["token_type_ids"][:1]}, positions)
    assert_alike(*pair("bert", head), head, {"input_ids": None, "inputs_embeds": torch.randn(3, 7, 16)}, positions)
    stock, fast = pair("bert", "MaskedLM")
    states = FAST.output_at(fast, positions, **inputs, output_hidden_states=True).hidden_states
    torch.testing.assert_close(states, stock(**inputs, output_hidden_states=True).hidden_states)


def test_a_gpt2_that_looks_ahead_and_reentrant_checkpointing_take_the_stock_pass():
    head = "TokenClassification"
    assert assert_alike(*pair("gpt2", head, is_causal=False), head, *batch("gpt2")) == [(3, 7)]
    stock, fast = pair("bert", head, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    fast.gradient_checkpointing_enable({"use_reentrant": True})
    assert assert_alike(stock, fast.train(), head, *batch("bert")) == [(3, 7)]


def test_a_transformer_gets_the_fast_layers_in_a_model_of_any_kind():
    _, transformer = pair("bert", "MaskedLM", sped_up=False)
    speed_up(torch.nn.ModuleDict({"towers": torch.nn.ModuleList([transformer])}))
    assert type(transformer.get_input_embeddings()) is vocabulary_layers.Embedding


def test_a_copy_is_as_fast_and_another_model_is_untouched():
    stock, fast = pair("bert", "SequenceClassification")
    assert assert_alike(stock, copy.deepcopy(fast), "SequenceClassification", *batch("bert")) == [(13, 1)]
    assert not any(module._forward_pre_hooks for module in stock.modules())


@pytest.mark.parametrize(("kind", "head"), [("bert", "MaskedLM"), ("gpt2", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_a_model_that_is_not_sped_up_is_the_stock_one(kind, head):
    stock, plain = pair(kind, head, sped_up=False)
    assert [type(module) for module in plain.modules()] == [type(module) for module in stock.modules()]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in plain.modules())
    assert plain.config._attn_implementation == stock.config._attn_implementation
    assert_alike(stock, plain, head, *batch(kind), Passes())
