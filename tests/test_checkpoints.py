"""What is saved and kept, and what happens to files that cannot be written or read."""

import errno
import math
import os
import pickle
import resource
import time

import pytest
import torch
import toys
from support import assert_same_run, last, load, saved_steps, toy_config
from torch.optim.optimizer import register_optimizer_step_post_hook

from utils.run import checkpoint

SCRIPTED = {"metrics": ["toy_scripted"]}
WATCH = {"monitor": "max val_toy_scripted"}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_long_save_period_still_leaves_the_best_and_the_last(project):
    toys.SCORES[:] = [0.1, 0.9, 0.2]
    folder = project.train(toy_config(**SCRIPTED, trainer=WATCH | {"save_period": 5})).folder
    assert load(folder / "model_best.pth")["step"] == 10
    assert last(folder)["step"] == load(project.saved / "ckpt.pth")["step"] == 15


def test_rotation_keeps_the_best_and_the_last(project):
    toys.SCORES[:] = [0.9, 0.1, 0.2]
    folder = project.train(toy_config(**SCRIPTED, trainer=WATCH | {"save_every": 1, "keep_checkpoints": 1})).folder
    assert saved_steps(folder) == [15]
    assert load(folder / "model_best.pth")["step"] == 5


@pytest.mark.parametrize("mode, scores", [("max", [math.nan, 0.5, 0.7]), ("min", [math.nan, 0.7, 0.5])])
def test_nan_is_never_the_best(project, mode, scores):
    toys.SCORES[:] = scores
    result = project.train(toy_config(**SCRIPTED, trainer={"monitor": f"{mode} val_toy_scripted"}))
    assert load(result.folder / "model_best.pth")["step"] == 15
    assert f"{scores[-1]:.4f}" in result.out
    assert "NaN" not in (result.folder / "metrics.jsonl").read_text()


@pytest.mark.parametrize(
    "setting, steps",
    [
        ({"save_every": 4, "save_period": None}, [4, 8, 12, 15]),
        ({"save_every": 0.5}, [3, 5, 8, 10, 13, 15]),
        ({"save_period": 2}, [10, 15]),
        ({"save_minutes": 1e-9}, list(range(1, 16))),
    ],
)
def test_when_checkpoints_are_written(project, setting, steps):
    config = toy_config(trainer=setting | {"keep_checkpoints": None, "monitor": "off"})
    assert saved_steps(project.train(config).folder) == steps


def test_save_minutes_follows_the_clock(project, monkeypatch):
    minutes = []
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * sum(minutes))
    trainer = {"keep_checkpoints": None, "save_period": None}
    config = toy_config(trainer=trainer, data_loader={"args": {"rows": 37, "validation_split": 0}})
    with register_optimizer_step_post_hook(lambda *_: minutes.append(4)):
        folder = project.train(config).folder
    assert saved_steps(folder) == [4, 8, 12, 15]


def test_keep_optimizer_false_slims_only_the_best(project):
    folder = project.train(toy_config(trainer={"keep_optimizer": False})).folder
    assert "optimizer" not in load(folder / "model_best.pth")
    assert "optimizer" in last(folder)
    assert "--init" in project.refused("-r", folder / "model_best.pth")
    assert "accuracy" in project.run("test", "-r", folder).out


def test_two_runs_in_one_second_get_two_folders(project, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *args: "20260101_000000")
    first, second = (project.train(toy_config(seed=seed)).folder for seed in (1, 2))
    assert [last(folder)["config"]["seed"] for folder in (first, second)] == [1, 2]


def test_a_file_system_without_hard_links(project, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "Operation not permitted")

    reference = project.train(toy_config()).folder
    monkeypatch.setattr(os, "link", refuse)
    folder = project.train_until(7, toy_config()).folder
    project.train("-r", project.saved / "ckpt.pth")
    assert_same_run(folder, reference)


def test_a_failed_write_leaves_the_earlier_checkpoints(project):
    config = toy_config(model={"args": {"width": 2000}})
    reference = project.train(config).folder
    folder = project.train_until(7, config).folder
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        message = project.train("-r", folder, status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Could not write {folder}/checkpoint-step10.pth: File too large" in message
    assert f"last good checkpoint is {folder}/checkpoint-step7.pth" in message
    assert not list(folder.glob(".*.tmp"))
    project.train("-r", project.saved / "ckpt.pth")
    assert_same_run(folder, reference)


@pytest.mark.parametrize("damage", ["cut", "flipped", "emptied"])
@pytest.mark.parametrize("step", [8, 11])  # at 11, the damaged file's predecessor is also the best
def test_a_damaged_newest_checkpoint_falls_back(project, damage, step):
    config = toy_config(model={"args": {"width": 500}})
    reference = project.train(config).folder
    folder = project.train_until(step, config).folder
    path = folder / f"checkpoint-step{step}.pth"
    content = bytearray(path.read_bytes())
    weights = load(path)["state_dict"]["layers.0.weight"].numpy().tobytes()
    content[content.index(weights) + 100] ^= 1
    path.write_bytes({"cut": content[:5000], "flipped": content, "emptied": b""}[damage])
    assert "damaged" in project.refused("-r", path)
    result = project.train("-r", folder)
    assert f"warning: {path} is damaged" in result.err
    assert f"step {step // 5 * 5}." in result.err
    assert_same_run(folder, reference)


def test_damage_to_a_checkpoint_that_is_also_the_best(project):
    reference = project.train(toy_config()).folder
    folder = project.train(toy_config()).folder
    assert load(folder / "model_best.pth")["step"] == 15
    (folder / "model_best.pth").write_bytes(b"gone")  # a hard link, so the newest checkpoint goes with it
    assert "step 10" in project.run("test", "-r", folder).err
    project.train("-r", folder)
    assert_same_run(folder, reference)


def test_an_export_is_not_taken_for_a_run(project):
    (project.root / "model.safetensors").touch()
    assert "is an exported model" in project.refused("-r", project.root, "hello", script="predict")


def test_a_folder_with_only_damaged_checkpoints_is_not_restarted(project):
    folder = project.train_until(2, toy_config()).folder
    (folder / "checkpoint-step2.pth").write_bytes(b"gone")
    assert "no whole checkpoint" in project.refused("-r", folder)


@pytest.mark.parametrize("script", ["train", "test"])
def test_foreign_files_are_refused_and_never_run(project, script):
    good = last(project.train(toy_config()).folder)
    trap, path = Trap(project.root / "sprung"), project.root / "other.pth"
    for write, words in [
        (lambda: path.write_bytes(pickle.dumps(trap)), "not a checkpoint"),
        (lambda: torch.save(good | {"extra": trap}, path), "unsafe"),
        (lambda: torch.save(good["state_dict"], path), "not a checkpoint"),
        (lambda: torch.save(torch.ones(2), path), "not a checkpoint"),
        (lambda: torch.save(good | {"format_version": checkpoint.FORMAT_VERSION + 1}, path), "newer"),
        (path.unlink, "no checkpoint at"),
    ]:
        write()
        assert words in project.refused("-r", path, script=script)
    assert not trap.path.exists()


def test_a_newer_format_in_a_folder_is_not_passed_over(project):
    folder = project.train_until(7, toy_config()).folder
    torch.save(last(folder) | {"format_version": 99}, folder / "checkpoint-step9.pth")
    assert "newer" in project.refused("-r", folder)


def test_the_folder_above_a_run_gets_a_hint(project):
    folder = project.train(toy_config()).folder
    assert str(folder) in project.refused("-r", project.saved)
