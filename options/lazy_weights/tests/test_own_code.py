"""What a user's model does in its constructor or at its export must outlast lazy loading and skipped initialisation."""

import json

import pytest
import torch
import transformers
from tiny_classifier import pretrained, tiny
from torch import nn

import export
import predict
from model.model import TextClassifier
from options.lazy_weights import exporting
from options.lazy_weights.building import _deferring_fills
from recipes.generation.tests.tiny import tiny_chat, write_base, write_chats
from train import train
from utils.config.read import merge


def test_deferred_fills_give_the_values_of_a_plain_build():
    def build():
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(4, 4), nn.LSTM(4, 4), nn.Embedding(4, 2, 0), nn.Embedding(4, 2)])
        layers[3].weight.data = torch.ones(4, 2)
        return layers

    with _deferring_fills():
        lazy = build()
    torch.testing.assert_close({key: value.clone() for key, value in lazy.state_dict().items()}, build().state_dict())


class Projecting(TextClassifier):
    def __init__(self, label_names, **options):
        super().__init__(label_names, **options)
        self.register_buffer("projection", torch.randn(3), persistent=False)
        DRAWN.append(self.projection)

    @torch.no_grad()
    def prepare_export(self):
        self.transformer.bert.encoder.layer[0].output.dense.weight[:2] = 0


DRAWN = []


def test_a_random_constant_and_an_edit_at_the_export_are_kept(project, topics, monkeypatch):
    monkeypatch.setattr(exporting, "LARGE", 0)
    config = tiny(topics, trainer={"save_dir": str(project.saved)})
    config["model"]["type"] = "Projecting"
    run = train(config, extra=[Projecting]).folder
    assert torch.equal(DRAWN[-1], predict.load(run, extra=[Projecting]).model.projection)
    export.main(["-r", str(run), "-o", str(project.root / "out")], [Projecting])
    exported = transformers.AutoModel.from_pretrained(project.root / "out")
    assert not exported.encoder.layer[0].output.dense.weight[:2].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_base_loads_again_as_it_was_trained_whatever_its_config_says(project, dtype):
    """Gemma scales its embeddings by a buffer that half precision would round."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
    base = write_base(project.root / "base", "gemma", dtype=dtype, **sizes)
    (base / "config.json").write_text(
        json.dumps(json.loads((base / "config.json").read_text()) | {"dtype": "bfloat16"})
    )
    run = project.train(tiny_chat(write_chats(project.root / "chats"), base), "--lr", 0).folder
    ids = torch.arange(300, 320)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)(ids).logits
    torch.testing.assert_close(predict.load(run).model.transformer(ids).logits, expected)


def test_the_estimate_knows_the_names_that_freeze_does(project):
    config = pretrained(project.root, sizes={"hidden_size": 768, "intermediate_size": 4096})
    frozen = merge(config, {"model": {"args": {"freeze": [r"transformer\.bert"]}}, "trainer": {"max_steps": 1}})
    assert " 0.0 for gradients" in project.train(frozen).err
    assert " 0.2 for gradients" in project.train(config, "--set", "trainer.max_steps=1").err
