"""LoRA on a TransformerModel whose constructor loads the base by its name, as it cannot be given `pretrained_base`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import last, load
from tiny_classifier import tiny

import export
import predict
import train
from options.lora.tests.own_model import CHANGED, OwnClassifier
from utils.config.read import merge
from utils.errors import CheckpointError

EXTRA = [OwnClassifier]
TEXTS = ["purr", "the old dog and my leash"]


@pytest.fixture
def config(project, topics):
    config = tiny(topics, trainer={"epochs": 2, "save_dir": str(project.saved)})
    base = project.export(project.train(config).folder)[0]
    model = {"type": "OwnClassifier", "args": {"name": str(base), "lora": {"r": 2}}}
    return config | {"name": "own", "tokenizer": None, "model": model}


def trained(config=None, **options):
    return train.train(config, extra=EXTRA, **options).best.resolve().parent


def probabilities(run, changes=None):
    rows = predict.load(run, changes, extra=EXTRA).predict(TEXTS)
    return torch.tensor([list(row["probabilities"].values()) for row in rows])


@pytest.mark.parametrize(("dtype", "tokens"), [("float32", []), ("bfloat16", []), ("float32", ["<new>"])])
def test_it_trains_with_small_checkpoints_resumes_and_predicts(project, config, dtype, tokens):
    config["model"]["args"]["dtype"] = dtype
    config["tokenizer"] = {"type": config["model"]["args"]["name"], "args": {"add_tokens": tokens}}
    run = trained(config)
    state = last(run)["state_dict"]
    assert any(tensor.any() for name, tensor in state.items() if "lora_B" in name)
    whole = {name for name in state if "lora_" not in name and "token_adapter" not in name}
    heads = ("transformer.classifier", "transformer.bert.pooler.dense", "mix")
    assert whole == {f"transformer.{CHANGED}", *(f"{head}.{part}" for head in heads for part in ("weight", "bias"))}

    resumed = trained(resume=run / "checkpoint-step6.pth")
    assert resumed != run
    torch.testing.assert_close(last(resumed)["state_dict"], state, atol=0, rtol=0)

    # With another seed, the constructor changes its weight in another way.
    continued = trained(merge(config, {"seed": 1, "optimizer": {"args": {"lr": 0.0}, "groups": None}}), init=run)
    assert "base_weights" in last(continued)["model"]
    torch.testing.assert_close(probabilities(continued), probabilities(run))


def test_its_adapter_holds_what_the_constructor_changed(project, config, monkeypatch):
    run = trained(merge(config, {"model": {"args": {"mix": False}}}))
    export.main(["-r", str(run), "-o", str(project.root / "adapter"), "--adapter"], EXTRA)
    code = (project.root / "adapter/README.md").read_text(encoding="utf-8").partition("```python")[2]
    monkeypatch.chdir(project.root)
    exec(code.partition("```")[0], names := {})
    logits = names["model"](**names["tokenizer"](TEXTS, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(logits.softmax(1), probabilities(run), atol=1e-4, rtol=0)


def test_an_untrusted_checkpoint_needs_its_base_named_and_cannot_enlarge_it(project, config):
    run = trained(config)
    copy = shutil.copy(run / "model_best.pth", project.root / "copy.pth")
    named = {"model.args.name": config["model"]["args"]["name"]}
    with pytest.raises(CheckpointError, match=r"model\.args\.name"):
        probabilities(copy)
    torch.testing.assert_close(probabilities(copy, named), probabilities(run))

    checkpoint = load(copy)
    checkpoint["config"]["model"]["args"]["architecture"] = {"intermediate_size": 2**21}
    torch.save(checkpoint, copy)
    with pytest.raises(CheckpointError, match="far larger"):
        probabilities(copy, named)


def test_a_run_from_before_pretrained_base_predicts_and_resumes(project, monkeypatch):
    """The archive has a base, data and a run of OwnClassifier, and its predictions, all from the code of that time."""
    shutil.unpack_archive(Path(__file__).with_name("own_model_run.zip"), project.root)
    monkeypatch.chdir(project.root)
    run = Path("saved/own/old")
    expected = torch.tensor(json.loads(Path("probabilities.json").read_text()))
    torch.testing.assert_close(probabilities(run), expected, atol=1e-5, rtol=0)

    resumed = trained(resume=run / "checkpoint-step6.pth")
    assert resumed != run.resolve()
    torch.testing.assert_close(last(resumed)["state_dict"], last(run)["state_dict"], atol=1e-5, rtol=0)
