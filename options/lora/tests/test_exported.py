"""An exported adapter as model.args.name, and what a run or an export keeps of its base's files."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save
from support import last, load
from tiny_classifier import tiny

import predict
from recipes.generation.tests.tiny import tiny_chat, write_base, write_chats
from utils.config.read import merge

TEXTS = ["purr <new>", "the old dog and my leash"]
STILL = ["--lr", 0, "--set", "trainer.max_steps=1"]


@pytest.fixture
def config(project, topics):
    """A classifier with an added token, on a base that has no head."""
    config = tiny(topics)
    whole = project.export(project.train(config).folder)[0]
    base = project.root / "models/base"
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained(whole).save_pretrained(base)
    model = {"type": "TextClassifier", "args": {"name": str(base), "lora": {"r": 2}}}
    return config | {"tokenizer": {"args": {"add_tokens": ["<new>"]}}, "model": model}


def probabilities(run):
    return [row["probabilities"] for row in predict.load(run).predict(TEXTS)]


def test_training_continues_from_an_adapter_that_holds_no_local_path(project, config, monkeypatch):
    run = project.train(config).folder
    expected = [pytest.approx(row, abs=1e-5) for row in probabilities(run)]
    adapter = project.root / "adapter"
    project.run("export", "-r", run, "-o", adapter, "--adapter")
    assert not [path for path in adapter.iterdir() if str(project.root).encode() in path.read_bytes()]
    config = merge(config, {"tokenizer": None, "model": {"args": {"name": str(adapter)}}})

    continued = project.train(config, *STILL).folder
    assert probabilities(continued) == expected
    torch.testing.assert_close(last(continued)["state_dict"], load(run / "model_best.pth")["state_dict"])
    project.run("export", "-r", continued, "-o", project.root / "again", "--adapter")

    # With other settings, it is merged.
    for change in ["model.args.lora=null", "model.args.lora.r=3", 'tokenizer={"args": {"add_tokens": ["<newer>"]}}']:
        merged = project.train(config, *STILL, "--set", change).folder
        assert probabilities(merged) == expected
        assert "base_weights" not in last(merged)["model"]

    # Another machine does not know where the base was.
    monkeypatch.setenv("FIRELIGHTER_CACHE", str(project.root / "another"))
    assert "base_model_name_or_path" in project.refused(config)
    shutil.move(project.root / "models/base", project.root)
    assert probabilities(project.train(config, *STILL).folder) == expected


def test_an_adapter_that_peft_wrote_is_a_model_too(project):
    base = write_base(project.root / "base")
    settings = peft.LoraConfig(
        r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    theirs.save_pretrained(project.root / "adapter")
    run = project.train(tiny_chat(write_chats(project.root / "chats"), project.root / "adapter"), *STILL).folder
    ids = torch.arange(5, 15)[None]
    torch.testing.assert_close(predict.load(run).model.transformer(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)

    path = project.root / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": ["q_proj"]}))
    assert "up_proj" in project.refused(tiny_chat(project.root / "chats", project.root / "adapter"))


def test_a_loaded_model_does_not_follow_its_base_s_file(project, config):
    model = predict.load(project.train(config, *STILL).folder)
    before = model.predict(TEXTS)
    file = project.root / "models/base/model.safetensors"
    file.write_bytes(save({name: tensor + 1 for name, tensor in load_file(file).items()}, {"format": "pt"}))
    assert model.predict(TEXTS) == before


def test_frozen_embeddings_cannot_learn_added_tokens(project, config):
    frozen = merge(config, {"model": {"args": {"lora": None, "freeze": ["embeddings"]}}})
    assert "model.args.freeze" in project.refused(frozen)
