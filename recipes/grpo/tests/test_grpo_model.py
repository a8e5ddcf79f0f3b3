"""Sampling and log-probabilities, against transformers' pass over each whole sequence alone."""

import json

import numpy as np
import pytest
import torch
import transformers
from support import shapes_from

from options.fast_paths import speed_up
from recipes.generation.tests.tiny import write_base
from recipes.generation.unpadded import ARCHITECTURES
from recipes.grpo.model import GRPOModel
from recipes.grpo.replies import Reply, as_micro_batch
from recipes.grpo.tests.tiny import STOPS

PROMPTS = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 20], [5, 6, 7, 8, 30]]
SEEDS = [[1, 2, 3, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
SMALL = {"num_hidden_layers": 2, "num_key_value_heads": 1, "intermediate_size": 32, "initializer_range": 0.15}
EXPERTS = {"num_local_experts": 2, "num_experts": 2, "moe_intermediate_size": 16, "num_experts_per_tok": 1}


def policy(base, **generation):
    """Return our model and the plain one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    generation = {"max_new_tokens": 6} | generation
    model = GRPOModel(tokenizer, lengths=[8, 6], end_token=STOPS[0], name=str(base), generation=generation)
    speed_up(model)
    return model.eval(), transformers.AutoModelForCausalLM.from_pretrained(base)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"), eos_token_id=STOPS)


def plain_log_probs(plain, prompt, tokens, temperature):
    """Return [tokens, vocabulary]."""
    logits = plain(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
    return (logits / temperature).log_softmax(1)


CASES = [("llama", {}), ("mistral", {"sliding_window": 3}), *((kind, {}) for kind in ARCHITECTURES[1:])]
CASES += [("gemma3_text", {"sliding_window": 3}), ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}), ("bloom", {})]
CASES += [("lfm2", {"layer_types": ["conv", "full_attention"]})]


@pytest.mark.parametrize(("kind", "fields"), CASES)
@pytest.mark.quick_cases(2)
def test_sampling_and_training_have_the_model_s_own_log_probabilities(tmp_path, kind, fields):
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {key: value for key, value in (SMALL | EXPERTS | {"head_dim": 16}).items() if key in defaults}
    model, plain = policy(write_base(tmp_path, kind, eos_token_id=STOPS, **sizes | fields))
    samples = model.write(PROMPTS, SEEDS, 0.7)
    replies = [Reply(number // 4, PROMPTS[number // 4], **vars(sample)) for number, sample in enumerate(samples)]
    assert len({len(reply.tokens) for reply in replies}) > 2

    expected = []
    for reply in replies:
        log_probs = plain_log_probs(plain, reply.prompt, reply.tokens, 0.7)
        expected.append(log_probs[range(len(reply.tokens)), reply.tokens])
        assert reply.log_probs == pytest.approx(expected[-1].tolist(), abs=1e-4)
        assert reply.entropy == pytest.approx(-(log_probs.exp() * log_probs).sum().item(), rel=1e-4)
        assert set(reply.tokens[:-1]).isdisjoint(STOPS) and (reply.tokens[-1] in STOPS or len(reply.tokens) == 6)

    ours, theirs = model(**as_micro_batch(replies, 0.7).data), torch.cat(expected)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    weights = torch.linspace(-1, 1, len(ours))
    (weights @ ours + weights @ theirs).backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(model.transformer.get_parameter(name).grad, parameter.grad, atol=1e-3, rtol=1e-3)


def test_each_distinct_beginning_is_run_once_and_no_finished_reply_is_run(base):
    model, _ = policy(base)
    with shapes_from(model.transformer.model.norm) as shapes:
        samples = model.write(PROMPTS, SEEDS, 1.0)
        replies = [Reply(number // 4, PROMPTS[number // 4], **vars(sample)) for number, sample in enumerate(samples)]
        model(**as_micro_batch(replies, 1.0).data)
    opening, prompts, *steps, training = [tuple(shape[:2]) for shape in shapes]
    beginnings = {(reply.index, *reply.tokens[:end]) for reply in replies for end in range(1, len(reply.tokens))}
    assert (opening, prompts) == ((1, 3), (3, 3))
    assert sum(rows for rows, _ in steps) == len(beginnings)
    assert training == (1, len(beginnings) + len([5, 6, 7, 8, 9, 10, 20, 30]))


def test_tokens_are_drawn_by_their_probabilities(base):
    model, plain = policy(base, max_new_tokens=1)
    count = 8000
    drawn = [sample.tokens[0] for sample in model.write(PROMPTS[:1], [range(count)], 0.5)]
    expected = count * plain_log_probs(plain, PROMPTS[0], [0], 0.5)[0].exp().detach().numpy()
    is_common = expected > 5
    found = np.bincount(drawn, minlength=len(expected))
    chi_square = ((found - expected) ** 2 / expected)[is_common].sum()
    assert abs(chi_square - is_common.sum()) < 4 * np.sqrt(2 * is_common.sum())


def test_a_reply_follows_from_its_seed_whatever_the_batch_or_the_generation_settings(base, tmp_path):
    together = [sample.tokens for sample in policy(base)[0].write(PROMPTS, SEEDS, 1.0)]
    assert together[2] == together[3] != together[1]

    write_base(tmp_path, eos_token_id=STOPS)
    settings = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 3.0, "min_new_tokens": 5}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings | {"suppress_tokens": together[0]}))
    model, _ = policy(tmp_path, **settings)
    model.transformer.gradient_checkpointing_enable()
    model.train()
    pairs = [(prompt, seed) for prompt, seeds in zip(PROMPTS, SEEDS, strict=True) for seed in seeds]
    assert [model.write([prompt], [[seed]], 1.0)[0].tokens for prompt, seed in pairs] == together


@pytest.mark.parametrize("generation", [{}, {"num_beams": 2}])
def test_predictions_are_those_of_transformers(base, generation):
    model, plain = policy(base, **generation)
    data = as_micro_batch([Reply(0, prompt, [0], [0.0]) for prompt in PROMPTS], 1.0).data
    found = model.predict({key: data[key] for key in ("input_ids", "attention_mask")})
    for text, prompt in zip(found, PROMPTS, strict=True):
        output = plain.generate(torch.tensor([prompt]), model.transformer.generation_config)
        assert text == model.text_of(output[0, len(prompt) :].tolist())
