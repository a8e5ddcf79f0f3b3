"""Real processes, real signals."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support import assert_same_run, descendants, finish, load, saved_steps, toy_config, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds child processes through /proc")
WORKERS = ["--set", "data_loader.args.num_workers=2"]


def held(project, *args, step=7, **env):
    """A run that is waiting in the middle of `step`."""
    env |= {"HOLD_AT": str(step), "HOLD_DIR": str(project.root)}
    process = project.launch(["train", toy_config(), "--run-id", "a", *args], env=env)
    wait_for((project.root / "held0").exists, process)
    return process, project.saved / "toy/a"


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "number, send",
    [
        (signal.SIGTERM, os.killpg),
        (signal.SIGINT, os.killpg),
        (signal.SIGUSR1, os.killpg),
        (signal.SIGTERM, os.kill),
        pytest.param(signal.SIGINT, os.kill, marks=pytest.mark.exhaustive),
        pytest.param(signal.SIGUSR1, os.kill, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.quick_cases(2)
def test_a_signal_finishes_the_step_and_saves(project, number, send):
    process, folder = held(project, *WORKERS)
    workers = descendants(process.pid)
    assert len(workers) == 2
    send(process.pid, number)
    (project.root / "go").touch()
    output = finish(process, 128 + number)
    assert f"python train.py -r {folder}" in output
    assert "Traceback" not in output
    assert saved_steps(folder)[-1] == 7
    assert not any(map(alive, workers))
    project.train("-r", folder)
    assert_same_run(folder, project.train(toy_config()).folder)


@pytest.mark.exhaustive
def test_a_spawned_worker_survives_a_signal_while_it_starts(project):
    job = ["train", toy_config(), "--run-id", "a", "--set", "data_loader.args.num_workers=1"]
    process = project.launch(job, env={"START_METHOD": "spawn"})
    wait_for(lambda: len(descendants(process.pid)) == 2, process)  # the worker and Python's resource tracker
    os.killpg(process.pid, signal.SIGUSR1)
    assert "Traceback" not in finish(process, 128 + signal.SIGUSR1)
    assert saved_steps(project.saved / "toy/a") == [1]


def test_a_second_ctrl_c_quits_at_once_and_a_live_run_keeps_its_folder(project):
    process, folder = held(project, *WORKERS)
    for args in (["-r", folder], ["-r", project.saved / "ckpt.pth"], [toy_config(), "--run-id", "a", *WORKERS]):
        assert "still alive" in project.refused(*args)
    workers = descendants(process.pid)
    os.killpg(process.pid, signal.SIGINT)
    wait_for(lambda: "Ctrl-C again" in process.log.read_text(), process)
    os.killpg(process.pid, signal.SIGINT)
    finish(process, 130)  # although the step is still held
    assert saved_steps(folder) == [5]
    wait_for(lambda: not any(map(alive, workers)))
    project.train("-r", folder)


def test_workers_exit_with_a_killed_parent(project):
    process, folder = held(project, *WORKERS)
    workers = descendants(process.pid)
    process.kill()
    finish(process, -signal.SIGKILL)
    wait_for(lambda: not any(map(alive, workers)))
    assert "step 5." in project.train("-r", folder).err


def test_sigkill_at_any_moment_of_a_save(project):
    """Each trial is a forked process that dies just before its Nth file operation. N covers two whole saves."""
    config = toy_config(trainer={"tensorboard": True, "save_every": 1, "eval_every": 2, "epochs": 2})
    reference = project.train(config).folder
    trials = 30
    finish(project.start("tests/kill_trials.py", config, trials, project.root))
    leftovers = 0
    for trial in range(trials):
        saved = project.root / f"trial{trial}"
        folder = saved / "toy/a"
        leftovers += bool(list(saved.rglob(".*.tmp")))
        assert load(folder / "model_best.pth")["step"] >= 2
        assert 3 <= saved_steps(folder)[-1] < 10
        assert project.train("-r", folder if trial % 2 else saved / "ckpt.pth").folder == folder
        assert_same_run(folder, reference)
        assert load(saved / "ckpt.pth")["step"] == 10
        assert not list(saved.rglob(".*.tmp"))
    assert leftovers >= 10
