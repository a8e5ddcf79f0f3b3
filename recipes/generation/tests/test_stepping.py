"""Our greedy decoding, against transformers' `generate` on each prompt alone."""

import random

import pytest
import torch

from options.fast_paths import speed_up
from recipes.generation import unpadded
from recipes.generation.generator import TextGenerator
from recipes.generation.tests.tiny import ARCHITECTURES, SMALL
from utils.pretrained import UntrainedTokenizer
from utils.tensors import concatenate
from utils.text.tokenizers import fit_tokenizer

DECODER = {"num_hidden_layers": 2, "intermediate_size": 32, "initializer_range": 0.4, "num_key_value_heads": 1}


def generator(kind):
    tokenizer = fit_tokenizer(UntrainedTokenizer("word", {"min_frequency": 1}), lambda: ["a b c d e f g h"])
    fields = ARCHITECTURES.get({"mt5": "t5"}.get(kind, kind), DECODER)
    if kind == "gpt_neox":
        fields = {key: value for key, value in fields.items() if key != "num_key_value_heads"}
    if kind in ("mistral", "gemma2", "gemma3_text"):
        fields = fields | {"sliding_window": 4}
    torch.manual_seed(1)
    architecture = {"model_type": kind, **SMALL, **fields}
    model = TextGenerator(tokenizer, [12, 9], tokenizer.sep_token_id, architecture=architecture).eval()
    speed_up(model)
    return model


@pytest.mark.parametrize("kind", ["t5", "llama", "mistral", "bart", "mt5", *sorted(unpadded.ARCHITECTURES)])
@pytest.mark.quick_cases(3)
def test_rows_that_leave_early_and_a_shared_opening_change_no_token(kind):
    model = generator(kind)
    rng = random.Random(0)
    prompts = [[5, 6, *rng.choices(range(5, 13), k=rng.randint(1, 7))] for _ in range(12)]

    def alone(prompt):
        ids = torch.tensor([prompt])
        output = model.transformer.generate(input_ids=ids, attention_mask=torch.ones_like(ids))[0].tolist()
        return output[1 if model.encoder_decoder else len(prompt) :]

    # A token that only some rows come to ends them.
    free = [set(alone(prompt)[:-1]) for prompt in prompts]
    stop = min(range(13), key=lambda token: abs(sum(token in tokens for tokens in free) - 6))
    model.transformer.generation_config.eos_token_id = [stop]
    expected = list(map(alone, prompts))

    assert model._decodes_by_itself()
    assert model._decode_greedily(prompts) == expected
    ids = concatenate([torch.tensor([prompt]) for prompt in prompts])
    lengths = torch.tensor(list(map(len, prompts)))
    assert model.generate(ids, lengths) == model.generate(ids, lengths, use_cache=True)


@pytest.mark.parametrize("setting", [{"num_beams": 2}, {"repetition_penalty": 1.5}, {"suppress_tokens": [5]}])
def test_any_other_setting_is_left_to_transformers(setting):
    model = generator("llama")
    model.transformer.generation_config.update(**setting)
    assert not model._decodes_by_itself()
