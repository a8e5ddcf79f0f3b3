"""Baselines, likely label errors and the description of the data."""

import json
import re
import shutil

import pytest
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score, f1_score, root_mean_squared_error
from support import Page, records, topic_rows, write_csv
from tiny_classifier import pretrained, tiny

from options.statistics.baselines import baseline_table
from options.statistics.curves import overlaid_curves
from options.statistics.example_rows import examples
from utils.publish.report import write_report

FROZEN = "the frozen model with a linear head"


def baselines(run):
    return json.loads((run / "test/baselines.json").read_text())


def test_the_commonest_class_is_scored_and_a_model_that_is_no_better_is_told_so(project, topics):
    rows = [row for number, row in enumerate(topic_rows(60, 0)) if row[1] == "dogs" or number < 6]
    write_csv(topics / "train.csv", rows)
    result = project.train(tiny(topics, trainer={"weigh_classes": False}, optimizer={"args": {"lr": 1}}))
    assert re.search(r"train +24 +3 +0.0%", result.err) and "cats (2), fish (2), dogs (20)" in result.err

    tested = project.run("test", "-r", result.folder)
    labels = [label for _, label in topic_rows(18, 2)]
    guess = DummyClassifier().fit(rows, [label for _, label in rows]).predict(labels)
    expected = {"accuracy": accuracy_score(labels, guess), "macro_f1": f1_score(labels, guess, average="macro")}
    assert baselines(result.folder) == {"the commonest class": pytest.approx(expected)}
    for text in (tested.err, (result.folder / "test/report.html").read_text()):
        assert "does not beat the commonest class" in text and re.search("Never predicted.*cats, fish", text)


def test_the_mean_is_the_baseline_of_a_regression(project, topics):
    for seed, split in enumerate(["train", "valid", "test"]):
        write_csv(topics / f"{split}.csv", [(text, 10 * len(text)) for text, _ in topic_rows(30, seed)])
    config = pretrained(project.root, loss="mse_loss", metrics=["rmse"], trainer={"monitor": "min val_rmse"})
    config["data_loader"]["type"] = "TextRegressionLoader"
    run = project.train(config, "--set", f"data_loader.args.data_dir={topics}").folder
    project.run("test", "-r", run)
    trained, tested = ([10 * len(text) for text, _ in topic_rows(30, seed)] for seed in (0, 2))
    expected = root_mean_squared_error(tested, [sum(trained) / 30] * 30)
    assert baselines(run)["the mean"]["rmse"] == pytest.approx(expected)
    assert baselines(run)[FROZEN]["rmse"] < expected


def test_changed_labels_are_listed_with_their_ids_and_the_frozen_model_is_step_0(project):
    config = pretrained(project.root, trainer={"max_steps": 1}, optimizer={"args": {"lr": 0}})
    words = {"cats": "purr meow", "dogs": "bark bone", "fish": "fin gill"}
    rows = [[f"r{n}", f"{words[label]} " * 6 + text, label] for n, (text, label) in enumerate(topic_rows(150, 0))]
    changed = rows[3:150:30]
    for row in changed:
        row[2] = "fish"
    run = project.train(config, "--data", write_csv(project.root / "a.csv", rows, ["id", "text", "label"])).folder
    scores = json.loads(project.run("test", "-r", run).out)
    assert baselines(run)[FROZEN] == {name: scores[name] for name in ("accuracy", "macro_f1")}

    listed = records(run / "test/label_errors.jsonl")[:5]
    assert {(row["id"], row["line"], row["suggested"]) for row in listed} == {
        (row[0], rows.index(row) + 2, "cats") for row in changed
    }
    table = Page((run / "test/report.html").read_text()).sections["Likely label errors"]
    assert table[0][0] == "id" and table[1][0] == listed[0]["id"]

    assert "baselines" not in project.run("test", "-r", run, "--no-baselines").err
    assert records(run / "test/label_errors.jsonl")[:5] == listed


def test_a_run_whose_base_or_data_is_gone_is_still_tested(project):
    config = pretrained(project.root, trainer={"max_steps": 1})
    run = project.train(config).folder
    shutil.rmtree(config["model"]["args"]["name"])
    assert "needs the pretrained model" in project.run("test", "-r", run).err
    assert list(baselines(run)) == ["the commonest class"]
    (project.root / "topics/train.csv").unlink()
    assert "needs the training data" in project.run("test", "-r", run).err


@pytest.mark.parametrize("monitor", ["min val_rmse", "auto"])
def test_a_lower_error_beats_a_baseline(monitor):
    note = baseline_table({"loss": 1, "rmse": 2}, {"good": {"rmse": 1.5}, "poor": {"rmse": 3}}, monitor).note
    assert "good" in note and "poor" not in note


def test_wrong_rows_show_their_ids(project, topics):
    rows = [(f"r{number}", *row) for number, row in enumerate(topic_rows(18, 2))]
    write_csv(topics / "test.csv", rows, ["Ticket_ID", "text", "label"])
    table = project.report(project.train(tiny(topics), "--lr", 0).folder).sections["Most confident mistakes"]
    assert table[0][0] == "Ticket_ID" and tuple(table[1][:3]) in rows


def test_a_generated_text_is_shown_against_its_nearest_reference(tmp_path):
    row = {"text": "x", "references": ["far off", "the <old> cat sat"], "prediction": "the new cat sat down"}
    write_report(tmp_path / "a.html", "", "", {}, [examples([row])])
    expected = "<span>the</span> <del>&lt;old&gt;</del> <ins>new</ins> <span>cat sat</span> <ins>down</ins>"
    assert expected in (tmp_path / "a.html").read_text()


def test_a_run_keeps_its_colour_in_a_chart_that_another_is_missing_from(tmp_path):
    for name, record in {"one": {"loss": 1}, "two": {"loss": 2, "val_loss": 3}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text(json.dumps({"step": 1} | record))
    write_report(tmp_path / "a.html", "", "", {}, overlaid_curves({name: tmp_path / name for name in ("one", "two")}))
    colours = re.findall(r'color: (#\w+)">● two', (tmp_path / "a.html").read_text())
    assert len(colours) == 2 and len(set(colours)) == 1


def test_runs_in_dated_folders_are_called_by_their_settings(project, topics):
    runs = [project.train(tiny(topics), "--lr", lr).folder for lr in (0.1, 0.2)]
    output = project.run("compare", *runs, "-o", project.root / "compared").out
    assert re.search(rf"lr=0.2 +0.2 +{runs[1].name}", output) and output.count(runs[1].name) == 1
