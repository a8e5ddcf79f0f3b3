"""The step and the run, against loops written out by hand."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import toys
from support import assert_same_run, last, load, logged, records, saved_steps, token_config, toy_config
from torch.utils.data import DataLoader

import data_loader as module_data
import model as module_model
from model.loss import cross_entropy
from model.metric import accuracy
from parse_config import ConfigParser
from train import train
from trainer import Trainer
from utils.config.read import merge
from utils.errors import ConfigError, Interrupted
from utils.hardware.devices import prepare_device

EXACT = {"model": {"args": {"dropout": 0}}, "optimizer": {"type": "SGD", "args": {"lr": 0.3}, "weight_decay": None}}
WEIGHTS = [1.0, 5.0, 0.2]


def token_mean(output, target):
    tokens = F.cross_entropy(output.transpose(1, 2), target) if (target >= 0).any() else 0
    return tokens + 0.01 * output[:, 0].square().sum(1).mean()


@pytest.mark.parametrize("micro_batch_size", [None, 1, 2, 5])
@pytest.mark.parametrize(
    "config, whole_batch_loss",
    [
        (token_config(), token_mean),
        (toy_config(), F.cross_entropy),
        (
            toy_config(loss={"type": "WeightedCrossEntropy", "args": {"weights": WEIGHTS}}),
            lambda output, target: F.cross_entropy(output, target, torch.tensor(WEIGHTS)),
        ),
    ],
    ids=["tokens", "rows", "class-weights"],
)
def test_any_micro_batch_size_gives_the_gradient_of_the_whole_batch(
    project, config, whole_batch_loss, micro_batch_size
):
    trainer = {"epochs": 2, "micro_batch_size": micro_batch_size, "max_grad_norm": 0.5, "log_every": 1}
    config = merge(config, EXACT | {"lr_scheduler": None, "trainer": trainer})
    config["optimizer"]["args"].pop("momentum", None)
    folder = project.train(config).folder

    parser = ConfigParser(config, training=False)
    loader, model = parser.init_obj("data_loader", module_data), parser.init_obj("model", module_model)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for _ in range(2):
        for data, target in loader:
            optimizer.zero_grad()
            loss = whole_batch_loss(model(**data) if isinstance(data, dict) else model(data), target)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())
    torch.testing.assert_close(last(folder)["state_dict"], model.state_dict())
    assert list(logged(folder, "loss").values()) == pytest.approx(losses, rel=1e-5)


def test_each_part_of_a_loss_is_logged(project):
    for record in records(project.train(token_config()).folder):
        prefix = "val_" if "val_loss" in record else ""
        assert record[f"{prefix}loss"] == pytest.approx(record[f"{prefix}tokens_loss"] + record[f"{prefix}rows_loss"])


@pytest.mark.parametrize(
    "setting, steps",
    [
        ({}, [5, 10, 15]),
        ({"eval_every": 4}, [4, 8, 12, 15]),
        ({"eval_every": 0.5}, [3, 5, 8, 10, 13, 15]),
        ({"eval_every": 1.0}, [5, 10, 15]),
        ({"eval_every": 6.0}, [6, 12, 15]),
        ({"max_steps": 7}, [5, 7]),
        ({"max_steps": 22, "epochs": None}, [5, 10, 15, 20, 22]),
    ],
)
def test_when_validation_runs(project, setting, steps):
    assert list(logged(project.train(toy_config(trainer=setting)).folder, "val_loss")) == steps


def test_validating_more_often_does_not_change_the_weights(project):
    config = toy_config(model={"args": {"batch_norm": True}})
    often, seldom = (project.train(config, "--set", f"trainer.eval_every={n}").folder for n in (1, 100))
    torch.testing.assert_close(last(often)["state_dict"], last(seldom)["state_dict"], rtol=0, atol=0)
    assert logged(often, "val_loss")[15] == logged(seldom, "val_loss")[15]


def test_early_stopping_counts_validations_since_the_best(project):
    toys.SCORES[:] = [0.5, 0.4, 0.6, 0.59, 0.1, 0.9]
    trainer = {"eval_every": 2, "monitor": "max val_toy_scripted", "early_stop": 2}
    result = project.train(toy_config(metrics=["toy_scripted"], trainer=trainer))
    assert (last(result.folder)["step"], load(result.folder / "model_best.pth")["step"]) == (10, 6)
    assert "stopped early" in result.out
    assert "--set trainer.early_stop=4" in project.train("-r", result.folder).out


def test_the_test_split_can_be_scored_every_few_epochs(project):
    folder = project.train(toy_config(trainer={"epochs": 4, "test_period": 2})).folder
    scores = json.loads(project.run("test", "-r", folder / "checkpoint-step20.pth").out)
    assert list(logged(folder, "test_loss")) == [10, 20]
    assert logged(folder, "test_loss")[20] == scores["loss"]


def test_a_nan_step_is_skipped_and_leaves_no_trace(project):
    data = {"args": {"poisoned": [20], "rows": 40, "validation_split": 0, "shuffle": False}}
    trainer = {"epochs": 1, "save_every": 1, "keep_checkpoints": None, "log_every": 1}
    result = project.train(toy_config(model={"args": {"batch_norm": True}}, data_loader=data, trainer=trainer))
    before, after, later = (load(result.folder / f"checkpoint-step{step}.pth") for step in (2, 3, 4))
    assert "Step 3 was skipped: its loss is not finite" in result.err
    torch.testing.assert_close(after["state_dict"], before["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(after["optimizer"]["state"], before["optimizer"]["state"], rtol=0, atol=0)
    assert not torch.equal(later["state_dict"]["layers.0.weight"], after["state_dict"]["layers.0.weight"])
    assert list(logged(result.folder, "loss")) == [1, 2, 4, 5]


@pytest.mark.parametrize("precision, step", [("fp32", 5), ("fp16", 21)])  # the scaler first halves 2^16 down to 1
def test_the_run_stops_after_several_bad_steps(project, precision, step):
    result = project.train(toy_config(loss="toy_kinked", trainer={"precision": precision, "epochs": 9}), status=1)
    assert "gradient was not finite for 5 steps in a row" in result.err
    assert result.err.rpartition("warning: ")[2].startswith(f"Step {step} was skipped")
    for path in result.folder.glob("*.pth"):
        assert all(tensor.isfinite().all() for tensor in load(path)["state_dict"].values())


def test_fp16_overflow_does_not_count(project):
    config = toy_config(loss={"type": "toy_steep", "args": {"factor": 1000.0}}, trainer={"fp16": True, "epochs": 5})
    result = project.train(config)
    assert last(result.folder)["scaler"]["scale"] <= 2**9  # at least seven overflows in a row
    assert "skipped" not in result.err
    assert logged(result.folder, "val_loss")[25] < logged(result.folder, "val_loss")[5]


def test_weights_that_overflow_are_never_saved(project):
    config = toy_config(**EXACT, loss={"type": "toy_steep", "args": {"factor": 1e10}}, lr_scheduler=None)
    result = project.train(config, "--lr", 1e35, "--set", "trainer.save_every=1", status=1)
    assert "overflowed" in result.err
    assert saved_steps(result.folder) == []


def test_bf16_is_close_to_fp32_but_not_the_same(project):
    low, full = (project.train(toy_config(trainer={"precision": name})).folder for name in ("bf16", "fp32"))
    assert logged(low, "val_loss") != logged(full, "val_loss")
    assert logged(low, "val_loss") == pytest.approx(logged(full, "val_loss"), abs=0.03)


def test_debug_runs_every_stage_and_leaves_the_latest_checkpoint_alone(project):
    real = project.train(toy_config()).folder
    folder = project.train(toy_config(), "--debug").folder
    project.train("-r", folder, "--set", "trainer.max_steps=5")
    assert (list(logged(folder, "val_loss")), list(logged(folder, "test_loss"))) == ([2, 4, 5], [4, 5])
    assert (folder / "model_best.pth").exists()
    assert (project.saved / "ckpt.pth").samefile(real / "checkpoint-step15.pth")


def test_results_go_to_stdout_and_progress_to_stderr_and_the_log(project):
    result = project.train(toy_config())
    best = min(logged(result.folder, "val_loss").values())
    assert result.out.splitlines()[1:] == [
        f"Best val_loss: {best:.4f}, at step 15.",
        f"Model: {result.folder}/model_best.pth",
        f"Next: python test.py -r {result.folder}",
    ]
    assert "\r" not in result.err
    for text in (result.err, (result.folder / "train.log").read_text()):
        assert all(words in text for words in ("step 2/15  loss", "steps/s", " left", "val_accuracy", "peak memory"))
    assert project.train(toy_config(trainer={"verbosity": 0})).err == ""


def test_a_terminal_gets_a_bar(project, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    err = project.train(toy_config()).err
    assert all(words in err for words in ("\r", "%|", "epoch 1: ", "loss ", "step/s"))
    assert "steps/s" not in err


def by_hand(project, model, loader, resume=None, **changes):
    config = merge({"name": "mine", "trainer": {"epochs": 3, "save_dir": str(project.saved), "log_every": 1}}, changes)
    parser = ConfigParser(config, resume)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    valid = DataLoader(toys.Points(11, 5, 0.0), batch_size=4)
    trainer = Trainer(model, cross_entropy, [accuracy], optimizer, parser, torch.device("cpu"), loader, valid)
    return trainer, parser.save_dir


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"generator": torch.Generator()}])
def test_a_plain_data_loader_resumes_by_replay(project, options):
    model = toys.ToyModel(dropout=0.2)
    loader = DataLoader(toys.Points(37, 0, 0.1), batch_size=8, shuffle=True, **options)
    trainer, reference = by_hand(project, copy.deepcopy(model), loader)
    trainer.train()
    trainer, folder = by_hand(project, model, loader)
    model.register_forward_hook(lambda *_: setattr(trainer.stop, "number", 15 * (trainer.state.step == 6)))
    with pytest.raises(Interrupted):
        trainer.train()
    assert saved_steps(folder)[-1] == 7
    by_hand(project, toys.ToyModel(dropout=0.2), loader, resume=folder)[0].train()
    assert_same_run(folder, reference)


def test_a_plain_data_loader_refuses_micro_batches(project):
    trainer, _ = by_hand(project, toys.ToyModel(), DataLoader(toys.Points(8, 0, 0), 4), trainer={"micro_batch_size": 2})
    with pytest.raises(ConfigError, match="micro-batches"):
        trainer.train()


def test_data_parallel_leaves_no_prefix_in_the_checkpoint(project):
    model = toys.ToyModel()
    trainer, folder = by_hand(project, torch.nn.DataParallel(model), DataLoader(toys.Points(8, 0, 0), 4))
    trainer.train()
    torch.testing.assert_close(last(folder)["state_dict"], model.state_dict(), check_device=False)


@pytest.mark.parametrize(
    "gpus, mps, asked, device, ids, notice",
    [
        (0, False, 1, "cpu", [], "using the CPU"),
        (0, True, 1, "mps", [], "using Apple MPS"),
        (2, False, 0, "cpu", [], ""),
        (2, False, 1, "cuda:0", [0], ""),
        (2, False, -1, "cuda:0", [0, 1], ""),
        (2, False, 4, "cuda:0", [0, 1], "this machine has 2"),
    ],
)
def test_choosing_the_device(monkeypatch, capsys, gpus, mps, asked, device, ids, notice):
    ConfigParser({}, training=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert prepare_device(asked) == (torch.device(device), ids)
    err = capsys.readouterr().err
    assert notice in err if notice else not err


@pytest.mark.exhaustive
def test_compile_with_varying_lengths_and_resume(project):
    reference = project.train(token_config()).folder
    folder = project.train_until(3, token_config(trainer={"compile": True})).folder
    project.train("-r", folder)
    assert_same_run(folder, reference, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("n_gpu", [1, -1])
def test_cuda_gives_the_run_of_the_cpu(project, n_gpu):
    config = token_config(trainer={"precision": "fp32", "deterministic": True})
    folder = project.train_until(3, config, "--set", f"n_gpu={n_gpu}").folder
    assert all(tensor.device.type == "cpu" for tensor in last(folder)["state_dict"].values())
    project.train("-r", folder)
    assert_same_run(folder, project.train(config).folder, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_cuda_mixed_precision_learns_and_resumes_on_the_cpu(project, precision):
    folder = project.train_until(12, toy_config(n_gpu=1, trainer={"precision": precision})).folder
    project.train("-r", folder, "--set", "n_gpu=0", "--set", "trainer.precision=fp32")
    assert logged(folder, "val_loss")[15] < logged(folder, "val_loss")[5]


def test_drop_last_leaves_out_a_random_remainder_in_training_only(project):
    config = token_config(data_loader={"args": {"drop_last": True}})
    loader = ConfigParser(config, training=False).init_obj("data_loader", module_data)
    epochs = [list(loader.plan(epoch)) for epoch in range(1, 9)]
    assert {len(batch) for batches in epochs for batch in batches} == {6}
    dropped = [set(loader.sampler) - {i for batch in batches for i in batch} for batches in epochs]
    assert len({int(loader.lengths[index]) for (index,) in dropped}) > 1  # and not always the shortest
    assert sum(map(len, loader.split_validation().plan(0))) == 101
    assert last(project.train(config).folder)["step"] == 8
    assert "drop_last leaves none" in project.refused(config, "--bs", 26)
    assert "max_tokens" in project.refused(config, "--set", "data_loader.args.max_tokens=50")


def test_a_validation_loss_of_zero_can_be_the_best(project):
    values = [0.0, 0.0, 0.3]

    def scripted(output, target):
        return cross_entropy(output, target) if output.requires_grad else torch.tensor(values.pop(0))

    data = {"args": {"validation_split": 5, "rows": 42}}
    result = train(toy_config(loss="scripted", data_loader=data), {"trainer.save_dir": project.saved}, extra=[scripted])
    assert (load(result.best)["step"], result.scores["val_loss"]) == (5, 0)


def test_an_exception_in_validation_leaves_each_module_in_its_mode(project):
    model = toys.ToyModel()
    trainer, _ = by_hand(project, model, DataLoader(toys.Points(8, 0, 0), 4))
    trainer.optimizer.register_step_post_hook(lambda *_: model.layers[3].eval() and None)
    model.register_forward_hook(lambda module, *_: None if module.training else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert (model.training, [layer.training for layer in model.layers]) == (True, [True, True, True, False, True])


def test_a_wrapped_plain_loader_can_be_iterated(project):
    points = toys.Points(10, 0, 0)
    trainer, _ = by_hand(project, toys.ToyModel(), DataLoader(points, 4))
    assert torch.equal(torch.cat([target for _, target in trainer.data_loader]), points.y)
    assert sum(len(target) for _, target in trainer.eval_loaders["val"]) == 11
