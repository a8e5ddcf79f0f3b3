"""Slurm, restarts over two nodes, file systems without locks, Windows' open files, and what FSDP cannot take."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, assert_same_run, finish, free_port, load, saved_steps, token_config, toy_config, wait_for
from toys import ToyLoader

from options.clusters import torchrun_variables
from options.fast_paths import workers
from utils import files, shell
from utils.hardware.processes import started_by_srun

STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.1"}


def test_the_tasks_of_srun_make_one_run(project):
    job = ["train", *project.arguments([token_config()])]
    step = STEP | {"MASTER_PORT": str(free_port())}
    tasks = [project.launch(job, env=step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]
    assert ["Training finished" in finish(task) for task in tasks] == [True, False]
    assert "with 2 process(es)" in tasks[0].log.read_text()
    (folder,) = (project.saved / "toy").iterdir()
    assert_same_run(folder, project.train(token_config()).folder, 1e-5)


@pytest.mark.parametrize(
    ("changes", "size", "host"),
    [
        ({"SLURM_STEP_NODELIST": "rack[2-3]-gpu[07-09,12],other"}, 2, "rack2-gpu07"),
        ({"SLURM_STEP_NODELIST": "a1,b[1-2]"}, 2, "a1"),
        ({"SLURM_PTY_PORT": "1"}, 1, None),  # an interactive shell
        ({"WORLD_SIZE": "1"}, 1, None),  # torchrun under srun, or tasks that are meant to stay apart
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "2"}, 1, None),
    ],
)
def test_what_slurm_s_variables_mean(monkeypatch, changes, size, host):
    for name, value in (STEP | {"SLURM_PROCID": "1", "SLURM_LOCALID": "0"} | changes).items():
        monkeypatch.setenv(name, value)
    variables = torchrun_variables() if started_by_srun() else {}
    assert (int(variables.get("WORLD_SIZE", 1)), variables.get("MASTER_ADDR")) == (size, host)


@pytest.mark.parametrize(("status", "requeued"), [(138, True), (0, False), (1, False)])
def test_the_slurm_script_requeues_only_after_the_warning(tmp_path, status, requeued):
    for name, code in (("srun", status), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    done = subprocess.run(["bash", ROOT / "slurm.sh", "-c", "a.json", "--run-id", "a"], env=env, capture_output=True)
    assert b"srun --cpus-per-task=8 --kill-on-bad-exit python train.py -c a.json --run-id a" in done.stdout
    assert (done.returncode, b"scontrol requeue 7" in done.stdout) == (status, requeued)


@pytest.mark.exhaustive
def test_two_nodes_rejoin_although_only_one_counts_a_restart(project):
    """The second node's process is still busy when the first's dies, so its agent restarts it as a healthy one."""
    hold = {"HOLD_AT": "7", "HOLD_DIR": str(project.root)}
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
    options = ["--nnodes", 2, "--max-restarts", 1, "--rdzv-id", "a", *rendezvous]
    job = ["train", *project.arguments([token_config(trainer={"save_every": 2})]), "--run-id", "job"]
    nodes = [project.launch(job, torchrun=options, env=hold | {"HOLD_DIES_ON_SIGTERM": "1"}) for _ in range(2)]
    markers = [project.root / f"held{rank}" for rank in (0, 1)]
    wait_for(lambda: all(marker.exists() for marker in markers), nodes[0])
    first = [marker.read_text() for marker in markers]
    os.kill(int(first[1]), signal.SIGKILL)
    wait_for(lambda: not {marker.read_text() for marker in markers} & set(first), nodes[0])
    assert sorted((project.root / f"restarts{rank}").read_text() for rank in (0, 1)) == ["0", "1"]
    (project.root / "go").touch()
    for node in nodes:
        finish(node)
    assert_same_run(project.saved / "toy/job", project.train(token_config()).folder, 1e-5)


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS])
def no_locks(monkeypatch, request):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_with_no_locks_a_run_trains_and_resumes(project, no_locks):
    folder = project.train_until(3, toy_config()).folder
    assert saved_steps(project.train("-r", folder).folder)[-1] == 15


def test_with_no_locks_builds_that_overlap_give_one_whole_cache(tmp_path, no_locks):
    both_have_begun = threading.Barrier(2, timeout=60)

    def build(folder):
        (folder / "first").write_text(folder.name)
        both_have_begun.wait()
        (folder / "second").write_text(folder.name)

    other = threading.Thread(target=files.build_once, args=(tmp_path / "cache", build))
    other.start()
    files.build_once(tmp_path / "cache", build)
    other.join()
    first, second = (path.read_text() for path in (tmp_path / "cache").iterdir())
    assert first == second
    assert not list(tmp_path.glob("*.partial"))


def test_only_a_dead_build_is_cleared_away(tmp_path):
    """With the lock in hand, a build of this host is known to be dead. One of another host may be under way."""
    builds = [tmp_path / f".cache.{host}.0.partial" for host in (socket.gethostname(), "far")]
    for build in builds:
        build.mkdir()
    files.build_once(tmp_path / "cache", lambda folder: None)
    assert [build.exists() for build in builds] == [False, True]


@pytest.mark.exhaustive
def test_fsdp_turns_layer_drop_off_and_names_what_it_cannot_shard(project):
    dropping = toy_config(name="dropping", model={"type": "ToyLayerDrop", "args": {}}, trainer={"strategy": "fsdp"})
    assert "LayerDrop is off" in finish(project.launch(["train", dropping], processes=2))
    scalar = ["--set", "model.args.scalar=true"]
    for changes, message in [
        (scalar, "no dimension: temperature"),
        (["--set", "optimizer.type=Adafactor"], "whole matrices"),
    ]:
        assert message in finish(project.launch(["train", dropping, *changes], processes=2), status=1)


def test_on_windows_an_open_file_costs_no_run_and_no_best(project, monkeypatch):
    config = toy_config(
        metrics=["toy_surprise"],
        trainer={"monitor": "max val_toy_surprise", "eval_every": 1, "save_every": 1, "keep_checkpoints": 1},
    )
    reference = project.train(config).folder
    replace, unlink = os.replace, Path.unlink
    folder = project.saved / "toy/held"

    def unless_open(function, path, *args, **kwargs):
        """A reader has these open until step 12."""
        target = Path(args[0] if args else path)
        is_open = (
            target.name in ("ckpt.pth", "best.pth", "model_best.pth", "checkpoint-step9.pth")
            and max(saved_steps(folder), default=0) < 12
        )
        if is_open and (target.exists() or "best" in target.name):
            raise PermissionError(errno.EACCES, "Access is denied")
        return function(path, *args, **kwargs)

    monkeypatch.setattr(os, "replace", lambda *args: unless_open(replace, *args))
    monkeypatch.setattr(Path, "unlink", lambda path, **options: unless_open(unlink, path, **options))
    assert "another program has it open" in project.train(config, "--run-id", "held").err
    assert load(reference / "model_best.pth")["step"] < 9
    assert_same_run(folder, reference)
    assert saved_steps(folder) == [15] == [load(project.saved / "ckpt.pth")["step"]]


@pytest.mark.parametrize("word", ["saved\\a", "my runs\\", 'key=["a b"]', 'a\\"b', "a&b", ""])
def test_on_windows_commands_are_quoted_as_its_programs_read_them(monkeypatch, word):
    monkeypatch.setattr(sys, "platform", "win32")
    quoted = shell.quote(word)
    monkeypatch.undo()
    # The standard library quotes only for spaces, so give it one to take out again.
    assert quoted == word == "saved\\a" or quoted == subprocess.list2cmdline([f" {word}"]).replace(" ", "", 1)


def test_workers_that_must_be_spawned_start_again_only_if_the_loader_has_changed(monkeypatch):
    monkeypatch.setattr(workers, "multiprocessing", SimpleNamespace(get_start_method=lambda: "spawn"))
    loader, alone = ToyLoader(8, num_workers=1), ToyLoader(8)
    processes = []
    with workers.keeping_workers():
        for epoch, noise in enumerate([0.1, 0.1, 0.5, 0.5]):
            loader.dataset.noise = alone.dataset.noise = noise
            next(loader.steps(epoch))  # a pass that is cut short leaves nothing for the next
            for (ours,), (expected,) in zip(loader.steps(epoch), alone.steps(epoch), strict=True):
                assert torch.equal(ours.data, expected.data)
            processes += [child for child in multiprocessing.active_children() if child.daemon]
    assert [processes.index(process) for process in processes] == [0, 0, 2, 2]
    assert not any(process.is_alive() for process in processes)
