"""The logged learning rates, against transformers' and torch's own schedules."""

import pytest
import torch
import toys
import transformers
from support import assert_same_run, logged, toy_config
from torch.optim import lr_scheduler as schedulers

NESTED = [{"type": "LinearLR", "args": {"total_iters": 3}}, {"type": "CosineAnnealingLR", "args": {"T_max": 9}}]


def nested(optimizer):
    return [schedulers.LinearLR(optimizer, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9)]


CASES = [
    ("WarmupLinear", {"warmup": 4}, None, 1, lambda o: transformers.get_linear_schedule_with_warmup(o, 4, 15)),
    ("WarmupLinear", {"warmup": 0.2}, None, 1, lambda o: transformers.get_linear_schedule_with_warmup(o, 3, 15)),
    ("WarmupLinear", {}, "epoch", 5, lambda o: transformers.get_linear_schedule_with_warmup(o, 0, 3)),
    ("WarmupCosine", {"warmup": 0.1}, None, 1, lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, 15)),
    ("WarmupConstant", {"warmup": 4.0}, None, 1, lambda o: transformers.get_constant_schedule_with_warmup(o, 4)),
    ("WarmupInverseSqrt", {"warmup": 4}, None, 1, lambda o: transformers.get_inverse_sqrt_schedule(o, 4)),
    (
        "Triangular",
        {"steps_up": 5, "steps_down": 10, "floor": 0.1},
        None,
        1,
        lambda o: schedulers.CyclicLR(o, 0.002, 0.02, 5, 10, cycle_momentum=False),
    ),
    ("StepLR", {"step_size": 1}, None, 5, lambda o: schedulers.StepLR(o, 1)),
    ("StepLR", {"step_size": 4}, "step", 1, lambda o: schedulers.StepLR(o, 4)),
    ("MultiStepLR", {"milestones": [2]}, None, 5, lambda o: schedulers.MultiStepLR(o, [2])),
    ("ExponentialLR", {"gamma": 0.5}, None, 5, lambda o: schedulers.ExponentialLR(o, 0.5)),
    ("PolynomialLR", {}, None, 5, schedulers.PolynomialLR),
    ("CosineAnnealingWarmRestarts", {"T_0": 4}, "step", 1, lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4)),
    ("OneCycleLR", {"max_lr": 0.1}, None, 1, lambda o: schedulers.OneCycleLR(o, 0.1, 15)),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.1}, None, 1, lambda o: schedulers.CyclicLR(o, 0.01, 0.1)),
    ("ChainedScheduler", {"schedulers": NESTED}, "step", 1, lambda o: schedulers.ChainedScheduler(nested(o))),
    (
        "SequentialLR",
        {"schedulers": NESTED, "milestones": [3]},
        "step",
        1,
        lambda o: schedulers.SequentialLR(o, nested(o), [3]),
    ),
]


@pytest.mark.parametrize("name, args, interval, every, reference", CASES, ids=[case[0] for case in CASES])
@pytest.mark.quick_cases(6)
def test_rates_match_the_library_across_a_resume(project, name, args, interval, every, reference):
    config = toy_config(trainer={"log_every": 1}) | {"lr_scheduler": {"type": name, "args": args, "interval": interval}}
    folder = project.train_until(7, config).folder
    project.train("-r", folder)
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], 0.02)
    scheduler, expected = reference(optimizer), {}
    for step in range(1, 16):
        expected[step] = optimizer.param_groups[0]["lr"]
        optimizer.step()
        if step % every == 0:
            scheduler.step()
    assert logged(folder, "lr") == pytest.approx(expected)
    assert_same_run(folder, project.train(config).folder)


def test_plateau_follows_the_monitor_and_its_direction(project):
    toys.SCORES[:] = [0.1, 0.2, 0.15, 0.3, 0.1]
    config = toy_config(
        lr_scheduler={"type": "ReduceLROnPlateau", "args": {"patience": 0, "factor": 0.5}},
        metrics=["toy_scripted"],
        trainer={"eval_every": 3, "log_every": 1, "monitor": "max val_toy_scripted"},
    )
    assert list(logged(project.train(config).folder, "lr").values()) == [0.02] * 9 + [0.01] * 6


def test_a_schedule_shorter_than_the_run_is_refused(project):
    config = toy_config(lr_scheduler={"type": "OneCycleLR", "args": {"max_lr": 0.1, "total_steps": 5}})
    assert "total_steps" in project.refused(config)


@pytest.mark.parametrize("kind", ["SequentialLR", "ChainedScheduler"])
def test_a_composite_of_warm_up_schedulers_steps_with_the_optimizer(project, kind):
    parts = [{"type": "WarmupConstant", "args": {"warmup": 4}}, {"type": "WarmupLinear", "args": {"total_steps": 10}}]
    args = {"schedulers": parts, "milestones": [5]} if kind == "SequentialLR" else {"schedulers": parts[:1]}
    config = toy_config(trainer={"log_every": 1}) | {"lr_scheduler": {"type": kind, "args": args}}
    folder = project.train_until(7, config).folder
    project.train("-r", folder)
    rest = [1 - step / 10 if kind == "SequentialLR" else 1 for step in range(10)]
    assert list(logged(folder, "lr").values()) == pytest.approx([0.02 * x for x in [0, 0.25, 0.5, 0.75, 1, *rest]])


def test_a_scheduler_s_state_may_be_an_array(project):
    config = toy_config(trainer={"log_every": 1}) | {"lr_scheduler": {"type": "ToyArraySchedule"}}
    folder = project.train_until(7, config).folder
    project.train("-r", folder)
    assert list(logged(folder, "lr").values()) == pytest.approx([0.02 * 0.9**step for step in range(1, 16)])
