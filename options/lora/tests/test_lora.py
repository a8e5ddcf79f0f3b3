"""model.args.lora on every recipe that can start from a pretrained model."""

import pytest
import torch
import trials
from support import last

import model
import predict
from model.transformer import TransformerModel
from parse_config import ConfigParser
from utils.config.read import merge

SHORT = {"trainer": {"max_steps": 3, "epochs": None, "monitor": "off"}}


@pytest.mark.parametrize("recipe", trials.NAMES)
@pytest.mark.quick_cases(1)
def test_lora_resumes_and_its_exports_are_the_checkpoint_s_model(project, recipe):
    config = next(iter(trials.configs_of(recipe, project.root).values()))
    if not issubclass(ConfigParser(config, training=False).bind("model", model).target, TransformerModel):
        assert "model.args.lora: unknown key" in project.refused(config, "--set", "model.args.lora={}")
        return
    config = merge(config, SHORT)
    base, _ = project.export(project.train(config).folder)
    config = merge(
        config, {"tokenizer": None, "model": {"args": {"name": str(base), "architecture": None, "lora": {}}}}
    )
    run = project.train_until(1, config).folder
    project.train("-r", run)
    reference = last(project.train(config).folder)["state_dict"]
    torch.testing.assert_close(last(run)["state_dict"], reference, atol=0, rtol=0)
    assert not [name for name in reference if "base_layer" in name or "embed" in name or "shared" in name]
    assert any(tensor.any() for name, tensor in reference.items() if "lora_B" in name)

    ours = predict.load(run).model.transformer
    inputs = {"input_ids": torch.arange(5, 15)[None]}
    if ours.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    merged = type(ours).from_pretrained(project.export(run)[0])
    adapted = project.from_card(run, "--adapter")["model"]
    assert not torch.allclose(type(ours).from_pretrained(base)(**inputs)[0], ours(**inputs)[0])
    for exported in (merged, adapted):
        torch.testing.assert_close(exported(**inputs)[0], ours(**inputs)[0], atol=1e-4, rtol=1e-4)
