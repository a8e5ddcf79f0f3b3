"""Scores by column, a classifier's curves, and fitting a temperature and thresholds."""

import json
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import optimize
from sklearn import metrics as sklearn
from sklearn.calibration import calibration_curve
from sklearn.preprocessing import MultiLabelBinarizer
from support import WORDS, Page, last, records, topic_rows, write_csv
from tiny_classifier import tiny

from model.metric import accuracy
from options.statistics import label_curves
from options.statistics.fitting import fit
from options.statistics.subsets import training_subset
from options.statistics.thresholds import with_thresholds
from predict import load
from utils.errors import ConfigError


def write_noisy(folder, label_of):
    """A quarter of the labels are those of a random topic, so that no model is always right."""
    rng = random.Random(0)
    for seed, (split, count) in enumerate({"train": 90, "valid": 90, "test": 60}.items()):
        rows = []
        for text, topic in topic_rows(count, seed):
            topic = rng.choice(list(WORDS)) if rng.random() < 0.25 else topic
            rows.append((text, label_of(topic), rng.choice(["Oslo", "Lima", "Lima", ""])))
        write_csv(folder / f"{split}.csv", rows, ("text", "topic", "Site"))
    return folder


KINDS = {
    "three": (lambda topic: topic, "TextClassificationLoader", "cross_entropy"),
    "two": (lambda topic: "yes" if topic == "cats" else "no", "TextClassificationLoader", "cross_entropy"),
    "several": (lambda topic: topic + ",furry" * (topic != "fish"), "MultiLabelLoader", "binary_cross_entropy"),
}


def trained(project, kind, **changes):
    label_of, loader, loss = KINDS[kind]
    config = tiny(write_noisy(project.root / kind, label_of), loss=loss, trainer={"epochs": 3}, **changes)
    config["data_loader"]["type"] = loader
    config["data_loader"]["args"]["label_column"] = "topic"
    return project.train(config).folder


def test_scores_by_column_are_those_of_its_rows(project):
    folder = trained(project, "three")
    result = project.run("test", "-r", folder, "--by", "site", "--by", "topic")
    rows = records(folder / "test/predictions.jsonl")
    by = json.loads((folder / "test/intervals.json").read_text())["by"]
    described = last(folder)["data_loader"]
    weights = dict(zip(described["label_names"], described["class_weights"], strict=True))
    for column, key in {"site": "Site", "topic": "label"}.items():
        assert sum(group["examples"] for group in by[column]) == 60
        for group in by[column]:
            own = [row for row in rows if row[key] == group["value"]]
            labels, predictions = [row["label"] for row in own], [row["prediction"] for row in own]
            expected = {
                "loss": np.mean([-weights[row["label"]] * np.log(row["probabilities"][row["label"]]) for row in own]),
                "accuracy": sklearn.accuracy_score(labels, predictions),
                "macro_f1": sklearn.f1_score(labels, predictions, average="macro"),
            }
            assert (group["examples"], group["scores"]) == (len(own), pytest.approx(expected, rel=1e-4))
    assert re.search(rf"Lima +{by['site'][0]['examples']} ", result.err)
    page = Page((folder / "test/report.html").read_text(encoding="utf-8"))
    assert page.sections["Scores by site"][1][:2] == ["Lima", str(by["site"][0]["examples"])]
    assert "Did you mean 'Site'?" in project.refused("-r", folder, "--by", "sites", script="test")


def test_the_curves_are_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    p = rng.random(150).round(2).clip(0.01, 0.99) + 0.001
    truth = rng.random(150) < p**2
    rows = [
        {"label": "ab"[int(t)], "prediction": "ab"[int(x > 0.5)], "probabilities": {"a": 1 - x, "b": x}}
        for x, t in zip(p, truth, strict=True)
    ]
    calibration, roc, precision_recall = label_curves.single_label(["a", "b"], rows)

    confidence, is_right = np.maximum(p, 1 - p), (p > 0.5) == truth
    observed, predicted = calibration_curve(is_right, confidence, n_bins=10)
    np.testing.assert_allclose(calibration.series["share that is right"], np.c_[predicted, observed])
    counts = np.histogram(confidence, np.linspace(0.5, 1, 6))[0]
    assert f"{np.average(abs(predicted - observed), weights=counts):.4f}" in calibration.note

    np.testing.assert_allclose(
        roc.series["true positive rate"], np.c_[sklearn.roc_curve(truth, p, drop_intermediate=False)[:2]]
    )
    assert f"{sklearn.roc_auc_score(truth, p):.4f}" in roc.note
    precision, recall, _ = sklearn.precision_recall_curve(truth, p)
    np.testing.assert_allclose(precision_recall.series["precision"], np.c_[recall, precision][-2::-1])
    assert f"{sklearn.average_precision_score(truth, p):.4f}" in precision_recall.note


@pytest.mark.parametrize("is_multi_label", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_fitted_values_are_the_best_there_are(is_multi_label, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(40, 2, generator=generator).double().round(decimals=1) * 4
    noisy = logits + 4 * torch.randn(40, 2, generator=generator) + torch.tensor([2, -2])
    labels = (noisy > 0).double() if is_multi_label else noisy.argmax(1)
    loss = F.binary_cross_entropy_with_logits if is_multi_label else F.cross_entropy
    fitted = fit(logits, labels, ["temperature", "thresholds"])

    best = optimize.minimize_scalar(lambda t: loss(logits / t, labels).item(), bounds=(0.05, 20)).x
    assert fitted.temperature == pytest.approx(best, rel=1e-3)

    shifted = logits / fitted.temperature - torch.tensor(fitted.thresholds)
    if is_multi_label:
        cases = [(logits[:, c], labels[:, c], shifted[:, c] > 0, "binary") for c in (0, 1)]
    else:
        cases = [((logits[:, 1] - logits[:, 0]).round(decimals=5), labels, shifted.argmax(1), "macro")]
    for scores, truth, chosen, average in cases:
        every = [sklearn.f1_score(truth, scores >= cut, average=average) for cut in scores.unique()]
        assert sklearn.f1_score(truth, chosen, average=average) >= max(every) - 1e-9


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [("two", ["thresholds"]), ("three", ["temperature"]), ("several", ["temperature", "thresholds"])],
)
@pytest.mark.quick_cases(2)
def test_what_was_fitted_is_used_by_test_predict_and_export_until_it_is_removed(project, kind, wanted):
    folder = trained(project, kind)
    weights = (folder / "model_best.pth").read_bytes()
    valid = project.root / kind / "valid.csv"
    text = "my old kitten is near the tank"
    plain = load(folder).predict(text)[0]
    before = json.loads(project.run("test", "-r", folder).out)

    result = project.run("test", "-r", folder, "--fit", *wanted)
    assert project.run("test", "-r", project.saved / "best.pth").out == result.out
    page = Page((folder / "test/report.html").read_text(encoding="utf-8"))
    assert "Calibration" in page.sections
    assert ("ROC" in page.sections) == (kind == "two")

    # The scores are those of the predictions, and only a temperature moves the probabilities and the loss.
    scores, rows = json.loads(result.out), records(folder / "test/predictions.jsonl")
    labels, predictions = ([row[key] for row in rows] for key in ("label", "prediction"))
    if kind == "several":
        labels, predictions = map(MultiLabelBinarizer().fit(labels).transform, (labels, predictions))
    assert scores["macro_f1"] == pytest.approx(sklearn.f1_score(labels, predictions, average="macro"))
    fitted = project.run("predict", "-r", folder, text).rows[0]
    assert (fitted["probabilities"] == plain["probabilities"]) == (wanted == ["thresholds"])
    assert (scores["loss"] == before["loss"]) == (wanted == ["thresholds"])
    assert (scores["macro_f1"] == before["macro_f1"]) == (wanted == ["temperature"])

    card = project.from_card(folder)
    exported = {row["label"]: row["score"] for row in card["predict"](text)}
    assert exported == pytest.approx(fitted["probabilities"], abs=1e-5)
    if "thresholds" in wanted:
        texts, expected = ([row[key] for row in rows] for key in ("text", "prediction"))
        assert [row["prediction"] for row in load(folder).predict(texts)] == expected
        assert list(map(card["prediction"], texts)) == expected
    card = (card["folder"] / "README.md").read_text(encoding="utf-8")
    assert "fitted on validation data" in card
    assert f"| test.csv | macro_f1 | {scores['macro_f1']:.4g} |" in card
    assert "| validation |" not in card  # those scores are of the model before

    # The rows that were fitted to are predicted and never scored, whatever file they are in.
    assert "--fit none" in project.refused("-r", folder, "--data", valid, script="test")
    both = project.root / "both.csv"
    both.write_bytes(valid.read_bytes() + valid.with_name("test.csv").read_bytes().partition(b"\n")[2])
    mixed = project.run("test", "-r", folder, "--data", both, "--set", "data_loader.args.score_trained_rows=true")
    assert json.loads(mixed.out) == pytest.approx(scores | {"trained_rows_left_out": 90})
    assert len(records(folder / "test/predictions.jsonl")) == 150

    project.run("test", "-r", folder, "--fit", "none")
    assert load(folder).predict(text)[0] == plain
    assert (folder / "model_best.pth").read_bytes() == weights


def test_with_no_test_data_thresholds_are_fitted_and_no_score_is_published(project):
    data = write_noisy(project.root / "two", KINDS["two"][0]) / "train.csv"
    folder = project.train(tiny(project.root), "--data", data, "--set", "data_loader.args.label_column=topic").folder
    project.run("test", "-r", folder)
    result = project.run("test", "-r", folder, "--fit", "thresholds")
    assert json.loads(result.out) == {"trained_rows_left_out": 9}
    assert len(records(folder / "test/predictions.jsonl")) == 9
    assert "F1" not in (folder / "test/report.html").read_text(encoding="utf-8")
    assert "| Data |" not in (project.export(folder)[0] / "README.md").read_text(encoding="utf-8")

    # An earlier release's file has no keys.
    (path,) = folder.glob("calibration*")
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if "keys" not in key})
    )
    assert "--data" in project.refused("-r", folder, script="test")


def test_nothing_is_fitted_to_validation_rows_that_were_trained_on(project):
    data = write_noisy(project.root / "two", KINDS["two"][0])
    (data / "mixed.csv").write_bytes(
        (data / "valid.csv").read_bytes() + (data / "train.csv").read_bytes().partition(b"\n")[2]
    )
    folder = trained(project, "two")
    temperatures = []
    for name in ("valid.csv", "mixed.csv"):
        changes = ["--set", f"data_loader.data_files.valid={name}", "--set", "data_loader.args.score_trained_rows=true"]
        project.run("test", "-r", folder, "--fit", "temperature", "--resamples", "0", *changes)
        temperatures.append(json.loads(next(folder.glob("calibration*")).read_text())["temperature"])
    assert temperatures[1] == pytest.approx(temperatures[0], rel=1e-4)


def test_thresholds_move_a_metric_of_predictions_and_not_one_of_probabilities():
    class Hits:
        def statistics(self, output, target):
            return (output.argmax(1) == target).sum(), len(target)

        def score(self, totals):
            return totals[0] / totals[1]

    logits, labels = torch.tensor([[0.0, 0.5], [0.0, 2.0], [3.0, 3.2]]), torch.tensor([0, 1, 0])
    assert with_thresholds(accuracy, [0, 1])({"logits": logits}, labels) == 1
    assert with_thresholds(Hits(), [0, 1]).statistics(logits, labels) == (3, 3)
    assert with_thresholds(F.cross_entropy, [0, 1])(logits, labels) == F.cross_entropy(logits, labels)


def test_no_temperature_is_fitted_to_rows_without_a_mistake():
    assert fit(torch.tensor([[1.0, 0], [0, 2]]).double(), torch.tensor([0, 1]), ["temperature"]).temperature == 1


@pytest.mark.parametrize("size", [1, 11])
def test_a_train_size_that_cannot_be_meant_is_refused_in_a_new_run(size):
    with pytest.raises(ConfigError, match="train_size"):
        training_subset(np.arange(10), size, None, 0)
    assert len(training_subset(np.arange(10), size, None, 0, is_resumed=True)) == min(size, 10)


def test_intervals_resample_the_groups_of_held_out_rows_and_of_a_test_file(project):
    """A user's rows are near copies with one random label, so twelve of them say no more than one."""

    def write(name, users):
        rows = [
            (f"{topic_rows(1, user)[0][0]} {'. ' * copy}", random.Random(-user).choice("ab"), f"u{user}")
            for user in users
            for copy in range(12)
        ]
        return write_csv(project.root / name, rows, ("text", "label", "user"))

    def width(name, *args):
        project.run("test", "-r", folder, "-o", project.root / name, *args)
        low, high = json.loads((project.root / name / "intervals.json").read_text())["intervals"]["accuracy"]
        return high - low

    grouped = ["--set", "data_loader.args.group_column=user", "--set", "data_loader.args.validation_split=0.5"]
    folder = project.train(tiny(project.root), "--data", write("all.csv", range(1, 41)), *grouped).folder
    binomial = 2 * 1.96 * np.sqrt(0.25 / 240)
    assert width("held_out") > 2.5 * binomial
    test = ["--data", write("new.csv", range(100, 120))]
    assert width("groups", *test) > 2.5 * binomial
    assert width("rows", *test, "--set", "data_loader.args.group_column=null") < 1.2 * binomial

    # Two tests are paired only if they resampled the same things.
    width("again", *test)
    compare = ["compare", "-o", project.root / "comparison", project.root / "groups"]
    assert re.search(r"accuracy +0 +0 +0 ", project.run(*compare, project.root / "again").out)
    assert re.search(r"accuracy +0 +no interval", project.run(*compare, project.root / "rows").out)


def test_what_cannot_be_fitted_is_refused_and_leaves_nothing(project):
    folder = trained(project, "three")
    assert "not 3 classes" in project.refused("-r", folder, "--fit", "thresholds", script="test")
    assert not [*folder.glob("calibration*")]

    project.run("test", "-r", folder, "--fit", "temperature")
    (path,) = folder.glob("calibration*")
    path.write_text('{"temperature": -1}')
    assert "a temperature above 0" in project.refused("-r", folder, "a text", script="predict")

    # Other weights of the run are not affected.
    project.train("-r", folder, "--set", "trainer.epochs=4")
    assert "Using" not in project.run("test", "-r", project.saved / "ckpt.pth").err
