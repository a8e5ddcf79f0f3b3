"""For test_signals.py: forks one training run a trial, and SIGKILLs each at a later point of its saving."""

import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import toys

import data_loader
import model
import train
from utils.config.lookup import definitions


def run_until_killed(config, saved, operations):
    def counted(function):
        def call(*args, **kwargs):
            nonlocal operations
            if operations == 0 and function is save:  # die with the file half written
                args[1].write(b"PK\x03\x04" + bytes(1000))
                args[1].flush()
            if operations == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            operations -= 1
            return function(*args, **kwargs)

        return call

    def arm(self, micro_batches):
        if self.state.step == 3:
            torch.save, os.replace, os.link, os.unlink, os.fsync = map(
                counted, (save, os.replace, os.link, os.unlink, os.fsync)
            )
        return step(self, micro_batches)

    save, step = torch.save, train.Trainer.train_step
    train.Trainer.train_step = arm
    train.main(["-c", config, "--run-id", "a", "--set", f"trainer.save_dir={saved}"])


if __name__ == "__main__":
    toys.install()
    for package in (data_loader, model):
        definitions(package)  # which imports their files, once here
    _, _, config, trials, root = sys.argv
    for trial in range(int(trials)):
        if (child := os.fork()) == 0:
            run_until_killed(config, Path(root) / f"trial{trial}", trial)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
