"""compare.py, on real runs."""

import numpy as np
import pytest
from scipy import stats
from support import Page, records, topic_rows, write_csv
from tiny_classifier import tiny


@pytest.fixture
def runs(project, topics):
    write_csv(topics / "test.csv", topic_rows(200, 5))
    config = tiny(topics, trainer={"epochs": 2})
    return [project.train(config, "--run-id", name, "--lr", lr).folder for name, lr in [("a", 0.002), ("b", 0.02)]]


def compared(project, *paths):
    out = project.root / "comparison"
    result = project.run("compare", *paths, "-o", out)
    return result.out, Page((out / "report.html").read_text(encoding="utf-8")).sections


def test_runs_tested_on_the_same_rows_get_a_paired_interval_and_their_disagreements(project, runs):
    text, sections = compared(project, project.saved)
    assert "first run test.py on a, b" in text
    assert sections["Settings that differ"] == [["run", "optimizer.args.lr"], ["a", "0.002"], ["b", "0.02"]]
    assert {"loss", "val_macro_f1"} <= sections.keys()

    for run in runs:
        project.run("test", "-r", run)
    text, sections = compared(project, runs[0], project.saved / "best.pth")
    old, new = (records(run / "test/predictions.jsonl") for run in runs)
    right = [np.array([row["label"] == row["prediction"] for row in rows], float) for rows in (new, old)]
    expected = stats.bootstrap((right[0] - right[1],), np.mean, method="percentile", rng=0).confidence_interval
    (row,) = [row for row in sections["Paired differences, with 95% intervals"] if row[2] == "accuracy"]
    assert float(row[3]) == pytest.approx(right[0].mean() - right[1].mean(), abs=1e-4)
    assert list(map(float, row[4:6])) == pytest.approx(expected, abs=0.015)
    assert row[6] == ("higher" if expected.low > 0 else "lower" if expected.high < 0 else "could be chance")
    assert row[3] in text

    differing = [a["text"] for a, b in zip(old, new, strict=True) if a["prediction"] != b["prediction"]]
    assert differing
    assert [row["text"] for row in records(project.root / "comparison/disagreements.jsonl")] == differing
    assert differing[0] in sections["Where b disagrees with a"][1]


def test_other_rows_are_never_paired_and_the_same_rows_always_are(project, runs, topics):
    project.run("test", "-r", runs[0])
    project.run("test", "-r", runs[1], "--data", write_csv(topics / "other.csv", topic_rows(200, 6)))
    text, sections = compared(project, *runs)
    assert "not tested on the same rows" in text
    assert "Paired differences, with 95% intervals" not in sections

    # A copy of the file, and a model against itself.
    copy = project.root / "copy.csv"
    copy.write_bytes((topics / "test.csv").read_bytes())
    project.run("test", "-r", runs[0], "--data", copy, "-o", project.root / "again")
    _, sections = compared(project, runs[0], project.root / "again")
    assert {tuple(row[3:]) for row in sections["Paired differences, with 95% intervals"][1:]} == {
        ("0", "0", "0", "could be chance")
    }

    assert "would overwrite" in project.refused(*runs, "-o", runs[0] / "test", script="compare")
    assert "only one run" in project.refused(runs[0], runs[0] / "test", script="compare")
    assert "holds no run" in project.refused(topics, script="compare")


def test_what_cannot_be_compared_is_not(project, topics):
    rows = [(*row, "mine", *["train", "test"][:: (-1) ** number]) for number, row in enumerate(topic_rows(60, 0))]
    write_csv(topics / "all.csv", rows, ["text", "label", "run", "one", "other"])
    loader = {"data_files": {"train": "all.csv", "test": None}, "args": {"split_column": "one"}}
    config = tiny(topics, data_loader=loader, trainer={"epochs": 2, "monitor": "off"})
    changes = {"a": "seed=1", "b": "loss.args.label_smoothing=0.3", "c": "data_loader.args.split_column=other"}
    config["loss"] = {"type": "cross_entropy"}
    runs = [project.train(config, "--run-id", name, "--set", change).folder for name, change in changes.items()]
    for run in runs:
        project.run("test", "-r", run, "--resamples", 100)
    text, sections = compared(project, *runs)
    assert "cannot be compared: a, b; c" in text and "The loss is not compared for b" in text
    assert [row[2] for row in sections["Paired differences, with 95% intervals"][1:]] == ["accuracy", "macro_f1"]
    assert {(row["run"], row["input_run"]) for row in records(project.root / "comparison/disagreements.jsonl")} == {
        ("b", "mine")
    }
    assert "not its run's best" in project.refused(runs[0] / "checkpoint-step4.pth", runs[1], script="compare")


def test_a_change_in_the_training_file_is_named(project, topics):
    first = project.train(tiny(topics)).folder
    assert "files of" not in compared(project, first, project.train(tiny(topics)).folder)[0]
    with (topics / "train.csv").open("a") as file:
        file.write("a bone,dogs\n")
    assert "training or validation files of" in compared(project, first, project.train(tiny(topics)).folder)[0]
