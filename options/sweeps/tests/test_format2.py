"""A sweep's folder that an earlier release wrote."""

import csv
import zipfile

import pytest
from support import ROOT, Page

LR = "optimizer.args.lr"
OUTPUTS = ("results.csv", "best.json")
VALID = "data/classification/valid.csv"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_format_2_sweep_goes_on_grows_and_has_runs_that_the_scripts_open(project, monkeypatch):
    with zipfile.ZipFile(ROOT / "tests/fixtures/format2_sweep.zip") as archive:
        archive.extractall(project.root)
    monkeypatch.chdir(project.root)
    out = project.root / "sweep"
    old_runs = files_in(out / "runs")
    old_table, old_best = ((out / name).read_text() for name in OUTPUTS)
    command = ["sweep", "-c", "config.json", "-o", "sweep", "--grid"]

    assert "Starting" not in project.run(*command, f"{LR}=[0.01, 0.003]").err
    assert files_in(out / "runs") == old_runs
    assert [(out / name).read_text() for name in OUTPUTS] == [old_table, old_best]

    grown = project.run(*command, f"{LR}=[0.01, 0.003, 0.03]")
    assert grown.err.count("Starting") == 1
    assert "not all validated on the same rows" not in grown.err
    assert old_runs.items() < files_in(out / "runs").items()
    table = (out / "results.csv").read_text()
    rows = list(csv.DictReader(table.splitlines()))
    assert table.startswith(old_table)
    assert [(row[LR], row["status"]) for row in rows] == [(lr, "finished") for lr in ("0.01", "0.003", "0.03")]

    project.run("compare", out / "runs", "-o", "comparison")
    sections = Page((project.root / "comparison/report.html").read_text(encoding="utf-8")).sections
    header, *settings = sections["Settings that differ"]
    assert header == ["run", LR, "folder"]
    assert sorted(settings) == sorted([f"lr={row[LR]}", row[LR], row["folder"].rpartition("/")[2]] for row in rows)

    for row in rows:
        predicted = project.run("predict", "-r", out / row["folder"], "--data", VALID).rows
        with open(VALID, newline="", encoding="utf-8") as file:
            labels = [line["label"] for line in csv.DictReader(file)]
        right = sum(each["prediction"] == label for each, label in zip(predicted, labels, strict=True))
        assert right / len(labels) == pytest.approx(float(row["val_accuracy"]))
