"""A stopped run ends as if it had never stopped, and -r does what it says."""

import json
import shutil
import signal
import sys

import pytest
import torch
import toys
from support import assert_same_run, curves, finish, last, load, logged, records, saved_steps, token_config, toy_config

from trainer import Trainer

PLATEAU = {"type": "ReduceLROnPlateau", "args": {"patience": 0, "factor": 0.5, "threshold": 0.3}}
CASES = {
    "warm-up": toy_config(),
    "plateau": toy_config(lr_scheduler=PLATEAU, trainer={"eval_every": 2}),
    "per-epoch": toy_config(lr_scheduler={"type": "StepLR", "args": {"step_size": 1}}, trainer={"eval_every": 0.5}),
    "numpy": toy_config(lr_scheduler={"type": "ToyNumpySchedule", "args": {}}),
    "one-cycle": toy_config(lr_scheduler={"type": "OneCycleLR", "args": {"max_lr": 0.1}}),
    "scaler": toy_config(loss={"type": "toy_steep", "args": {"factor": 200.0}}, trainer={"fp16": True}),
    "patience": toy_config(
        metrics=["toy_surprise"], trainer={"eval_every": 2, "monitor": "max val_toy_surprise", "early_stop": 4}
    ),
    "batch-norm": toy_config(model={"args": {"batch_norm": True}}, trainer={"keep_optimizer": False}),
    "masking": token_config(model={"args": {"dropout": 0.1}}, trainer={"micro_batch_size": 4}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.quick_cases(3)
def test_stopping_at_every_step_changes_nothing(project, case):
    reference = project.train(CASES[case]).folder
    folder = project.train_until(1, CASES[case]).folder
    for step in range(2, last(reference)["step"] + 1):
        assert f"step {step - 1}. Continuing in its folder" in project.train_until(step, "-r", folder).err
    project.train("-r", folder)
    assert_same_run(folder, reference)
    assert last(folder)["scaler"] == last(reference)["scaler"]


def test_the_cases_exercise_what_they_name(project):
    assert len(set(logged(project.train(CASES["plateau"]).folder, "lr").values())) > 2
    assert last(project.train(CASES["scaler"]).folder)["scaler"]["scale"] < 2**16
    assert last(project.train(CASES["patience"]).folder)["step"] == 10


@pytest.mark.parametrize("step", [3, 5, 15])
@pytest.mark.quick_cases(1)
def test_stopping_once_and_changing_the_workers(project, step):
    config = toy_config(trainer={"tensorboard": True})
    reference = project.train(config).folder
    folder = project.train_until(step, config, "--set", "data_loader.args.num_workers=2").folder
    project.train("-r", project.saved / "ckpt.pth", "--set", "data_loader.args.num_workers=1")
    assert_same_run(folder, reference)
    assert curves(folder) == curves(reference)
    assert {step: pytest.approx(value) for tag, step, value in curves(folder) if tag == "loss"} == logged(
        folder, "loss"
    )


@pytest.mark.exhaustive
def test_spawned_workers_give_the_same_run(project):
    config = toy_config(trainer={"epochs": None, "max_steps": 4}, data_loader={"args": {"validation_split": 8}})
    reference = project.train(config).folder
    folder = project.train_until(2, config).folder
    job = ["train", "-r", folder, "--set", "data_loader.args.num_workers=1"]
    finish(project.launch(job, env={"START_METHOD": "spawn"}))
    assert_same_run(folder, reference)


def test_earlier_batches_are_not_read_again(project, monkeypatch):
    config = toy_config(trainer={"epochs": 1}, data_loader={"args": {"rows": 40, "validation_split": 0}})
    folder = project.train_until(3, config).folder
    read, original = [], toys.Points.__getitem__
    monkeypatch.setattr(toys.Points, "__getitem__", lambda self, index: read.append(index) or original(self, index))
    project.train("-r", folder)
    assert len(read) == 16


def test_logs_written_after_the_checkpoint_are_cut(project, monkeypatch):
    config = toy_config(trainer={"tensorboard": True, "log_every": 1})
    reference = project.train(config).folder
    original = Trainer.train_step
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # which, like a kill, saves nothing
        patch.setattr(Trainer, "train_step", lambda self, b: sys.exit() if self.state.step == 8 else original(self, b))
        project.train(config, "--run-id", "crashed")
    folder = project.saved / "toy/crashed"
    assert (saved_steps(folder), records(folder)[-1]["step"]) == ([5], 8)
    project.train("-r", folder)
    assert_same_run(folder, reference)
    assert curves(folder) == curves(reference)


def test_a_signal_during_validation_does_not_wait_for_it(project, monkeypatch):
    reference = project.train(toy_config()).folder
    original = toys.ToyModel.forward

    def forward(self, x):
        if not self.training and len(x) > 4:  # a real validation, and not the dry run
            signal.raise_signal(signal.SIGUSR1)
        return original(self, x)

    with monkeypatch.context() as patch:
        patch.setattr(toys.ToyModel, "forward", forward)
        folder = project.train(toy_config(), status=128 + signal.SIGUSR1).folder
    assert (saved_steps(folder), logged(folder, "val_loss")) == ([5], {})
    project.train("-r", folder)
    assert_same_run(folder, reference)


def test_a_failing_metric_does_not_cost_the_epoch(project):
    toys.SCORES[:] = [lambda: 1 / 0, 0.1, 0.2, 0.3]
    with pytest.raises(ZeroDivisionError):
        project.train(toy_config(metrics=["toy_scripted"]), "--run-id", "a")
    result = project.train("-r", project.saved / "ckpt.pth")
    assert "step 5." in result.err
    assert logged(result.folder, "val_toy_scripted") == {5: 0.1, 10: 0.2, 15: 0.3}


def test_a_finished_run_says_how_to_extend_it(project):
    folder = project.train(toy_config()).folder
    before = records(folder)
    result = project.train("-r", project.saved / "ckpt.pth")
    assert "already finished" in result.out
    assert records(folder) == before
    command = next(line for line in result.out.splitlines() if "further" in line).split("train.py ")[1].split()
    project.train(*command)
    assert last(folder)["step"] == 20
    assert json.loads((folder / "config.json").read_text())["trainer"]["epochs"] == 4
    assert logged(folder, "lr")[16] == pytest.approx(0.02 * (20 - 15) / (20 - 3))  # the longer schedule's


def test_looking_at_a_finished_run_does_not_make_it_the_latest(project):
    old, new = (project.train(toy_config(seed=seed)).folder for seed in (1, 2))
    project.train("-r", old)
    assert (project.saved / "ckpt.pth").samefile(new / "checkpoint-step15.pth")


def test_a_lone_checkpoint_with_only_its_last_validation_left(project):
    shutil.rmtree(project.train_until(15, toy_config()).folder)
    assert load(project.train("-r", project.saved / "ckpt.pth").folder / "model_best.pth")["step"] == 15


def test_one_cycle_can_be_extended(project):
    folder = project.train(CASES["one-cycle"]).folder
    project.train("-r", folder, "--set", "trainer.epochs=5")
    assert last(folder)["step"] == 25


def test_an_older_checkpoint_continues_in_a_new_folder(project):
    first = project.train(toy_config(trainer={"keep_checkpoints": None, "tensorboard": True})).folder
    before = {path.name: path.read_bytes() for path in first.iterdir()}
    result = project.train("-r", first / "checkpoint-step5.pth")
    assert result.folder != first
    assert "holds later work" in result.err
    assert {path.name: path.read_bytes() for path in first.iterdir()} == before
    assert_same_run(result.folder, first)
    assert curves(result.folder) == curves(first)


def test_a_checkpoint_whose_folder_is_gone(project):
    reference = project.train(toy_config()).folder
    shutil.rmtree(project.train_until(7, toy_config()).folder)
    result = project.train("-r", project.saved / "ckpt.pth")
    assert "is gone" in result.err
    torch.testing.assert_close(last(result.folder)["state_dict"], last(reference)["state_dict"], rtol=0, atol=0)
    assert load(result.folder / "model_best.pth")["step"] == load(reference / "model_best.pth")["step"]


def test_another_run_under_the_same_path_is_left_alone(project):
    folder = project.train_until(7, toy_config(), "--run-id", "a").folder
    shutil.copy(project.saved / "ckpt.pth", project.root / "kept.pth")
    shutil.rmtree(folder)
    project.train_until(2, toy_config(seed=1), "--run-id", "a")
    assert project.train("-r", project.root / "kept.pth").folder != folder
    assert saved_steps(folder) == [2]


def test_a_copied_saved_folder_uses_its_own_runs(project):
    folder = project.train_until(7, toy_config(), "--run-id", "a").folder
    shutil.copytree(project.saved, project.root / "copy")
    assert project.train("-r", project.root / "copy/ckpt.pth").folder == project.root / "copy/toy/a"
    assert saved_steps(folder)[-1] == 7


def test_a_run_stopped_before_its_first_checkpoint_starts_again(project):
    reference = project.train(toy_config()).folder
    folder = project.train_until(3, toy_config()).folder
    (folder / "checkpoint-step3.pth").unlink()
    assert "starts from step 0" in project.train("-r", folder).err
    assert_same_run(folder, reference)


@pytest.mark.parametrize(
    "scheduler", [None, PLATEAU, {"type": "StepLR", "args": {"step_size": 1}}, {"type": "WarmupCosine", "args": {}}]
)
def test_a_new_rate_scales_the_rest_of_the_schedule(project, scheduler):
    config = toy_config(lr_scheduler=scheduler, trainer={"epochs": 2, "log_every": 1})
    reference = logged(project.train(config).folder, "lr")
    folder = project.train_until(7, config).folder
    project.train_until(8, "-r", folder, "--lr", 0.005)
    project.train("-r", folder)
    assert logged(folder, "lr") == pytest.approx({step: lr / (4 if step > 7 else 1) for step, lr in reference.items()})


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "data_loader.args.batch_size=4",
        "model.args.dropout=0.5",
        "trainer.monitor=max val_accuracy",
        "optimizer.weight_decay=0.5",
        "lr_scheduler.args.warmup=1",
        "loss=nll_loss",
    ],
)
def test_other_changes_are_refused(project, change):
    folder = project.train_until(2, toy_config()).folder
    message = project.refused("-r", folder, "--set", change)
    assert change.partition("=")[0] in message
    assert "--init" in message


def test_a_rate_that_the_scheduler_would_override_is_refused(project):
    folder = project.train_until(2, CASES["one-cycle"]).folder
    assert "--init" in project.refused("-r", folder, "--lr", 0.5)


def test_a_config_given_on_resume_takes_effect(project):
    folder = project.train_until(2, toy_config()).folder
    project.train("-r", folder, toy_config(trainer={"epochs": 1}))
    assert last(folder)["step"] == 5


def test_run_id_continues_the_same_config_and_refuses_another(project):
    reference = project.train(toy_config()).folder
    folder = project.train_until(7, toy_config(), "--run-id", "job").folder
    assert "optimizer.args.lr" in project.refused(toy_config(), "--run-id", "job", "--lr", 0.5)
    assert "step 7." in project.train(toy_config(), "--run-id", "job").err
    assert_same_run(folder, reference)
    assert "already finished" in project.train(toy_config(), "--run-id", "job").out


def test_run_id_continues_though_a_constructor_changes_its_arguments(project):
    config = toy_config(model={"type": "ToyFillsInDefaults", "args": {"settings": {"inner": {}}}})
    folder = project.train_until(7, config, "--run-id", "job").folder
    assert last(folder)["config"]["model"]["args"] == {"settings": {"inner": {}}}
    assert "step 7." in project.train(config, "--run-id", "job").err


def test_run_id_does_not_apply_init_a_second_time(project):
    start = project.train(toy_config(seed=3)).folder / "model_best.pth"
    reference = project.train(toy_config(), "--init", start).folder
    folder = project.train_until(7, toy_config(), "--init", start, "--run-id", "job").folder
    project.train(toy_config(), "--init", start, "--run-id", "job")
    assert_same_run(folder, reference)


def test_run_id_leaves_a_folder_of_other_files_alone(project):
    (folder := project.saved / "toy/mine").mkdir(parents=True)
    (folder / "notes.txt").write_text("keep")
    assert "other files" in project.refused(toy_config(), "--run-id", "mine")
    assert "--run-id" in project.refused(toy_config(), "--run-id", "../mine")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
