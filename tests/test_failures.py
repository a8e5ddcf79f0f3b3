"""No work is lost to an exception, to running out of memory, or to a start that fails."""

import contextlib
import json
import os
import re
import shutil
import signal

import pytest
import torch
import toys
from support import assert_same_run, finish, last, load, logged, saved_steps, token_config, toy_config
from tiny_classifier import tiny

import train
from model.model import TextClassifier
from trainer import Trainer
from utils.run import folder as folder_module

BATCH_NORM = toy_config(model={"args": {"batch_norm": True}}, trainer={"log_every": 3})


def failing_at(step, where):
    class Failing(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.optimizer.register_step_pre_hook(lambda *_: self.fail("before the update"))
            self.optimizer.register_step_post_hook(lambda *_: self.fail("after the update"))
            self.model.layers[0].weight.register_hook(lambda _: self.fail("backward"))

        def fail(self, here):
            if (self.state.step + 1, here) == (step, where):
                raise ZeroDivisionError

        def compute_loss(self, model, batch):
            output, losses = super().compute_loss(model, batch)
            if model.training:
                self.fail("forward")
            return output, losses

        def train_step(self, micro_batches):
            if self.state.step + 1 == step and where == "second pass":
                self.backward(micro_batches)
                self.model.layers[0].weight.data += 1
                self.model.register_forward_hook(lambda *_: 1 / 0)
            if self.state.step + 1 == step and where == "after a change":
                with torch.no_grad():
                    self.model.layers[0].weight += 1
                raise ZeroDivisionError
            return super().train_step(micro_batches)

    return Failing


@pytest.mark.parametrize(
    "step, where, saved",
    [
        *((9, where, 8) for where in ("forward", "backward", "before the update")),
        *((9, where, 5) for where in ("after the update", "second pass", "after a change")),
        (6, "forward", 5),
        (2, "forward", 1),
    ],
)
def test_an_exception_saves_the_last_whole_step_and_never_half_of_one(project, monkeypatch, step, where, saved):
    reference = project.train(BATCH_NORM).folder
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(train, "Trainer", failing_at(step, where))
        project.train(BATCH_NORM, "--run-id", "a")
    assert saved_steps(project.saved / "toy/a")[-1] == saved
    assert f"checkpoint-step{saved}.pth" in project.capsys.readouterr().err
    assert_same_run(project.train("-r", project.saved / "ckpt.pth").folder, reference)


@pytest.mark.parametrize("after", [7, 5])
def test_an_exception_in_the_data_saves_too(project, monkeypatch, after):
    config = toy_config(trainer={"save_period": None, "eval_every": 100})
    reference, reads, read = project.train(config).folder, [], toys.Points.__getitem__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch.optim.AdamW, "zero_grad", lambda *_, old=torch.optim.AdamW.zero_grad: reads.append(old(*_)))
        patch.setattr(toys.Points, "__getitem__", lambda *args: 1 / 0 if len(reads) > after else read(*args))
        project.train(config, "--run-id", "a")
    assert saved_steps(project.saved / "toy/a") == [after]
    assert_same_run(project.train("-r", project.saved / "toy/a").folder, reference)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
def test_an_exception_in_one_of_two_processes_saves(project, rank):
    jobs = [
        ["with-toy", "FailingInOneProcess"],
        ["train", token_config(trainer={"failing_rank": rank}), "--run-id", "a"],
    ]
    finish(project.launch(*jobs, processes=2), status=1)
    assert saved_steps(project.saved / "toy/a")[-1] == 7
    assert_same_run(project.train("-r", project.saved / "toy/a").folder, project.train(token_config()).folder, 1e-5)


@pytest.mark.parametrize("nohup", [False, True])
def test_a_hang_up_saves_unless_it_is_ignored(project, monkeypatch, nohup):
    step = Trainer.train_step
    hang_up = lambda self: self.state.step == 6 and signal.raise_signal(signal.SIGHUP)  # noqa: E731
    monkeypatch.setattr(Trainer, "train_step", lambda self, batches: hang_up(self) or step(self, batches))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else lambda *_: None)
    try:
        folder = project.train(toy_config(), status=0 if nohup else 129).folder
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert saved_steps(folder)[-1] == (15 if nohup else 7)


@contextlib.contextmanager
def memory_for(rows, error, from_pass=0, training=True):
    """The tagger fails on more rows than this. Yields the sizes that it was given."""
    sizes, forward = [], toys.ToyTagger.forward

    def limited(self, tokens):
        output = forward(self, tokens)
        if self.layers_train() == training:
            sizes.append(len(tokens))
            if len(tokens) > rows and len(sizes) > from_pass:
                raise error
        return output

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toys.ToyTagger, "layers_train", lambda self: self.blocks.training, raising=False)
        patch.setattr(toys.ToyTagger, "forward", limited)
        yield sizes


OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory."),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
    MemoryError(),
]


@pytest.mark.parametrize("from_pass", [0, 5])
@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=lambda error: type(error).__name__)
@pytest.mark.quick_cases(2)
def test_out_of_memory_halves_the_micro_batch_and_goes_on(project, error, from_pass):
    reference = project.train(token_config()).folder
    with memory_for(2, error, from_pass):
        result = project.train_until(7, token_config())
    assert re.findall(r"micro_batch_size=(\d+)", result.err) == ["3", "2"]
    with memory_for(2, error) as sizes:
        assert "memory after" not in project.train("-r", result.folder).err
    assert max(sizes) == 2
    assert_same_run(result.folder, reference, 1e-5)
    with memory_for(2, error, training=False):
        project.run("test", "-r", result.folder)


def test_a_size_that_the_user_sets_replaces_the_lowered_one(project):
    with memory_for(2, MemoryError()):
        folder = project.train_until(7, token_config()).folder
    with memory_for(9, MemoryError()) as sizes:
        project.train("-r", folder, "--set", "trainer.micro_batch_size=5")
    assert max(sizes) == 5


def test_a_token_budget_and_a_validation_batch_are_halved_too(project):
    config = token_config(data_loader={"args": {"batch_size": None, "max_tokens": 60, "eval_batch_size": 64}})
    reference = project.train(config).folder
    with memory_for(6, MemoryError()):
        result = project.train(config)
    assert "micro_batch_tokens=" in result.err
    assert_same_run(result.folder, reference, 1e-5)
    with memory_for(16, MemoryError(), training=False):
        result = project.train(config)
    assert result.err.count("Validating again") == 2
    assert_same_run(result.folder, reference, 1e-5)


def test_when_one_row_is_too_much_the_run_is_saved_and_says_so(project):
    with memory_for(0, MemoryError(), from_pass=4):
        result = project.train(token_config(), status=1)
    assert "cannot be cut any smaller" in result.err
    assert saved_steps(result.folder) == [3]


def test_a_failed_start_leaves_a_folder_that_it_did_not_make(project, monkeypatch):
    monkeypatch.setenv("HOME", str(home := project.root / "home"))
    for folder, run_id in [(project.saved / "toy/mine", "mine"), (home, "~")]:
        folder.mkdir(parents=True)
        (folder / ".profile").write_text("keep")
        project.refused(toy_config(), "--run-id", run_id, "--set", "loss=none")
        assert [path.name for path in folder.iterdir()] == [".profile"]
    assert project.train(toy_config(), "--run-id", "~").folder == project.saved / "toy/~"


def test_a_checkpoint_with_no_run_id_never_takes_the_working_folder_for_its_own(project):
    checkpoint = last(project.train_until(3, toy_config()).folder)
    torch.save(checkpoint | {"run": {"id": None, "folder": "."}}, project.root / "odd.pth")
    (project.root / "config.json").write_text("mine")
    with contextlib.chdir(project.root):
        assert str(project.train("-r", "odd.pth").folder).startswith("saved/toy/")
    assert (project.root / "config.json").read_text() == "mine"


@pytest.mark.parametrize("place", ["copy.pth", "saved/ckpt.pth"])
def test_a_copy_in_another_project_trains_there(project, place):
    first = project.train_until(3, toy_config()).folder
    (project.root / "other/saved").mkdir(parents=True)
    shutil.copy(project.saved / "ckpt.pth", project.root / "other" / place)
    with contextlib.chdir(project.root / "other"):
        assert last(project.train("-r", place).folder)["step"] == load("saved/ckpt.pth")["step"] == 15
    assert saved_steps(first) == [load(project.saved / "ckpt.pth")["step"]] == [3]


def test_resuming_from_another_directory_keeps_to_the_run_s_own_save_dir(project):
    (project.root / "config.json").write_text(json.dumps(toy_config(trainer={"keep_checkpoints": None})))
    with contextlib.chdir(project.root):
        folder = project.root / project.train_until(7, "-c", "config.json").folder
    (elsewhere := project.root / "elsewhere").mkdir()
    with contextlib.chdir(elsewhere):
        project.train("-r", folder)
        assert (project.saved / "ckpt.pth").samefile(folder / "checkpoint-step15.pth")
        fork = project.train("-r", folder / "checkpoint-step5.pth").folder
    assert os.listdir(elsewhere) == []
    assert (fork.parent, logged(fork, "val_loss")) == (folder.parent, logged(folder, "val_loss"))


def test_running_out_of_memory_in_a_save_is_not_taken_for_success(project, monkeypatch):
    save = folder_module.save_checkpoint
    failures = [MemoryError()]

    def failing(path, checkpoint):
        if checkpoint["step"] == 15 and failures:
            raise failures.pop()
        save(path, checkpoint)

    monkeypatch.setattr(folder_module, "save_checkpoint", failing)
    folder = project.train(toy_config(), status=1).folder
    project.train("-r", folder)
    assert_same_run(folder, project.train(toy_config()).folder)


def test_a_row_that_does_not_fit_gets_gradient_checkpointing(project, topics, monkeypatch):
    config = tiny(topics, trainer={"micro_batch_size": 1, "max_steps": 3})
    reference = project.train(config).folder
    forward, calls = TextClassifier.forward, []

    def short_of_memory(self, **inputs):
        calls.append(self.training and torch.is_grad_enabled())
        if sum(calls) > 12 and not self.transformer.is_gradient_checkpointing:
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, **inputs)

    monkeypatch.setattr(TextClassifier, "forward", short_of_memory)
    result = project.train(config)
    assert "Going on with trainer.gradient_checkpointing" in result.err
    assert_same_run(result.folder, reference, 1e-6)
