"""State of the user's own is, after a stop and a resume, what an unbroken run has."""

import collections
import contextlib
import signal

import numpy as np
import pytest
import torch
from support import toy_config

import train
from trainer import Trainer
from utils.errors import DataError, Interrupted


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def out_of_memory():
    raise MemoryError


@pytest.fixture
def stopped_and_resumed(project, monkeypatch):
    """Return the last trainer of a run that `stop` is called in, during step 8 of 15."""

    def run(start=dict, change=lambda mine, step: None, stop=sigterm, extra=(), **changes):
        trainers, stops = [], [stop]

        class Mine(Trainer):
            def __init__(self, *args, **options):
                super().__init__(*args, **options)
                self.mine = self.stateful["mine"] = start()
                trainers.append(self)

            def train_step(self, micro_batches):
                change(self.mine, self.state.step + 1)
                if self.state.step + 1 == 8 and stops:
                    stops.pop()()
                return super().train_step(micro_batches)

        monkeypatch.setattr(train, "Trainer", Mine)
        config = toy_config(trainer={"save_dir": str(project.saved)}, **changes)
        with contextlib.suppress(ZeroDivisionError, Interrupted):
            train.train(config, run_id="a", extra=extra)
        train.train(config, run_id="a", extra=extra)
        assert trainers[-1].state.step == 15
        return trainers[-1]

    return run


@pytest.mark.parametrize("others", [{}, {"other": 1}])
def test_a_removed_key_stays_removed(stopped_and_resumed, others):
    def drop(mine, step):
        if step == 2:
            del mine["warmup"]

    assert stopped_and_resumed(lambda: {"warmup": True, **others}, drop).mine == others


@pytest.mark.parametrize("stop", [lambda: 1 / 0, out_of_memory, sigterm])
def test_a_large_array_is_never_saved_half_changed(stopped_and_resumed, stop):
    def count(mine, step):
        mine["seen"][500] += 1

    assert stopped_and_resumed(lambda: {"seen": np.zeros(5000)}, count, stop).mine["seen"][500] == 15


class Recent(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.window = collections.deque(maxlen=12)
        super().__init__(optimizer)

    def get_lr(self):
        self.window.append(self.last_epoch)
        return [lr / len(self.window) for lr in self.base_lrs]


def test_a_scheduler_s_deque_is_kept(stopped_and_resumed):
    trainer = stopped_and_resumed(extra=[Recent], lr_scheduler={"type": "Recent", "args": {}, "interval": "step"})
    assert list(trainer.lr_scheduler.window) == list(range(4, 16))
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.02 / 12)


@pytest.mark.parametrize("is_plain", [False, True])
def test_empty_validation_data_is_refused_by_name(project, monkeypatch, is_plain):
    def build(*args, **options):
        empty = torch.utils.data.DataLoader([]) if is_plain else options["data_loader"].for_evaluation([])
        return Trainer(*args, **options | {"valid_data_loader": empty})

    monkeypatch.setattr(train, "Trainer", build)
    with pytest.raises(DataError, match="validation data has no examples"):
        train.train(toy_config(trainer={"save_dir": str(project.saved)}))
