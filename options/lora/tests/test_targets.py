"""Every target matches something and trains, a mixture's experts too."""

import pytest
import torch
import transformers
from support import last

import predict
from recipes.generation.tests.tiny import tiny_chat, write_base, write_chats

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 1, "head_dim": 8}


def config_of(project, kind, lora, **fields):
    base = write_base(project.root / "base", kind, num_hidden_layers=2, intermediate_size=16, **fields)
    trainer = {"max_steps": 2, "monitor": "off"}
    return tiny_chat(write_chats(project.root / "chats"), base, model={"args": {"lora": lora}}, trainer=trainer)


@pytest.mark.parametrize(
    ("kind", "fields", "targets", "named"),
    [
        ("llama", {}, ["q_proj", "vproj"], "vproj"),
        ("phi3", {}, ["q_proj", "k_proj", "o_proj"], "q_proj, k_proj"),
        ("mixtral", EXPERTS, ["w1", "w3", "w9"], "w9"),
    ],
)
def test_a_target_that_matches_nothing_is_refused(project, kind, fields, targets, named):
    message = project.refused(config_of(project, kind, {"targets": targets}, **fields))
    assert "model.args.lora.targets" in message and f"called {named}." in message


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt_oss", "all-linear"),
        ("gpt_oss", ["experts"]),
        ("gpt_oss", ["q_proj", "gate_up_proj", "down_proj"]),
        ("gpt_oss", r".*\.experts"),
        ("mixtral", "all-linear"),
        ("mixtral", ["w1", "w2", "w3"]),
    ],
)
@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore:target_modules=.* no module was matched")  # peft's, where only experts are targets
def test_experts_are_trained_and_exported(project, kind, targets):
    config = config_of(project, kind, {"targets": targets}, **EXPERTS)
    run = project.train(config).folder
    merged, base = map(
        transformers.AutoModelForCausalLM.from_pretrained, [project.export(run)[0], project.root / "base"]
    )
    for name in ("gate_up_proj", "down_proj"):
        assert not torch.equal(*(each.get_parameter(f"model.layers.0.mlp.experts.{name}") for each in (merged, base)))

    ids = torch.arange(5, 15)[None]
    card = project.from_card(run, "--adapter")
    expected = predict.load(run).model.transformer(ids).logits
    again = project.train(config, "--set", f"model.args.name={card['folder']}", "--lr", 0).folder
    for model in (merged, card["model"], predict.load(again).model.transformer):
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_checkpoint_from_before_keeps_its_frozen_experts_and_its_idle_target(project):
    run = project.train(config_of(project, "gpt_oss", {"targets": ["q_proj"]}, **EXPERTS)).folder
    checkpoint = last(run)
    del checkpoint["model"]["trained_part"]["experts"]
    checkpoint["model"]["trained_part"]["lora"]["targets"] += ["down_proj", "vproj"]
    torch.save(checkpoint, run / "checkpoint-step2.pth")
    project.train("-r", run, "--set", "trainer.max_steps=3")
    assert last(run)["state_dict"].keys() == checkpoint["state_dict"].keys()
