"""Real processes that start at once, by forking one that has imported torch and transformers and nothing of ours."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = [
    *("numpy", "torch", "torch._dynamo", "torch.utils.tensorboard", "torch.distributed.run", "torch.distributed.fsdp"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
    *("transformers.models.bert.modeling_bert", "warm"),
]
ROOT = Path(__file__).parents[1]


class WarmProcess:
    """`python *command` in a group of its own, with as much of Popen as the tests use."""

    def __init__(self, command, cwd, env, stdout, stderr):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(LIBRARIES)
        self.command = list(map(str, command))
        Path(stdout).touch()
        Path(stderr).touch()
        self.process = context.Process(target=_run, args=(self.command, cwd, dict(env), stdout, stderr))
        self.process.start()
        self.pid = self.process.pid

    def poll(self):
        return self.process.exitcode

    def wait(self, timeout=None):
        self.process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.command, timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_python(*command, cwd, env=None):
    """Like subprocess.run with its output captured. The libraries have already read their environment variables."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        status = WarmProcess(command, cwd, env or os.environ, out, err).wait()
        return subprocess.CompletedProcess(command, status, out.read_text("utf-8"), err.read_text("utf-8"))


def _run(command, cwd, env, stdout, stderr):
    import torch

    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # if a sweep started the fork server, it blocked some
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)
    libraries = [path for path in sys.path if path and Path(path) not in (ROOT, ROOT / "tests")]
    if command[0] == "-m":
        sys.argv, sys.path[:] = command[1:], [str(cwd), *libraries]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:] = command, [str(Path(command[0]).absolute().parent), *libraries]
        runpy.run_path(command[0], run_name="__main__")
