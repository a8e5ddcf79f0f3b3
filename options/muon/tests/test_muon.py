"""MuonAdamW, against torch's Muon and AdamW side by side."""

import copy

import pytest
import torch
import transformers
from support import assert_same_run, finish, last, logged, toy_config
from torch import nn

from options.muon import optimizer as optimizers
from options.muon.optimizer import MuonAdamW
from utils.config.binding import Binding
from utils.config.optimizer import GroupRules

MUON = {"type": "MuonAdamW", "args": {"lr": 0.02}, "weight_decay": 0.1, "groups": [{"pattern": "weight", "muon": True}]}


@pytest.mark.parametrize("bfloat16", [False, True])
def test_it_takes_the_steps_of_torch_s_two_optimizers(bfloat16, monkeypatch):
    monkeypatch.setattr(optimizers, "_has_fast_bfloat16", lambda device: bfloat16)
    if not bfloat16:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # so that torch's iterates in float32 too
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(shape)) for shape in [(6, 10), (10, 6), (5,), (7, 4)]]
    theirs = copy.deepcopy(ours)
    settings = {"lr": 0.1, "weight_decay": 0.2}
    steppers = [
        MuonAdamW([{"params": ours[:3]}, {"params": ours[3:], "muon": False}], **settings),
        torch.optim.Muon(theirs[:2], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[2:], betas=(0.9, 0.98), **settings),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for stepper in steppers:
            stepper.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def muon_names(model, **spec):
    groups = GroupRules(Binding({"type": "MuonAdamW", **spec}, "optimizer", MuonAdamW), False).trainable_groups(model)
    chosen = {parameter for group in MuonAdamW(groups).param_groups if group["muon"] for parameter in group["params"]}
    return {name for name, parameter in model.named_parameters() if parameter in chosen and parameter.ndim == 2}


def test_embeddings_heads_and_vectors_are_left_to_adamw():
    config = transformers.T5Config(vocab_size=9, d_model=4, d_ff=4, d_kv=2, num_layers=1, num_heads=2)
    model = transformers.T5ForSequenceClassification(config)
    inside = {name for name, module in model.named_modules() if isinstance(module, nn.Linear) and ".block." in name}
    assert len(inside) == 16  # and not the position bias, which is an embedding inside a layer
    assert muon_names(model) == {f"{name}.weight" for name in inside}
    changed = muon_names(model, groups=[{"pattern": "head.dense", "muon": True}, {"pattern": "block", "muon": False}])
    assert changed == {"classification_head.dense.weight"}


def test_a_run_resumes_exactly_under_one_schedule(project):
    config = toy_config(optimizer=MUON, lr_scheduler={"type": "WarmupLinear", "args": {"warmup": 2}})
    reference = project.train(config).folder
    folder = project.train_until(4, config).folder
    state = last(folder)["optimizer"]
    assert {frozenset(part) for part in state["state"].values()} == {
        frozenset({"momentum_buffer"}),
        frozenset({"step", "exp_avg", "exp_avg_sq"}),
    }
    assert len({group["lr"] for group in state["param_groups"]}) == 1
    project.train("-r", folder)
    assert_same_run(folder, reference)
    assert logged(folder, "val_loss")[15] < logged(folder, "val_loss")[5]


def test_a_model_with_no_layers_for_muon_is_told(project):
    assert "no matrix" in project.train(toy_config(optimizer=MUON | {"groups": []})).err


def test_several_processes_take_the_same_steps_unless_they_would_cut_a_matrix(project):
    config = toy_config(optimizer=MUON, model={"args": {"dropout": 0}})
    reference = project.train(config).folder
    jobs = [
        ["train", config, "--run-id", name, "--set", f"trainer.strategy={name}"] for name in ("ddp", "zero", "fsdp")
    ]
    assert "MuonAdamW works on whole matrices" in finish(project.launch(*jobs, processes=2), status=1)
    for name in ("ddp", "zero"):
        assert_same_run(reference.parent / name, reference, 1e-4)
