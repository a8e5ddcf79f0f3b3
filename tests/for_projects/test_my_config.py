"""config.json trains, resumes exactly and exports. Each run takes the four steps of train.py --debug."""

import signal
from pathlib import Path

import pytest
import torch

import export
from base import BaseTrainer
from train import train
from utils.errors import Interrupted

CONFIG = Path(__file__).parents[1] / "config.json"


def debug_run(folder):
    changes = {"trainer.save_dir": str(folder), "trainer.deterministic": True}
    return train(CONFIG, changes | {"trainer.wandb": None, "trainer.mlflow": None}, run_id="trial", debug=True)


def last_weights(result):
    newest = max(result.folder.glob("checkpoint-step*.pth"), key=lambda path: path.stat().st_mtime_ns)
    return torch.load(newest, weights_only=True)["state_dict"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return debug_run(tmp_path_factory.mktemp("saved"))


def test_it_trains_to_finite_weights(unbroken):
    assert all(weight.isfinite().all() for weight in last_weights(unbroken).values())


def test_a_stopped_run_resumes_to_the_same_weights(unbroken, tmp_path, monkeypatch):
    start_step = BaseTrainer.start_step

    def stop_in_first_step(trainer):
        signal.raise_signal(signal.SIGTERM)
        start_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(BaseTrainer, "start_step", stop_in_first_step)
        debug_run(tmp_path)
    resumed = debug_run(tmp_path)
    torch.testing.assert_close(last_weights(resumed), last_weights(unbroken), rtol=0, atol=0)


def test_it_exports(unbroken, tmp_path):
    export.main(["-r", str(unbroken.best), "-o", str(tmp_path)])
    assert list(tmp_path.glob("*.safetensors"))
    assert (tmp_path / "README.md").exists()
