"""Mistakes come before training, and doubtful settings get a warning."""

import pytest
from support import assert_same_run, logged, toy_config
from torch.optim.optimizer import register_optimizer_step_pre_hook

import train
from trainer import trainer


@pytest.mark.parametrize(
    "change, words",
    [
        ('lr_scheduler={"type": "StepLR", "args": {"step_size": 0}}', ["lr_scheduler", "ZeroDivisionError"]),
        ('lr_scheduler={"type": "CosineAnnealingLR", "args": {"T_max": 0}}', ["lr_scheduler"]),
        ('metrics=[{"type": "f1", "args": {"average": "binary"}}]', ["two classes"]),
        ('metrics=["ToyTokenAccuracy", "toy_checksum"]', ["metrics: toy_checksum", "tests/toys.py, line"]),
        ('model={"type": "ToyTagger"}', ["the model", "trainer.verbosity=2"]),
        ("loss=ToyTokenLoss", ["the loss"]),
        ("loss=accuracy", ["Is it a metric?"]),
    ],
)
def test_a_mistake_that_needs_data_to_show_is_refused_before_step_1(project, change, words):
    with register_optimizer_step_pre_hook(lambda *_: pytest.fail("it took a step")):
        message = project.refused(toy_config(), "--set", change)
    assert all(word in message for word in words), message
    assert not list(project.saved.glob("*/*"))


def test_the_dry_run_changes_nothing(project, monkeypatch):
    config = toy_config(
        model={"args": {"batch_norm": True}}, lr_scheduler={"type": "OneCycleLR", "args": {"max_lr": 1}}
    )
    tried = project.train(config).folder
    monkeypatch.setattr(trainer, "dry_run", lambda *_: None)
    assert_same_run(tried, project.train(config).folder)


def test_a_metric_that_needs_many_rows_or_a_trained_model_is_not_refused(project):
    calls = []

    def needs_rows(output, target):
        return output.topk(10, dim=0).values.mean() if len(output) >= 10 else int("too few")

    def needs_training(output, target):
        calls.append(1)
        return 1 / (len(calls) - 1)

    changes = {"metrics": ["needs_rows", "needs_training"], "trainer.save_dir": project.saved}
    folder = train.train(toy_config(), changes, extra=[needs_rows, needs_training]).folder
    assert list(logged(folder, "val_needs_training")) == [5, 10, 15]


@pytest.mark.parametrize(
    "changes, words",
    [
        (["lr_scheduler.args.warmup=16"], "warm-up of 16 steps"),
        (["trainer.early_stop=2", "trainer.monitor=off"], "nothing is monitored"),
        (["trainer.early_stop=2", "data_loader.args.validation_split=0"], "nothing is monitored"),
    ],
)
def test_a_doubtful_setting_trains_with_one_line_about_it(project, changes, words):
    err = project.train(toy_config(), *(f"--set={change}" for change in changes)).err
    assert err.count(words) == 1
