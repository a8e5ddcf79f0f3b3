"""What a run records of itself, in run.json and for TensorBoard."""

import importlib.metadata
import json
import subprocess
import sys

from support import ROOT, logged, toy_config
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator


def test_a_run_records_its_command_commit_and_packages(project, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-c", "my config.json"])
    folder = project.train_until(3, toy_config()).folder
    monkeypatch.setattr(sys, "argv", ["train.py", "-r", "saved/ckpt.pth"])
    project.train("-r", folder)
    info = json.loads((folder / "run.json").read_text())
    head = subprocess.run(["git", "rev-parse", "--verify", "-q", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert (info["command"], info["git_commit"]) == ("train.py -c 'my config.json'", head.stdout.strip() or None)
    assert info["packages"]["torch"] == importlib.metadata.version("torch")
    assert info["resumes"] == [{"step": 3, "command": "train.py -r saved/ckpt.pth"}]


def test_a_tensorboard_that_stays_open_through_a_crash_shows_each_step_once(project):
    config = toy_config(trainer={"tensorboard": True, "keep_checkpoints": None})
    folder = project.train(config).folder
    board = EventAccumulator(str(folder)).Reload()
    for step in (10, 15):  # as if it had died before saving these
        (folder / f"checkpoint-step{step}.pth").unlink()
    (folder / "model_best.pth").unlink()
    project.train("-r", folder)
    assert [event.step for event in board.Reload().Tensors("loss")] == list(logged(folder, "loss"))
