"""export.py. Each recipe tests its own export."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import load, logged, toy_config
from tiny_classifier import pretrained
from toys import ToyModel

from utils.errors import ConfigError
from utils.pretrained import from_hub


def test_a_model_of_your_own_exports_from_a_lone_checkpoint(project):
    run = project.train(toy_config()).folder
    alone = shutil.copy(run / "model_best.pth", project.root)
    shutil.rmtree(project.saved)
    folder, _ = project.export(alone)
    assert sorted(path.name for path in folder.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    torch.testing.assert_close(ToyModel.from_pretrained(folder).state_dict(), load(alone)["state_dict"], rtol=0, atol=0)


def test_the_card_gives_only_scores_measured_on_these_weights(project):
    run = project.train_until(7, toy_config()).folder
    scores = json.loads(project.run("test", "-r", run).out)
    card = ModelCard.load(project.export(run)[0] / "README.md")
    assert f"| validation | loss | {logged(run, 'val_loss')[5]:.4g} |" in card.text
    assert f"| test | loss | {scores['loss']:.4g} |" in card.text
    assert str(project.root) not in card.content
    later = (project.export(run / "checkpoint-step7.pth")[0] / "README.md").read_text()
    changed = (project.export(run, "--set", "model.args.dropout=0")[0] / "README.md").read_text()
    assert "None were measured" in later and "None were measured" in changed


def test_nothing_is_overwritten_and_slips_are_refused(project):
    run = project.train(toy_config()).folder
    before = sorted(run.iterdir())
    for args in (["-o", run], ["-o", run / "config.json"], [], ["-o", run / "new", "--public"]):
        with pytest.raises(SystemExit, match="2"):
            project.run("export", "-r", run, *args)
    assert sorted(run.iterdir()) == before and list(run.parent.iterdir()) == [run]


def test_a_gated_model_says_to_request_access():
    with pytest.raises(ConfigError, match="Request access at"), from_hub("some/model", "model.args.name"):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it.")


def test_plain_transformers_truncates_where_training_did(project):
    folder, _ = project.export(project.train(pretrained(project.root)).folder)
    assert len(transformers.AutoTokenizer.from_pretrained(folder)("purr " * 99, truncation=True)["input_ids"]) == 24


def test_half_precision_rounds_the_merged_weights_once(project):
    run = project.train(pretrained(project.root), "--set", "model.args.lora={}").folder
    whole, half = (project.export(run, *flags)[0] for flags in ([], ["--dtype", "bfloat16"]))
    expected = {name: tensor.bfloat16() for name, tensor in load_file(whole / "model.safetensors").items()}
    torch.testing.assert_close(load_file(half / "model.safetensors"), expected, rtol=0, atol=0)
    assert transformers.AutoModel.from_pretrained(half).dtype == torch.bfloat16
    assert "rounded to bfloat16" in (half / "README.md").read_text()
