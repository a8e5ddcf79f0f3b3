"""Runs several script calls in one real process (or under one torchrun), since starting Python is slow.

The environment can hold a run at a known step, so that a test never races it:
HOLD_AT=N writes HOLD_DIR/held<rank> (with the process id) in step N and waits for HOLD_DIR/go.
A job "stop-at N ..." is train.py with a SIGTERM reaching the last process alone during step N.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import toys

import export
import predict
import test
import train
from trainer import Trainer
from utils.errors import run_script
from utils.hardware import processes

take_step = Trainer.train_step
stop_at = None


def watched_step(self, micro_batches):
    step = self.state.step + 1
    if step == stop_at and processes.rank() == processes.world_size() - 1:
        signal.raise_signal(signal.SIGTERM)
    if step == int(os.environ.get("HOLD_AT", "0")):
        folder = Path(os.environ["HOLD_DIR"])
        (folder / "pid").with_suffix(f".{processes.rank()}").write_text(str(os.getpid()))
        (folder / "pid").with_suffix(f".{processes.rank()}").rename(folder / f"held{processes.rank()}")
        deadline = time.monotonic() + 300
        while not (folder / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
    return take_step(self, micro_batches)


if __name__ == "__main__":
    toys.install()
    Trainer.train_step = watched_step
    multiprocessing.set_start_method(os.environ.get("START_METHOD"))
    for name, *args in json.loads(sys.argv[1]):
        stop_at = int(args.pop(0)) if name == "stop-at" else None
        script = {"test": test, "predict": predict, "export": export}.get(name, train)
        status = run_script(lambda: script.main(args))  # noqa: B023
        if status != (143 if stop_at else 0):
            sys.exit(status or 1)
