"""Runs several script calls in one real process (or under one torchrun), since starting Python is slow.

The environment can hold a run at a known step, so that a test never races it:
HOLD_AT=N writes HOLD_DIR/held<rank> (with the process id) in step N and waits for HOLD_DIR/go.
OFFLINE=1 cuts off the Hub.
A job "stop-at N ..." is train.py with a SIGTERM reaching the last process alone during step N.
A job "with HEADING" applies that edit of docs/editing.md to the jobs after it. "with-toy NAME" uses a toy trainer.
A job "stand-in" runs those after it on the device of stand_in.py.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parent))

import edits
import huggingface_hub.constants
import stand_in
import toys

import export
import predict
import test
import train
from base import BaseTrainer
from trainer import Trainer
from utils.errors import run_script
from utils.hardware import processes

start_step = BaseTrainer.start_step
stop_at = None


def watched_step(self):
    step = self.state.step + 1
    if step == stop_at and processes.rank() == processes.world_size() - 1:
        signal.raise_signal(signal.SIGTERM)
    if step == int(os.environ.get("HOLD_AT", "0")):
        folder = Path(os.environ["HOLD_DIR"])
        (folder / f"restarts{processes.rank()}").write_text(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""))
        if "HOLD_DIES_ON_SIGTERM" in os.environ:  # or torchrun would wait half a minute for it
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        (folder / "pid").with_suffix(f".{processes.rank()}").write_text(str(os.getpid()))
        (folder / "pid").with_suffix(f".{processes.rank()}").rename(folder / f"held{processes.rank()}")
        deadline = time.monotonic() + 300
        while not (folder / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
    start_step(self)


def counted_step(self, micro_batches, train_step=Trainer.train_step):
    before = stand_in.Remote.reads
    log = train_step(self, micro_batches)
    print(f"{self.config['name']} read from the device {stand_in.Remote.reads - before} times in a step.")
    return log


if __name__ == "__main__":
    toys.install()
    huggingface_hub.constants.HF_HUB_OFFLINE |= "OFFLINE" in os.environ
    BaseTrainer.start_step = watched_step
    multiprocessing.set_start_method(os.environ.get("START_METHOD"), force=True)
    edited = contextlib.ExitStack()
    for name, *args in json.loads(sys.argv[1]):
        if name == "stand-in":
            Trainer.train_step = counted_step
            edited.enter_context(stand_in.install(train, test, predict))
            continue
        if name in ("with", "with-toy"):
            edited.close()
            edited.enter_context(edits.applied(*args) if name == "with" else toys.trainer(*args))
            continue
        stop_at = int(args.pop(0)) if name == "stop-at" else None
        script = {"test": test, "predict": predict, "export": export}.get(name, train)
        status = run_script(lambda: script.main(args))  # noqa: B023
        if status != (143 if stop_at else 0):
            sys.exit(status or 1)
    if stand_in.Remote.computed:
        print(f"{stand_in.Remote.computed} tensors were made on the stand-in device.")
