"""Trials that a run with a teacher must pass, for each recipe's own tests to call."""

import contextlib

import pytest
from support import assert_same_run, finish

import train
from parse_config import ConfigParser
from utils.config.read import merge

# Adam would magnify rounding in gradients that are nearly zero.
SGD = {"optimizer": {"type": "SGD", "args": {"lr": 0.05, "momentum": 0.5}}, "trainer": {"monitor": "min val_loss"}}


def taught(config, unlabelled=None, **teacher):
    """A student of another seed."""
    teacher = {key: str(value) if key in ("checkpoint", "name") else value for key, value in teacher.items()}
    config = merge(config, SGD | {"name": "student", "seed": 7})
    config = merge(config, {"trainer": {"teacher": teacher}})
    if unlabelled:
        config = merge(config, {"data_loader": {"data_files": {"unlabelled": str(unlabelled)}}})
    return config


@contextlib.contextmanager
def built(project, config, **options):
    with ConfigParser(merge(config, {"trainer": {"save_dir": str(project.saved)}}), **options) as parser:
        yield train.build_trainer(parser)


def assert_same_gradients(trainer, micro_batches, expected):
    """`expected` is a loss that was computed directly, on trainer.model."""
    expected.backward()
    gradients = {name: parameter.grad for name, parameter in trainer.model.named_parameters()}
    trainer.model.zero_grad()
    assert float(trainer.backward(micro_batches)) == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in trainer.model.named_parameters():
        if gradients[name] is not None:
            assert (parameter.grad - gradients[name]).norm() <= 1e-4 * gradients[name].norm() + 1e-6, name
    assert any(gradient is not None and gradient.any() for gradient in gradients.values())


def assert_resumes_and_cuts(project, config):
    reference = project.train(config).folder
    folder = project.train_until(3, config).folder
    project.train("-r", folder)
    assert_same_run(folder, reference)
    assert_same_run(project.train(config, "--set", "trainer.micro_batch_size=3").folder, reference, 1e-5)
    return reference


def assert_same_in_two_processes(project, config, reference, strategies=("ddp",)):
    """With an empty cache, so that the processes share the teacher's work too."""
    jobs = [["train", config, "--run-id", name, "--set", f"trainer.strategy={name}"] for name in strategies]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRELIGHTER_CACHE", str(project.root / "another cache"))
        finish(project.launch(*jobs, processes=2))
    for name in strategies:
        assert_same_run(project.saved / "student" / name, reference, 1e-5)
