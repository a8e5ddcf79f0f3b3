"""train() and load(), as a notebook uses them."""

import copy
import ctypes
import logging
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
import toys
import transformers
import trials
from support import assert_same_run, last, logged, saved_steps, toy_config
from support import load as read
from torch.utils.data import DataLoader
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from base import BaseDataLoader
from base.base_data_loader import as_loader
from parse_config import ConfigParser
from predict import load
from train import build_trainer, train
from utils.config.read import merge
from utils.errors import CheckpointError, ConfigError, Interrupted, UserError
from utils.log import handler


@pytest.fixture
def config(project):
    return toy_config(trainer={"save_dir": project.saved})


def test_a_path_a_dict_and_a_parser_train_as_the_script_does(project, config):
    reference = project.train(toy_config(), "--lr", 0.05).folder
    path = project.write_config(toy_config())
    change = {"optimizer.args.lr": 0.05}
    for given in (path, str(path), config, {"extends": path}, ConfigParser(config)):
        assert_same_run(train(given, change).folder, reference)
    assert len(list((project.saved / "toy").iterdir())) == 6


@pytest.mark.parametrize("monitor, step", [("max val_toy_scripted", 10), ("off", 15)])
def test_the_result_is_of_the_best_checkpoint_or_else_the_last(config, monitor, step):
    toys.SCORES[:] = [0.1, 0.9, 0.2]
    changes = {"metrics": ["toy_scripted"], "trainer.monitor": monitor}
    result = train(config, changes, run_id="a")
    assert (result.folder.name, result.best.parent, read(result.best)["step"]) == ("a", result.folder, step)
    assert result.scores == {name: logged(result.folder, name)[step] for name in ("val_loss", "val_toy_scripted")}
    assert train(config, changes, run_id="a") == train(resume=result.folder) == result


def test_python_values_are_welcome_and_the_dict_is_left_alone(config):
    config["optimizer"]["args"] |= {"lr": np.float64(0.01), "betas": (0.8, np.float32(0.5))}
    before = copy.deepcopy(config)
    result = train(config, {"trainer.epochs": np.int64(1), "metrics": ("accuracy",), "trainer.tensorboard": np.False_})
    assert last(result.folder)["optimizer"]["param_groups"][0]["betas"] == (0.8, 0.5)
    assert (last(result.folder)["step"], config) == (5, before)


def test_extra_types_train_and_predicting_needs_only_the_model(project, config):
    class Mine(torch.nn.Linear):
        def __init__(self, outputs):
            super().__init__(4, outputs)

    def my_loss(output, target, factor):
        return factor * toys.toy_steep(output, target)

    def my_metric(output, target):
        return len(target)

    named = {
        "model": {"type": "Mine", "args": {"outputs": 3}},
        "loss": {"type": "my_loss", "args": {"factor": 2}},
        "metrics": ["my_metric"],
    }
    result = train(config, named, extra=[Mine, my_loss, my_metric])
    assert result.scores["val_my_metric"] == 13
    model = load(result.best, extra=[Mine])
    expected = model.model(torch.tensor([1.0, 2, 3, 4])).tolist()
    assert model.predict([[1, 2, 3, 4]]) == model.predict("[1, 2, 3, 4]") == [{"prediction": pytest.approx(expected)}]
    assert (model.predict([]), model.tokenizer, model.model.training) == ([], None, False)
    with pytest.raises(ConfigError, match="extra"):
        load(result.folder)


def accuracy(output, target):
    return 0


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda config: train(config, {"trainer.epoch": 1}), "'epochs'"),
        (lambda config: train(config, {"loss": accuracy}), "list it in extra"),
        (lambda config: train(config, ["trainer.epochs=1"]), "dict of dotted paths"),
        (lambda config: train(config, extra=accuracy), "must list classes"),
        (lambda config: train(config, extra=[torch.nn.MSELoss()]), "must list classes"),
        (lambda config: train(config, extra=[accuracy]), "defined twice"),
        (lambda config: train(config, resume="x", run_id="a"), "new run"),
        (lambda config: train("saved/ckpt.pth"), "resume="),
        (lambda config: train("none.json"), "none.json"),
        (lambda config: train([1]), "is a JSON object"),
        (lambda config: train(), "Give train"),
        (lambda config: load("none.pth"), "no checkpoint"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(project, config, call, words):
    with pytest.raises(UserError, match=words):
        call(config)
    assert not list(project.saved.glob("*/*"))


def test_a_second_training_with_one_parser_gets_its_own_folder(config):
    parser = ConfigParser(config)
    first = train(parser)
    kept = first.best.read_bytes()
    parser["optimizer"]["args"]["lr"] = 1e-6
    second = train(parser)
    build_trainer(parser).train()
    assert len({first.folder, second.folder, parser.save_dir}) == 3
    assert first.best.read_bytes() == kept
    assert_same_run(parser.save_dir, second.folder)
    assert second.scores["val_loss"] > first.scores["val_loss"]


def test_a_second_training_starts_from_init_again(config):
    parser = ConfigParser(config, init=train(config, {"seed": 1}).best)
    first = train(parser).folder
    assert_same_run(train(parser).folder, first)
    build_trainer(parser).train()
    assert_same_run(parser.save_dir, first)


@pytest.mark.parametrize("order", [1, -1])
def test_two_parsers_with_one_run_id_lose_nothing(config, order):
    trained, idle = [ConfigParser(config, run_id="a") for _ in range(2)][::order]
    waiting = build_trainer(idle)
    result = train(trained)
    with pytest.raises(UserError, match="Build the trainer again"):
        waiting.train()
    with idle:
        pass
    assert train(idle) == result
    assert saved_steps(result.folder) == [10, 15]


def test_closing_the_first_of_two_parsers_leaves_the_second_its_folder(config):
    first, second = (ConfigParser(config, run_id="a") for _ in range(2))
    first.close()
    assert last(train(second).folder)["run"]["id"]


def test_a_change_to_the_config_takes_effect(project, config):
    parser = ConfigParser(config)
    parser["trainer"]["epochs"] = np.int64(1)
    parser["trainer"]["save_dir"] = project.root / "other"
    result = train(parser)
    assert result.folder.parents[1] == project.root / "other"
    assert_same_run(result.folder, train(config, {"trainer.epochs": 1}).folder)
    assert len(list((project.saved / "toy").iterdir())) == 1
    parser["trainer"]["epochs"] = "many"
    with pytest.raises(ConfigError, match=r"trainer\.epochs"):
        train(parser)


def test_a_change_to_a_resumed_config_is_checked_and_takes_effect(config):
    folder = train(config).folder
    parser = ConfigParser(None, folder)
    parser["trainer"]["epochs"] = 4
    assert last(train(parser).folder)["step"] == 20
    parser["seed"] = 1
    with pytest.raises(ConfigError, match="cannot change on resume"):
        train(parser)


def interrupting(trainer, step, times=1):
    def hook(*_):
        for _ in range(times * (trainer.state.step + 1 == step)):
            signal.raise_signal(signal.SIGINT)

    return trainer.optimizer.register_step_pre_hook(hook)


@pytest.mark.parametrize("step", [3, 5])
def test_after_ctrl_c_the_same_trainer_goes_on(config, step):
    trainer = build_trainer(ConfigParser(config))
    interrupting(trainer, step)
    with pytest.raises(Interrupted):
        trainer.train()
    assert saved_steps(trainer.config.save_dir) == [step]
    trainer.train()
    assert_same_run(trainer.config.save_dir, train(config).folder)


def test_a_second_ctrl_c_raises_and_does_not_end_the_process(config):
    trainer = build_trainer(ConfigParser(config))
    with interrupting(trainer, 7, times=2), pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()
    assert_same_run(trainer.config.save_dir, train(config).folder)


def test_each_config_has_its_own_log(config):
    first, second = (ConfigParser(merge(config, {"name": name})) for name in ("first", "second"))
    first.get_logger("mine").info("a note")
    trainers = [build_trainer(parser) for parser in (first, second)]
    trainers[0].train()
    load(first.save_dir)
    second.get_logger("mine").info("another remark")
    trainers[1].train()
    logs = [(parser.save_dir / "train.log").read_text() for parser in (first, second)]
    assert [text.count("step 15  val_loss") for text in logs] == [1, 1]
    assert [("a note" in text, "another remark" in text) for text in logs] == [(True, False), (False, True)]


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "firelighter", "transformers")]
    return {
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "attention": ALL_ATTENTION_FUNCTIONS["sdpa"],
        "logging": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "log": handler.destination,
        "bars": transformers.utils.logging.is_progress_bar_enabled(),
        "hooks": (threading.excepthook, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "environment": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    }


TEXTS = ["my [MASK] ___ kitten", "the [MASK] ___ puppy is old"]


@pytest.mark.parametrize("recipe", trials.NAMES)
def test_calls_leave_the_process_as_it_was_and_predict_as_the_script_does(project, monkeypatch, recipe):
    config = next(iter(trials.configs_of(recipe, project.root).values()))
    changes = {"trainer.save_dir": project.saved, "trainer.deterministic": True, "trainer.tensorboard": True}
    opened, open_library = [], ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *a, **k: opened.append(name) or open_library(name, *a, **k))
    before = process_state()
    result = train(config, changes)
    assert process_state() == before
    assert None not in opened  # which is how malloc is reached

    files = {path: path.stat().st_mtime_ns for path in project.root.rglob("*")}
    project.capsys.readouterr()
    rows = load(result.folder).predict(TEXTS)
    assert process_state() == before
    assert {path: path.stat().st_mtime_ns for path in project.root.rglob("*")} == files
    assert project.capsys.readouterr().out == ""
    assert rows == project.run("predict", "-r", result.folder, *TEXTS).rows


def test_a_failed_call_leaves_the_process_as_it_was(config):
    toys.SCORES[:] = [lambda: 1 / 0]
    before = process_state()
    with pytest.raises(ZeroDivisionError):
        train(config, {"metrics": ["toy_scripted"], "trainer.deterministic": True, "trainer.tensorboard": True})
    with pytest.raises(CheckpointError):
        load("none.pth")
    assert process_state() == before


@pytest.mark.parametrize("plain", [False, True])
def test_iterating_a_loader_leaves_the_generators_alone(plain):
    loader = BaseDataLoader(toys.Points(8, 0, 1.0), 4, seed=0).for_evaluation()
    if plain:
        loader = as_loader(DataLoader(toys.Points(8, 0, 1.0), 4), 0).for_evaluation()
    torch.manual_seed(0)
    draws = [torch.rand(()).item() for _ in range(2) for _ in loader.steps(0)]
    torch.manual_seed(0)
    assert draws == [torch.rand(()).item() for _ in range(4)]
    assert len({torch.rand(()).item() for _ in range(2) for _ in loader}) == 4
