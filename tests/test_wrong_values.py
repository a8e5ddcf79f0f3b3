"""A wrong value for any documented key gives no traceback, and no error after step 1."""

import contextlib
import inspect
import json
import random
import re

import pytest
import trials
from support import ROOT
from torch.optim.optimizer import register_optimizer_step_post_hook

import model
import train
from utils.config.lookup import find_type
from utils.config.read import merge

WRONG = [None, -1, 0, 1.5, "x", [], ["x"], {"x": 1}]
PREFIXES = {
    "Top level": "",
    "Trainer": "trainer.",
    "Filling": "model.args.",
    "Architecture": "model.args.architecture.",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A wrong value may be taken for the name of a model, or may start a tracker."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def documented_keys(page):
    """From its tables that have a column of defaults."""
    for section in (ROOT / page).read_text(encoding="utf-8").split("\n## "):
        prefix = PREFIXES.get(section.partition("\n")[0], "data_loader.args.")
        for table in re.findall(r"\| Default \|.*\n((?:\|.*\n)+)", section + "\n"):
            for row in table.splitlines():
                yield from (prefix + name for name in re.findall(r"`(\w+)`", row.split("|")[1]))


def leaves(section, prefix=""):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def keys_of(recipe, config):
    own_page = "docs/classification.md" if recipe == "classification" else f"recipes/{recipe}/README.md"
    keys = {key for page in ("docs/config.md", "docs/data.md", own_page) for key in documented_keys(page)}
    keys |= {*leaves(config), "optimizer.weight_decay", "optimizer.groups", "lr_scheduler.interval"}
    for section in ("model", "loss"):
        if isinstance(config[section], dict):
            definition = find_type(config[section]["type"], model, section, callable)
            keys |= {f"{section}.args.{name}" for name in inspect.signature(definition).parameters}
    if recipe == "generation":
        decoding = (ROOT / own_page).read_text(encoding="utf-8").partition("generation` takes")[2]
        keys |= {f"model.args.generation.{name}" for name in re.findall(r"`(\w+)`", decoding.partition("\n\n")[0])}
    return sorted(keys)


def faults(project, config, changes):
    config = merge(config, {"trainer": {"max_steps": 2, "tensorboard": False}})
    arguments = project.arguments([config])
    for key, value in changes:
        steps = []
        command = [*arguments, "--set", f"{key}={json.dumps(value)}"]
        with contextlib.chdir(project.root), register_optimizer_step_post_hook(lambda *_: steps.append(1)):  # noqa: B023
            try:
                status = train.run_script(lambda: train.main(command))  # noqa: B023
            except Exception as error:
                status = repr(error)
        last_line = project.capsys.readouterr().err.strip().rpartition("\n")[2]
        if status != 0 and (status != 2 or steps):
            yield f"{key}={value!r}: {status} after {len(steps)} steps. {last_line}"


@pytest.mark.parametrize("recipe", trials.NAMES)
def test_a_sample_of_keys(project, recipe):
    config = next(iter(trials.configs_of(recipe, project.root).values()))
    rng = random.Random(recipe)
    changes = [(key, rng.choice(WRONG)) for key in rng.sample(keys_of(recipe, config), 10)]
    assert not list(faults(project, config, changes))


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", trials.NAMES)
@pytest.mark.parametrize("value", WRONG, ids=json.dumps)
def test_every_key(project, recipe, value):
    config = next(iter(trials.configs_of(recipe, project.root).values()))
    keys = keys_of(recipe, config)
    assert len(keys) > 70
    assert "\n".join(faults(project, config, [(key, value) for key in keys])) == ""
