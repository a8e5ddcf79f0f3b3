"""Under torchrun, with gloo on the CPU. One launch runs many jobs, as starting it is what takes the time."""

import json
import os
import signal

import pytest
import torch
from support import (
    assert_same_run,
    finish,
    free_port,
    last,
    logged,
    records,
    saved_steps,
    token_config,
    toy_config,
    wait_for,
)

from utils.config.read import merge

STRATEGIES = {
    "ddp": {"strategy": "ddp"},
    "zero": {"strategy": "zero"},
    "fsdp": {"strategy": "fsdp"},
    "offload": {"strategy": "fsdp", "cpu_offload": True},
}
RANDOM = {"model": {"args": {"dropout": 0.2}}, "optimizer": {"type": "AdamW", "args": {"lr": 0.02}}}


def under(strategy, config):
    return merge(config, {"name": strategy, "trainer": STRATEGIES[strategy]})


@pytest.mark.parametrize("processes", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_every_strategy_gives_the_run_of_one_process(project, processes):
    """The last batch has one row, so some process has none; others get rows with no targets."""
    config = token_config(trainer={"micro_batch_tokens": 22})
    reference = project.train(token_config()).folder
    one_batch = ["--set", "data_loader.args.eval_batch_size=128"]
    project.run("test", "-r", reference, "-o", project.root / "one")
    jobs = [["test", "-r", reference, "-o", project.root / "many"]]
    jobs += [["test", "-r", reference, "-o", project.root / "idle", *one_batch]]
    for strategy in STRATEGIES:
        mine, random = under(strategy, config), under(strategy, merge(config, RANDOM))
        from_one = project.train_until(7, mine, "--run-id", "from-one").folder
        jobs += [["train", mine, "--run-id", "whole", *one_batch], ["train", "-r", from_one]]
        jobs += [["stop-at", 7, mine, "--run-id", "to-one"], ["train", random, "--run-id", "random"]]
        jobs += [["stop-at", step, random, "--run-id", "stopped"] for step in (3, 5)]
        jobs += [["train", random, "--run-id", "stopped"]]
    output = finish(project.launch(*jobs, processes=processes))

    assert output.count("Training finished") == 4 * len(STRATEGIES)  # by one process, not by each
    for strategy in STRATEGIES:
        runs = project.saved / strategy
        assert saved_steps(runs / "to-one")[-1] == 7
        project.train("-r", runs / "to-one")
        for name in ("whole", "from-one", "to-one"):
            assert_same_run(runs / name, reference, 1e-5)
        assert_same_run(runs / "stopped", runs / "random")
    expected = json.loads((project.root / "one/metrics.json").read_text())
    assert len(records(project.root / "one/predictions.jsonl")) == 101
    for name in ("many", "idle"):
        assert json.loads((project.root / name / "metrics.json").read_text()) == pytest.approx(expected, rel=1e-5)
        assert records(project.root / name / "predictions.jsonl") == records(project.root / "one/predictions.jsonl")


def test_all_processes_skip_scale_and_stop_together(project):
    """A NaN or an overflow in one process's share is seen by all of them."""
    plain = toy_config(model={"args": {"dropout": 0}}, optimizer={"type": "SGD", "args": {"lr": 0.1}})
    cases = {
        "nan": merge(
            plain,
            {
                "data_loader": {"args": {"poisoned": [1], "rows": 37, "validation_split": 0}},
                "trainer": {"monitor": "min loss"},
            },
        ),
        "early": merge(
            plain,
            {
                "metrics": ["toy_surprise"],
                "trainer": {"eval_every": 2, "monitor": "max val_toy_surprise", "early_stop": 2},
            },
        ),
        "fp16": merge(plain, {"loss": {"type": "toy_steep", "args": {"factor": 8.0}}, "trainer": {"fp16": True}}),
    }
    strategies = ["ddp", "zero", "fsdp"]
    jobs = [["train", under(s, config), "--run-id", name] for s in strategies for name, config in cases.items()]
    assert finish(project.launch(*jobs, processes=2)).count("was skipped") == 3 * len(strategies)
    references = {name: project.train(cases[name]).folder for name in ("nan", "early")}
    assert last(references["early"])["step"] == 6
    for runs in (project.saved / strategy for strategy in strategies):
        for name, reference in references.items():
            assert_same_run(runs / name, reference, 1e-5)
        assert last(runs / "fp16")["scaler"]["scale"] < 2**16
        assert logged(runs / "fp16", "val_loss")[15] < logged(runs / "fp16", "val_loss")[5]
        torch.testing.assert_close(last(runs / "fp16")["state_dict"], last(project.saved / "ddp/fp16")["state_dict"])


def test_two_nodes_on_loopback(project):
    job, port = ["train", token_config(), "--run-id", "nodes"], free_port()
    nodes = [project.launch(job, torchrun=["--nnodes", 2, "--node-rank", n, "--master-port", port]) for n in (0, 1)]
    assert ["Training finished" in finish(node) for node in nodes] == [True, False]
    assert_same_run(project.saved / "toy/nodes", project.train(token_config()).folder, 1e-5)


@pytest.mark.exhaustive
def test_torchrun_restarts_a_killed_process_and_passes_on_a_signal(project):
    hold = {"HOLD_AT": "7", "HOLD_DIR": str(project.root)}
    options = ["--max-restarts", 1, "--signals-to-handle", "SIGTERM,SIGINT,SIGUSR1"]
    job = ["train", token_config(trainer={"save_every": 2}), "--run-id", "job"]
    process = project.launch(job, processes=2, torchrun=options, env=hold, cold=True)
    folder = project.saved / "toy/job"
    markers = [project.root / f"held{rank}" for rank in (0, 1)]

    wait_for(lambda: all(marker.exists() for marker in markers), process)
    first = [int(marker.read_text()) for marker in markers]
    os.kill(first[1], signal.SIGKILL)
    (project.root / "go").touch()  # the survivor goes on, and finds its partner gone
    wait_for(lambda: not os.path.exists(f"/proc/{first[0]}"), process)
    (project.root / "go").unlink()

    wait_for(lambda: not {int(marker.read_text()) for marker in markers} & set(first), process)
    assert "step 6. Continuing in its folder" in process.log.read_text()
    process.send_signal(signal.SIGUSR1)
    wait_for(lambda: process.log.read_text().count("closing signal SIGUSR1") == 2, process)
    (project.root / "go").touch()
    process.wait(timeout=300)
    assert "Stopped by a signal" in process.log.read_text()
    assert saved_steps(folder)[-1] in (7, 8)
    project.train("-r", folder)
    assert_same_run(folder, project.train(token_config()).folder, 1e-5)
