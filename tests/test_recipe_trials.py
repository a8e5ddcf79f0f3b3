"""The guarantees, tried on every config in tests/recipes/."""

import pytest
import torch
import trials
from support import assert_same_run, finish, records

from utils.config.read import merge

# Adam would magnify rounding in gradients that are nearly zero.
SGD = {"optimizer": {"type": "SGD", "args": {"lr": 0.05, "momentum": 0.5}}}
BY_LOSS = {"trainer": {"monitor": "min val_loss"}}


@pytest.mark.parametrize("recipe", trials.NAMES)
def test_resume_is_exact(project, recipe):
    for config in trials.configs_of(recipe, project.root).values():
        reference = project.train(config).folder
        run_id = f"job{project.configs}"
        folder = project.train_until(2, config, "--run-id", run_id).folder
        project.train_until(5, config, "--run-id", run_id)
        project.train("-r", project.saved / "ckpt.pth")
        assert_same_run(folder, reference)


@pytest.mark.parametrize("recipe", trials.NAMES)
@pytest.mark.parametrize("limit", ["size=3", "size=1", "tokens=40", "padding=2"])
@pytest.mark.quick_cases(len(trials.NAMES))
def test_micro_batches_change_nothing(project, recipe, limit):
    for config in trials.configs_of(recipe, project.root).values():
        config = merge(config, SGD | BY_LOSS)
        reference = project.train(config).folder
        assert_same_run(project.train(config, "--set", f"trainer.micro_batch_{limit}").folder, reference, 1e-5)


@pytest.mark.parametrize("recipe", trials.NAMES)
@pytest.mark.exhaustive
def test_rounding_lengths_up_changes_nothing(project, recipe):
    for config in trials.configs_of(recipe, project.root).values():
        config = merge(config, SGD | BY_LOSS)
        rounded = project.train(config, "--set", "data_loader.args.pad_multiple=7").folder
        assert_same_run(rounded, project.train(config).folder, 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", trials.NAMES)
def test_a_compiled_run_matches_and_resumes(project, recipe):
    torch.compiler.reset()
    config = merge(next(iter(trials.configs_of(recipe, project.root).values())), SGD | BY_LOSS)
    folder = project.train_until(3, config, "--set", "trainer.compile=true").folder
    project.train("-r", folder)
    assert_same_run(folder, project.train(config).folder, 1e-4)


@pytest.mark.parametrize("strategies", [["ddp"], pytest.param(["zero", "fsdp"], marks=pytest.mark.exhaustive)])
def test_two_processes_change_nothing(project, strategies):
    """Every recipe under every strategy in one torchrun, as starting it costs more than the runs."""
    jobs, expected = [], {}
    for recipe in trials.NAMES:
        for name, config in trials.configs_of(recipe, project.root).items():
            config = merge(config, SGD | BY_LOSS | {"name": name})
            reference = project.train(config).folder
            project.run("test", "-r", reference)
            jobs.append(["test", "-r", reference, "-o", reference / "test2"])
            for strategy in strategies:
                jobs.append(["train", config, "--run-id", strategy, "--set", f"trainer.strategy={strategy}"])
                expected[project.saved / name / strategy] = reference
    finish(project.launch(*jobs, processes=2))
    for folder, reference in expected.items():
        assert_same_run(folder, reference, 1e-5)
        assert records(reference / "test2/predictions.jsonl") == records(reference / "test/predictions.jsonl")
        assert (reference / "test2/metrics.json").read_text() == (reference / "test/metrics.json").read_text()
