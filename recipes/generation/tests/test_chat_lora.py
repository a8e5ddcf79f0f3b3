"""lora, freeze and dtype in detail, on the chat model. options/lora/tests/test_lora.py tries every recipe."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assert_same_run, finish, last, logged

import predict
from recipes.generation.chat_loader import ChatLoader
from recipes.generation.tests.tiny import SMALL, tiny_chat, write_base, write_chats
from trainer import Trainer
from utils.config.read import merge

FROZEN = {"lora": None, "freeze": ["embed_tokens", r"layers\.0\.mlp"]}
HALF = {"dtype": "bfloat16"}
NEW_TOKENS = {"tokenizer": {"args": {"add_tokens": ["bark and", "small old"]}}}
SGD = {"optimizer": {"type": "SGD", "args": {"lr": 0.05}}}
INPUTS = torch.arange(300, 334)[None]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


def config_of(chats, base, args=None, steps=3, **changes):
    return tiny_chat(chats, base, model={"args": args or {}}, trainer={"max_steps": steps}, **changes)


def logits_of(model, vocabulary=332):
    with torch.no_grad():
        return model.eval()(input_ids=INPUTS[vocabulary > INPUTS][None]).logits


def test_lora_trains_as_it_does_in_plain_peft(project, chats, base):
    """One step of SGD on the whole set, from the same adapter."""
    changes = {"lr_scheduler": None, "data_loader": {"args": {"batch_size": 64}}}
    config = merge(config_of(chats, base, steps=2, **SGD), changes | {"trainer": {"max_grad_norm": None, "epochs": 2}})
    run = project.train_until(1, config).folder
    project.run("export", "-r", run / "checkpoint-step1.pth", "-o", start := project.root / "start", "--adapter")
    project.train("-r", run)

    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), start, is_trainable=True
    )
    assert (model.peft_config["default"].r, model.peft_config["default"].lora_alpha) == (4, 32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    ((data, _),) = ChatLoader(tokenizer, 128, data_files={"train": str(chats / "train.jsonl")}, batch_size=64)
    logits = model(input_ids=data["input_ids"], attention_mask=data["attention_mask"]).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), data["targets"].flatten()).backward()
    expected = {
        name.replace("base_model.model", "transformer"): parameter - 0.05 * parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert len(expected) == 14
    torch.testing.assert_close(last(run)["state_dict"], expected)


def test_a_checkpoint_holds_only_what_was_trained(project, chats, base):
    whole = last(project.train(config_of(chats, base, {"lora": None})).folder)
    part = last(project.train(config_of(chats, base, FROZEN)).folder)
    assert part.keys() == whole.keys()
    left_out = whole["state_dict"].keys() - part["state_dict"].keys()
    assert left_out == {name for name in whole["state_dict"] if "embed_tokens" in name or "0.mlp" in name}
    assert len(part["optimizer"]["state"]) == len(part["state_dict"]) == len(whole["state_dict"]) - 4
    assert part["model"]["base_weights"]["folder"] == str(base)
    assert part["model"]["base_weights"]["checksums"].keys() == left_out


@pytest.mark.parametrize(
    ("kind", "args", "changes", "fields"),
    [
        ("llama", {}, NEW_TOKENS, {}),
        ("llama", HALF, NEW_TOKENS, {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        (
            "gpt2",
            HALF | {"lora": {"targets": ["c_attn"], "dropout": 0.1}},
            {},
            {"n_positions": 128, "dtype": torch.bfloat16},
        ),
        ("llama", FROZEN | HALF, {}, {}),
        ("llama", {}, {}, {}),
        ("llama", HALF, NEW_TOKENS, {"dtype": torch.bfloat16}),
    ],
)
@pytest.mark.quick_cases(2)
def test_resuming_and_both_exports_give_the_same_model(project, chats, kind, args, changes, fields):
    base = write_base(project.root / "base", kind, **fields)
    config = config_of(chats, base, args, **changes)
    run = project.train_until(1, config).folder
    project.train("-r", run)
    assert_same_run(run, project.train(config).folder)
    assert logged(run, "val_loss")[3] < logged(run, "val_loss")[0]
    stored = last(run)["state_dict"]
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32}

    ours = predict.load(run).model.transformer
    frozen_types = {each.dtype for each in ours.parameters() if each.ndim == 2 and not each.requires_grad}
    assert (torch.bfloat16 in frozen_types) == ("dtype" in args)
    size = ours.config.vocab_size
    merged = transformers.AutoModelForCausalLM.from_pretrained(project.export(run)[0])
    assert not [name for name in merged.state_dict() if "lora" in name]
    torch.testing.assert_close(logits_of(merged, size), logits_of(ours, size), atol=1e-4, rtol=1e-4)
    if "freeze" in args:
        assert "is for a run with model.args.lora" in project.refused(
            "-r", run, "-o", project.root / "no", "--adapter", script="export"
        )
        return

    assert max(len(tensor) for tensor in stored.values()) < 200  # so no table of the vocabulary
    adapted = project.from_card(run, "--adapter")["model"]
    assert isinstance(adapted, peft.PeftModel) and adapted.generation_config.max_new_tokens == 4
    torch.testing.assert_close(logits_of(adapted, size), logits_of(ours, size), atol=1e-4, rtol=1e-4)
    assert {tensor.shape for name, tensor in stored.items() if "tokens" in name} == ({(2, 32)} if changes else set())
    assert all(state["exp_avg"].any() for state in last(run)["optimizer"]["state"].values())


def test_a_base_that_moves_changes_or_is_gone(project, chats, base):
    own = shutil.copytree(base, project.root / "base")
    config = config_of(chats, own)
    reference = project.train(config).folder
    run = project.train_until(1, config).folder
    expected = project.run("predict", "-r", reference, "purr").rows
    alone = shutil.copy(reference / "model_best.pth", project.root / "copy.pth")
    assert project.run("predict", "-r", alone, "purr").rows == expected

    moved = own.rename(project.root / "moved")
    for script, rest in {"train": [], "test": [], "predict": ["purr"], "export": ["-o", project.root / "out"]}.items():
        message = project.refused("-r", run, *rest, script=script)
        assert f"there is no folder {own}" in message and "--set model.args.name=" in message
    assert project.run("predict", "-r", alone, "purr", "--set", f"model.args.name={moved}").rows == expected
    project.train("-r", run, "--set", f"model.args.name={moved}")
    assert_same_run(run, reference)
    assert project.run("predict", "-r", run, "purr").rows == expected

    weights = load_file(moved / "model.safetensors")
    weights["model.norm.weight"][0] += 1e-6
    save_file(weights, moved / "model.safetensors")
    assert "the checksum of transformer.model.norm.weight differs" in project.refused("-r", run, script="test")
    other = write_base(project.root / "other", "gpt2")
    assert "is a gpt2 model" in project.refused("-r", run, "--set", f"model.args.name={other}", script="test")


def test_an_untrusted_checkpoint_s_settings_cannot_outgrow_the_base(project, chats, base):
    checkpoint = last(project.train(config_of(chats, base, steps=1)).folder)
    for key, field, value, message in [
        ("stored_config", "intermediate_size", 10**8, "far larger than its base"),
        ("trained_part", "lora", {"r": 10**8}, "model.args.lora.r: expected"),
        ("trained_part", "tokens", [10**8], "no such token"),
        ("base_weights", "checksums", {}, "does not fit the model"),
        ("base_weights", "name", 3, "base_weights.name: expected"),
    ]:
        model = checkpoint["model"] | {key: checkpoint["model"][key] | {field: value}}
        torch.save(checkpoint | {"model": model}, path := project.root / "odd.pth")
        assert message in project.refused("-r", path, "purr", script="predict")


def test_a_frozen_weight_that_code_changes_or_unfreezes_is_saved(project, chats, base, monkeypatch):
    train_step = Trainer.train_step

    def edited(self, micro_batches):
        layers = self.model.transformer.model.layers
        if self.state.step == 0:
            layers[0].mlp.up_proj.weight.data *= 2
        layers[0].mlp.down_proj.requires_grad_(self.state.step == 1)
        return train_step(self, micro_batches)

    monkeypatch.setattr(Trainer, "train_step", edited)
    config = config_of(chats, base, FROZEN, steps=4)
    run = project.train_until(3, config).folder
    project.train("-r", run)
    assert_same_run(run, project.train(config).folder)
    assert sorted(name.split(".")[-2] for name in last(run)["state_dict"] if "mlp" in name) == ["down_proj", "up_proj"]


@pytest.mark.parametrize("first", [{}, {"lora": None}, FROZEN])
@pytest.mark.quick_cases(1)
def test_init_starts_from_the_same_model_whatever_is_trained_next(project, chats, base, first):
    parent = project.train(config_of(chats, base, first)).folder
    for second in ({}, {"lora": None}, {"lora": {"r": 2}}):
        run = project.train_until(1, config_of(chats, base, second), "--init", parent).folder
        project.train("-r", run)
        assert logged(run, "val_loss")[0] == pytest.approx(logged(parent, "val_loss")[3], rel=1e-5)
        assert ("base_weights" in last(run)["model"]) == (first == second == {})
        scores = json.loads(
            project.run(
                "test", "-r", run, "--data", chats / "valid.jsonl", "--set", "test_metrics=[]", "--resamples", 0
            ).out
        )
        assert scores["loss"] == pytest.approx(min(logged(run, "val_loss").values()), rel=1e-5)


@pytest.mark.exhaustive
def test_gradient_checkpointing_and_every_strategy_change_nothing(project, chats, base):
    jobs, expected = [], {}
    for name, args in {"lora": {}, "half": HALF, "frozen": FROZEN}.items():
        config = config_of(chats, base, args, name=name, **SGD)
        reference = project.train(config).folder
        assert_same_run(project.train(config, "--set", "trainer.gradient_checkpointing=true").folder, reference)
        for strategy in ("ddp", "zero", "fsdp"):
            jobs.append(["train", config, "--run-id", strategy, "--set", f"trainer.strategy={strategy}"])
            expected[project.saved / name / strategy] = reference
    finish(project.launch(*jobs, processes=2))
    for folder, reference in expected.items():
        assert_same_run(folder, reference, 1e-5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"lora": {"rank": 4}}, "model.args.lora.rank: unknown key"),
        ({"lora": {"r": 0}}, "model.args.lora.r: expected"),
        ({"lora": True}, "model.args.lora: expected an object"),
        ({"lora": {"targets": ["query"]}}, "The linear layers are: down_proj, gate_proj, k_proj"),
        ({"lora": {"targets": "("}}, "model.args.lora"),
        ({"loar": {}}, "model.args.loar: unknown key"),
        ({"freeze": ["encoder"]}, "'encoder' matches no parameter"),
        ({"freeze": ["*embed*"]}, "is not a regular expression"),
        ({"freeze": ["."]}, "leaves nothing to train"),
        ({"lora": None, "dtype": "bfloat16"}, "it needs lora or freeze"),
        ({"dtype": "int8"}, "model.args.dtype: expected"),
    ],
)
def test_a_wrong_setting_is_named(project, chats, base, args, message):
    assert message in project.refused(config_of(chats, base, args))


def test_lora_on_a_tied_head_is_refused(project, chats):
    base = write_base(project.root / "base", tie_word_embeddings=True)
    assert "are one table" in project.refused(config_of(chats, base, {"lora": {"targets": ["q_proj", "lm_head"]}}))


def test_a_base_with_a_part_for_images_opens_again(project, chats, base):
    folder = shutil.copytree(base, project.root / "base")
    text = SMALL | {"vocab_size": 332, "num_hidden_layers": 1, "intermediate_size": 32, "num_key_value_heads": 1}
    text |= {"head_dim": 256, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    run = project.train(config_of(chats, folder, steps=1)).folder
    assert "base_weights" in last(run)["model"]
    assert predict.load(run).model.transformer.config.model_type == "qwen3_5_text"


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_a_base_on_the_hub_is_named_by_its_revision(project, chats):
    name = "distilbert/distilgpt2"
    run = project.train(config_of(chats, name, steps=1)).folder
    revision = last(run)["model"]["base_weights"]["revision"]
    assert revision == Path(transformers.utils.cached_file(name, "config.json")).parent.name and len(revision) == 40
    assert project.from_card(run, "--adapter")["model"].peft_config["default"].revision == revision


def test_without_peft_it_says_how_to_install_it(project, chats, base, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert 'pip install ".[lora]"' in project.refused(config_of(chats, base))
    project.train(config_of(chats, base, FROZEN, steps=1))
