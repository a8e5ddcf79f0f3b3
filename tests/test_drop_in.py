"""Code and a config written for victoresque/pytorch-template, in a copy of the project, as real processes."""

import argparse
import contextlib
import json
import os
import pickle
import re
import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
import toys
from support import ROOT, last, load, logged
from torch.utils.data import DataLoader
from warm import run_python

from base import BaseTrainer
from parse_config import ConfigParser

LOADER = """
import torch
from torch.utils.data import TensorDataset
from base import BaseDataLoader

class BlobLoader(BaseDataLoader):
    def __init__(self, data_dir, batch_size, shuffle=True, validation_split=0.0, num_workers=1, training=True):
        x = torch.randn(200 if training else 30, 2, generator=torch.Generator().manual_seed(int(training)))
        self.dataset = TensorDataset(x, (x[:, 0] > x[:, 1]).long())
        super().__init__(self.dataset, batch_size, shuffle, validation_split, num_workers)
"""
MODEL = """
import torch
from base import BaseModel

class BlobNet(BaseModel):
    def __init__(self, num_classes=2):
        super().__init__()
        self.fc = torch.nn.Linear(2, num_classes)

    def forward(self, x):
        return self.fc(x).log_softmax(1)

def error_rate(output, target):
    return torch.sum(output.argmax(1) != target).item() / len(target)
"""
CONFIG = {
    "name": "Blobs",
    "n_gpu": 1,
    "arch": {"type": "BlobNet", "args": {}},
    "data_loader": {
        "type": "BlobLoader",
        "args": {"data_dir": "data/", "batch_size": 20, "shuffle": True, "validation_split": 0.1, "num_workers": 2},
    },
    "optimizer": {"type": "Adam", "args": {"lr": 0.2, "weight_decay": 0, "amsgrad": True}},
    "loss": "nll_loss",
    "metrics": ["accuracy", "top_k_acc", "error_rate"],
    "lr_scheduler": {"type": "StepLR", "args": {"step_size": 2, "gamma": 0.1}},
    "trainer": {
        "epochs": 3,
        "save_dir": "saved/",
        "save_period": 1,
        "verbosity": 2,
        "monitor": "min val_loss",
        "early_stop": 10,
        "tensorboard": True,
    },
}


def test_a_model_loader_and_config_drop_in(tmp_path):
    for name in ("base", "data_loader", "model", "trainer", "utils"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for script in ROOT.glob("*.py"):
        shutil.copy(script, tmp_path)
    (tmp_path / "data_loader/blobs.py").write_text(LOADER)
    (tmp_path / "model/blobs.py").write_text(MODEL)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def run(*args, status=0):
        done = run_python(*args, cwd=tmp_path)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done.stdout

    run("train.py", "-c", "config.json")
    (folder,) = (tmp_path / "saved/Blobs").iterdir()
    assert [round(rate, 9) for rate in logged(folder, "lr").values()] == [0.2, 0.2, 0.02, 0.02]
    scores = json.loads(run("test.py", "-r", "saved/ckpt.pth"))
    assert scores["accuracy"] > 0.8  # chance is a half
    assert round(scores["accuracy"] + scores["error_rate"], 9) == 1
    assert len((folder / "test/predictions.jsonl").read_text().splitlines()) == 30
    log_chances = json.loads(run("predict.py", "-r", "saved/ckpt.pth", "[3, -3]"))["prediction"]
    assert log_chances[1] > log_chances[0]
    assert run("train.py", "-c", "missing.json", status=2) == ""


def test_a_trainer_with_its_own_epoch_loop(project):
    class Mine(BaseTrainer):
        def __init__(self, *args):
            super().__init__(*args)
            self.data_loader = DataLoader(toys.Points(16, 0, 0), 4)

        def _train_epoch(self, epoch):
            for data, target in self.data_loader:
                self.optimizer.zero_grad()
                self.criterion(self.model(data), target).backward()
                self.optimizer.step()
            return {"score": [3, 1, 2, 4][epoch - 1]}

    def run(resume, epochs):
        settings = {"epochs": epochs, "monitor": "min score", "save_dir": str(project.saved), "tensorboard": False}
        config, model = ConfigParser({"trainer": settings}, resume), toys.ToyModel()
        Mine(model, torch.nn.functional.cross_entropy, [], torch.optim.SGD(model.parameters(), 0.1), config).train()
        return config.save_dir

    folder = run(run(None, 3), 4)
    assert logged(folder, "score") == {1: 3, 2: 1, 3: 2, 4: 4}
    assert (load(folder / "model_best.pth")["epoch"], last(folder)["epoch"]) == (2, 4)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code was run",)


def test_the_manual_gets_the_weights_out_of_its_checkpoint_and_runs_none_of_its_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.DataParallel(torch.nn.Linear(2, 3))
    config = argparse.Namespace(config=OrderedDict(name="a"), save_dir=tmp_path)
    old = {"arch": "Linear", "state_dict": model.state_dict(), "monitor_best": np.float64(0.5), "config": config}
    torch.save(old, "model_best.pth")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/moving.md").read_text(), re.DOTALL)
    exec(code, {})
    torch.testing.assert_close(torch.load("weights.pth"), dict(model.module.state_dict()))

    torch.save(old | {"config": RunsCode()}, "model_best.pth")
    with contextlib.suppress(pickle.UnpicklingError):
        exec(code, {})
    assert not Path("code was run").exists()
