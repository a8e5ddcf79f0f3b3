"""sweep.py as a user runs it. Its runs are real processes, so they train a real, tiny model."""

import csv
import json
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
from support import Page, assert_same_run, finish, last, load, logged, records, topic_rows, wait_for, write_csv
from tiny_classifier import tiny

from options.sweeps.processes import Processes

LR = "optimizer.args.lr"


def table(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def started(text):
    return [line.split()[1].rstrip(":") for line in text.splitlines() if line.startswith("Starting")]


def test_a_grid_is_run_chosen_among_and_grown(project, topics):
    out = project.root / "sweep"
    config = tiny(topics, trainer={"epochs": 5})
    command = [config, "-o", out, "--seeds", "2", "--grid"]
    result = project.run("sweep", *command, f"{LR}=[1e-5, 0.01]")
    rows = table(out)
    assert list(rows[0]) == ["folder", "seed", "fold", LR, "val_loss", "val_accuracy", "val_macro_f1", "status"]
    assert [(row[LR], row["seed"]) for row in rows] == [
        ("1e-05", "42"),
        ("1e-05", "43"),
        ("0.01", "42"),
        ("0.01", "43"),
    ]
    assert not project.saved.exists() and not [*out.rglob("tested.json")]
    assert [path.name for path in out.rglob("*.pth")] == ["model_best.pth"] * 4

    # Each is an ordinary run, and best.json repeats the best setting's first.
    for row in rows:
        best = load(out / row["folder"] / "model_best.pth")
        assert "optimizer" not in best
        assert float(row["val_loss"]) == best["scores"]["val_loss"]
    assert project.run("predict", "-r", out / rows[2]["folder"], "purr").rows
    assert f"Best by val_macro_f1: {LR}=0.01" in result.out
    assert records(project.train("-c", out / "best.json").folder) == records(out / rows[2]["folder"])

    page = Page((out / "report.html").read_text(encoding="utf-8"))
    losses = [float(row["val_loss"]) for row in rows[2:]]
    assert page.sections["Settings"][1][:2] == ["0.01", f"{np.mean(losses):.4g} ± {np.std(losses, ddof=1):.2g}"]
    assert {f"val_macro_f1 against {LR}", "val_loss", "loss"} <= page.sections.keys()

    # A setting that diverges is recorded, and is not tried again.
    grown = [*command, f"{LR}=[1e30, 1e-5, 0.01]"]
    assert len(started(project.run("sweep", *grown).err)) == 2
    assert [row["status"] for row in table(out)] == ["diverged"] * 2 + ["finished"] * 4
    assert table(out)[2:] == rows
    assert "Lower" in Page((out / "report.html").read_text(encoding="utf-8")).sections["Runs that failed"][1][2]
    assert not started(project.run("sweep", *grown).err)

    assert "differs in trainer.epochs" in project.refused(*grown, "--set", "trainer.epochs=1", script="sweep")
    write_csv(topics / "train.csv", topic_rows(45, 9))
    assert "train.csv changed" in project.refused(*grown, script="sweep")


@pytest.mark.exhaustive
def test_a_run_that_is_done_again_has_no_result_until_it_ends(project, topics, monkeypatch):
    out = project.root / "sweep"
    config = tiny(topics, data_loader={"data_files": {"train": "train*.csv"}})
    command = ["sweep", config, "-o", out, "--grid", f"{LR}=[1e30, 0.01]"]
    project.run(*command)
    rows = table(out)
    for row in rows:
        shutil.rmtree(out / row["folder"])
    start = Processes.start
    results = []

    def watched(self, name, task, log_file):
        if log_file.is_relative_to(out):
            results.append((out / f"sweep/results/{name}.json").exists())
        start(self, name, task, log_file)

    monkeypatch.setattr(Processes, "start", watched)
    project.run(*command)
    assert results == [False, False] and table(out) == rows

    write_csv(topics / "train2.csv", topic_rows(9, 9))
    assert "train2.csv changed" in project.refused(*command[1:-1], f"{LR}=[0.03]", script="sweep")


def test_folds_hold_out_every_row_once_and_keep_groups_whole(project):
    rows = [(f"{text} {number}", label, number, number // 2) for number, (text, label) in enumerate(topic_rows(48, 0))]
    data = write_csv(project.root / "all.csv", rows, ("text", "label", "id", "author"))
    out = project.root / "sweep"
    options = ["--data", data, "--set", "data_loader.args.group_column=author", "--keep-optimizer"]
    project.run("sweep", tiny(project.root), "-o", out, "--folds", "3", "--jobs", "2", *options)

    predictions = records(out / "predictions.jsonl")
    assert [row["id"] for row in predictions] == [str(number) for number in range(48)]
    assert len({(row["author"], row["fold"]) for row in predictions}) == 24
    for row in table(out):
        own = [each for each in predictions if each["fold"] == int(row["fold"])]
        assert np.mean([each["label"] == each["prediction"] for each in own]) == float(row["val_accuracy"])
        assert "optimizer" in last(out / row["folder"])
    assert not {"fold", "folds"} & json.loads((out / "best.json").read_text())["data_loader"]["args"].keys()
    project.train("-c", out / "best.json")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid", 'loss=["cross_entropy", "mse_loss"]', "--set", "trainer.monitor=min val_loss"], "trainer.monitor"),
        (["--grid", 'loss=["cross_entropy", "mse_loss"]'], "With loss=mse_loss: loss: mse_loss needs"),
        (["--grid", "trainer.epochs=[1, -1]"], "With trainer.epochs=-1"),
        (["--grid", "lr=[1]"], "Did you mean 'optimizer.args.lr'?"),
        (["--grid", f"{LR}=0.1,0.2"], "a JSON list"),
        (["--grid", f"{LR}=[1]", "--search", f"{LR}=1:2"], "varied twice"),
        (["--grid", "seed=[1, 2]", "--seeds", "2"], "not both"),
        (["--grid", "data_loader.args.fold=[0, 1]"], "Use --folds"),
        (["--search", f"{LR}=0:1:log"], "above 0 for log"),
        (["--search", "data_loader.args.max_length=8:999"], "takes at most 32"),
        (["--set", "data_loader.data_files.valid=null"], "needs --folds"),
    ],
)
@pytest.mark.quick_cases(2)
def test_a_bad_setting_is_refused_before_any_run_and_leaves_nothing(project, topics, flags, message):
    assert message in project.refused(tiny(topics), "-o", project.root / "sweep", *flags, script="sweep")
    assert not (project.root / "sweep").exists()


def test_a_folder_with_other_results_is_refused(project, topics):
    (topics / "results.csv").write_text("mine")
    assert "no sweep's folder" in project.refused(tiny(topics), "-o", topics, script="sweep")
    assert (topics / "results.csv").read_text() == "mine"


@pytest.mark.exhaustive
def test_a_search_stops_poor_trials_early(project, topics):
    out = project.root / "sweep"
    config = tiny(topics, trainer={"epochs": 3, "monitor": "min val_loss"})
    project.run("sweep", config, "-o", out, "--search", f"{LR}=1e-5:0.03:log", "--trials", "7", "--at-once", "1")
    rows = table(out)
    assert len(rows) == 7
    assert all(1e-5 <= float(row[LR]) <= 0.03 for row in rows)

    # The median rule, worked out from the logs.
    finished = []
    for row in rows:
        curve = list(logged(out / row["folder"], "val_loss").values())
        is_poor = [len(finished) > 1 and min(curve[: n + 1]) > np.median(finished, 0)[n] for n in range(len(curve))]
        if row["status"] == "pruned":
            assert is_poor == [False] * (len(curve) - 1) + [True]
            assert len(curve) < 3
        else:
            assert not any(is_poor[:2])
            finished.append(curve)
    assert len(finished) < 7
    best = min((row for row in rows if row["status"] == "finished"), key=lambda row: float(row["val_loss"]))
    assert json.loads((out / "best.json").read_text())["optimizer"]["args"]["lr"] == float(best[LR])


GRID = ["--grid", f"{LR}=[0.003, 0.02]", "--folds", "2"]
SEARCH = ["--search", f"{LR}=1e-5:0.03:log", "--trials", "7", "--seeds", "2"]


@pytest.mark.parametrize(("flags", "kills"), [(GRID, 0), (GRID, 6), (SEARCH, 0), (SEARCH, 10)])
@pytest.mark.exhaustive
def test_kills_and_other_workers_change_nothing(project, topics, flags, kills):
    config = project.write_config(tiny(topics, trainer={"epochs": 3, "save_every": 2, "monitor": "min val_loss"}))
    calm, rough = project.root / "calm", project.root / "rough"
    project.run("sweep", "-c", config, "-o", calm, *flags)

    def start():
        return project.start("sweep.py", "-c", config, "-o", rough, *flags)

    rng = random.Random(kills)
    for _ in range(kills):
        worker = start()
        wait_for(lambda worker=worker: worker.poll() is not None or started(worker.log.read_text()))
        if kills == 1:
            wait_for(lambda: any(rough.rglob("checkpoint-step*.pth")), worker)
        else:
            time.sleep(rng.uniform(0, 1.5))
        if worker.poll() is None:
            rng.choice([os.kill, os.killpg])(worker.pid, signal.SIGKILL)
        worker.wait()

    others = [start() for _ in range(0 if kills == 1 else 2)]
    logs = [project.run("sweep", "-c", config, "-o", rough, *flags).err, *map(finish, others)]
    every_start = [run for text in logs for run in started(text)]
    assert len(set(every_start)) == len(every_start)
    for name in ("results.csv", "best.json", *["predictions.jsonl"] * (flags is GRID)):
        assert (rough / name).read_bytes() == (calm / name).read_bytes()
    for row in table(calm):
        assert records(rough / row["folder"]) == records(calm / row["folder"])
        assert [path.name for path in (rough / row["folder"]).glob("*.pth")] == ["model_best.pth"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_saves_the_runs_that_are_under_way(project, topics, send):
    config = tiny(topics, trainer={"epochs": 100, "save_period": 0, "monitor": "min val_loss", "eval_every": 10**6})
    out = project.root / "sweep"
    command = ["-c", project.write_config(config), "-o", out, "--keep-optimizer"]
    worker = project.start("sweep.py", *command)
    wait_for(lambda: any(out.rglob("metrics.jsonl")), worker)
    send(worker.pid, signal.SIGTERM)
    assert "The same command goes on" in finish(worker, status=143)
    (saved,) = out.rglob("*.pth")
    assert 0 < load(saved)["step"] < 600

    project.run("sweep", *command)
    assert_same_run(saved.parent, project.train(config).folder)
