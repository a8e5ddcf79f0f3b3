"""A process for each task, so that a crash ends one run only, and each has a GPU or some cores to itself."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from options.fast_paths.shielding import exit_with_parent
from utils.addresses import without_secrets
from utils.errors import Interrupted, RunError, UserError, one_line
from utils.files import writing
from utils.run.signals import STOP_SIGNALS
from utils.types import Json

# Imported once, in the process from which the others are forked. They take several seconds.
_PRELOADED = ["torch._dynamo", "torch.utils.tensorboard", "transformers.modeling_utils"]
_PRELOADED += ["transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"]


@dataclass
class Outcome:
    value: Json = None
    error: RunError | None = None
    was_killed: bool = False


@dataclass
class Resources:
    """One job's share of the machine."""

    threads: int
    gpus: str | None = None  # as CUDA_VISIBLE_DEVICES


def share_machine(jobs: int, n_gpu: int) -> list[Resources]:
    threads = max(1, torch.get_num_threads() // jobs)
    count = torch.cuda.device_count() if n_gpu else 0
    if not count or jobs == 1:
        return [Resources(threads) for _ in range(jobs)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    each = n_gpu if n_gpu > 0 else max(1, count // jobs)
    if jobs * each > count:
        raise UserError(f"--jobs {jobs} needs {jobs * each} GPUs, and there are {count}. Lower it, or n_gpu.")
    return [Resources(threads, ",".join(visible[job * each : (job + 1) * each])) for job in range(jobs)]


@dataclass
class _Job:
    process: BaseProcess
    answer: Connection
    share: Resources


class Processes:
    def __init__(self, shares: list[Resources], given: Json = None) -> None:
        """`given` holds the texts of the user's command. A process learns from them the secret parts of addresses."""
        self.given = given
        self.free = list(shares)
        self.running: dict[str, _Job] = {}

    def start(self, name: str, task: Callable[[], Json], log_file: Path) -> None:
        with writing(log_file):
            log_file.parent.mkdir(parents=True, exist_ok=True)
            log_file.touch()
        share = self.free.pop(0)
        answer, sender = multiprocessing.Pipe(duplex=False)
        arguments = task, sender, share, dict(os.environ), self.given, log_file

        process: BaseProcess
        if sys.platform == "linux" and not torch.cuda.device_count():
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(_PRELOADED)
            process = context.Process(target=_work, args=arguments)
        else:  # a GPU cannot be chosen after a fork
            process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        _start_shielded(process)
        sender.close()
        self.running[name] = _Job(process, answer, share)

    def ended(self, timeout: float) -> dict[str, Outcome]:
        """Waits for one to end, but no longer than `timeout` seconds."""
        ready = wait([job.answer for job in self.running.values()], timeout)
        outcomes = {}
        for name, job in list(self.running.items()):
            if job.answer not in ready:
                continue
            try:
                outcome = job.answer.recv()
            except EOFError:
                outcome = None
            job.process.join()
            killed = RunError(f"Its process ended with status {job.process.exitcode}. It may have run out of memory.")
            outcomes[name] = outcome or Outcome(error=killed, was_killed=True)
            job.answer.close()
            self.free.append(self.running.pop(name).share)
        return outcomes

    def kill(self, name: str) -> None:
        self.running[name].process.kill()

    def stop_all(self) -> None:
        """A run that is training saves first."""
        for job in self.running.values():
            job.process.terminate()
        while self.running:
            self.ended(timeout=1)


def _start_shielded(process: BaseProcess) -> None:
    """The helper processes inherit blocked signals, so that one sent to the whole group does not end them."""
    if sys.platform == "win32":
        process.start()
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        resource_tracker.ensure_running()  # which unblocks them when it first starts
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(
    task: Callable[[], Json], answer: Connection, share: Resources, environ: dict[str, str], given: Json, log_file: Path
) -> None:
    exit_with_parent(0)
    without_secrets(given)  # which keeps them for as long as this process lasts
    with log_file.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.clear()
    os.environ.update(environ, RAYON_NUM_THREADS=str(share.threads))  # the tokenizer's
    if share.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = share.gpus
    torch.set_num_threads(share.threads)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would under train.py

    try:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        outcome = Outcome(task())
    except (Interrupted, KeyboardInterrupt):
        outcome = Outcome(error=RunError("It was stopped by a signal."), was_killed=True)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        outcome = Outcome(error=error)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(error=RunError(f"{type(error).__name__}: {one_line(error)}"))
    answer.send(outcome)
