"""model.args.quantize, against bitsandbytes' own layers as transformers loads them."""

import peft
import pytest
import torch
import transformers
from support import assert_same_run, last
from tiny_classifier import pretrained

import predict
from options.lora import base_weights
from utils.config.read import merge

WIDE = {"hidden_size": 64, "intermediate_size": 64}  # a whole number of blocks
BATCH = {"input_ids": torch.tensor([[2, 7, 8, 9, 3]]), "attention_mask": torch.ones(1, 5, dtype=torch.long)}
Classifier = transformers.AutoModelForSequenceClassification


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    """On some processors, bitsandbytes' own layers would predict in bf16."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


def nf4(**settings):
    skipped = ["pooler", "classifier", "pre_classifier", "score"]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped, **settings
    )


def qlora(project, kind):
    config = pretrained(project.root, kind, sizes=WIDE)
    return merge(config, {"model": {"args": {"lora": {"r": 2}, "quantize": "nf4"}}})


@pytest.mark.parametrize("kind", ["llama", "bert", "gpt2", "distilbert"])
@pytest.mark.quick_cases(2)
def test_it_trains_resumes_and_exports_what_was_trained(project, kind):
    config = qlora(project, kind)
    run = project.train(config).folder
    stopped = project.train_until(2, config).folder
    project.train("-r", stopped)
    assert_same_run(stopped, run)
    state = last(run)["state_dict"]
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert all("lora_" in name or "pooler" in name or "classifier" in name or "score" in name for name in state)

    checkpoint = run / f"checkpoint-step{last(run)['step']}.pth"
    logits = predict.load(checkpoint).model(**BATCH)
    merged = Classifier.from_pretrained(project.export(checkpoint)[0])
    adapted = project.from_card(checkpoint, "--adapter")["model"]
    assert "Linear4bit" in str(adapted)
    for exported in (merged, adapted):
        torch.testing.assert_close(exported(**BATCH).logits, logits, atol=1e-3, rtol=1e-3)


def test_the_gradient_is_that_of_bitsandbytes(project):
    config = qlora(project, "llama")
    ours = predict.load(project.train(config, "--lr", 0, "--set", "trainer.max_steps=1").folder).model.transformer.model
    theirs = transformers.AutoModel.from_pretrained(config["model"]["args"]["name"], quantization_config=nf4())
    inputs = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    gradients = [torch.autograd.grad(model(inputs_embeds=inputs)[0].sin().sum(), inputs) for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_base_that_is_quantised_already(project):
    config = qlora(project, "llama")
    name, folder = config["model"]["args"]["name"], project.root / "in_4_bits"
    base = transformers.AutoModel.from_pretrained(name, quantization_config=nf4(bnb_4bit_use_double_quant=True))
    base.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    config["model"]["args"] = {"name": str(folder), "lora": {"r": 2}}

    still = project.train(config, "--lr", 0).folder
    merged = Classifier.from_pretrained(project.export(still)[0])
    assert "Linear4bit" not in str(merged)
    torch.testing.assert_close(merged.model(**BATCH)[0], base(**BATCH)[0], atol=1e-4, rtol=1e-4)
    stopped = project.train_until(2, config).folder
    project.train("-r", stopped)
    assert_same_run(stopped, project.train(config).folder)
    assert "model.args.lora" in project.refused(config, "--set", "model.args.lora=null")


def test_a_run_can_start_in_4_bits_from_one_in_float(project):
    config = qlora(project, "llama")
    parent = project.train(config, "--set", "model.args.quantize=null").folder
    run = project.train(config, "--init", parent).folder
    assert torch.uint8 in {tensor.dtype for tensor in last(run)["state_dict"].values()}
    merged = Classifier.from_pretrained(project.export(run)[0])
    torch.testing.assert_close(merged(**BATCH).logits, predict.load(run).model(**BATCH), atol=1e-3, rtol=1e-3)


def test_it_needs_lora(project):
    assert "needs lora" in project.refused(qlora(project, "bert"), "--set", "model.args.lora=null")


def test_an_adapter_loads_with_peft_s_auto_class(project):
    run = project.train(qlora(project, "bert"), "--set", "model.args.quantize=null").folder
    folder = project.from_card(run, "--adapter")["folder"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.root)
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    torch.testing.assert_close(model(**BATCH).logits, predict.load(run).model(**BATCH), atol=1e-3, rtol=1e-3)


def test_frozen_weights_are_kept_in_the_type_that_is_multiplied_in(project):
    run = project.train(
        qlora(project, "bert"), "--set", "model.args.quantize=null", "--set", "trainer.precision=bf16"
    ).folder
    types = {
        name: weight.dtype
        for name, weight in predict.load(run).model.named_parameters()
        if "layer.0.output.dense" in name
    }
    assert types.pop(next(name for name in types if name.endswith("base_layer.weight"))) == torch.bfloat16
    assert set(types.values()) == {torch.float32}


def test_the_base_is_hashed_for_the_first_save_only(project, monkeypatch):
    counts = []
    checksum = base_weights.checksum
    monkeypatch.setattr(base_weights, "checksum", lambda tensor: counts.append(1) or checksum(tensor))
    project.train(qlora(project, "bert"), "--set", "trainer.max_steps=1")
    once = len(counts)
    project.train(qlora(project, "bert"), "--set", "trainer.save_every=1")
    assert 0 < once == len(counts) - once
