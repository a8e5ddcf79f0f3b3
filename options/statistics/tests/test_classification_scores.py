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
from support import WORDS, Page, records, topic_rows, write_csv
from tiny_classifier import tiny

from options.statistics import label_curves
from options.statistics.fitting import fit
from predict import load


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
    for column, key in {"site": "Site", "topic": "label"}.items():
        assert sum(group["examples"] for group in by[column]) == 60
        for group in by[column]:
            own = [row for row in rows if row[key] == group["value"]]
            labels, predictions = [row["label"] for row in own], [row["prediction"] for row in own]
            expected = {
                "loss": np.mean([-np.log(row["probabilities"][row["label"]]) for row in own]),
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

    shifted = logits / fitted.temperature + torch.tensor(fitted.shifts())
    if is_multi_label:
        cases = [(logits[:, c], labels[:, c], shifted[:, c] > 0, "binary") for c in (0, 1)]
    else:
        cases = [((logits[:, 1] - logits[:, 0]).round(decimals=5), labels, shifted.argmax(1), "macro")]
    for scores, truth, chosen, average in cases:
        every = [sklearn.f1_score(truth, scores >= cut, average=average) for cut in scores.unique()]
        assert sklearn.f1_score(truth, chosen, average=average) >= max(every) - 1e-9


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [("three", ["temperature"]), ("two", ["thresholds"]), ("several", ["temperature", "thresholds"])],
)
@pytest.mark.quick_cases(2)
def test_what_was_fitted_is_used_by_test_predict_and_export_until_it_is_removed(project, kind, wanted):
    folder = trained(project, kind)
    weights = (folder / "model_best.pth").read_bytes()
    valid = project.root / kind / "valid.csv"
    text = "my old kitten is near the tank"
    plain = load(folder).predict(text)[0]
    before = json.loads(project.run("test", "-r", folder, "--data", valid).out)

    result = project.run("test", "-r", folder, "--fit", *wanted)
    assert "flatter the model" not in result.err
    assert project.run("test", "-r", project.saved / "best.pth").out == result.out
    page = Page((folder / "test/report.html").read_text(encoding="utf-8"))
    assert "Calibration" in page.sections
    assert ("ROC" in page.sections) == (kind == "two")

    fitted = project.run("predict", "-r", folder, text).rows[0]
    assert fitted["probabilities"] != pytest.approx(plain["probabilities"], abs=1e-3)
    exported, predict = project.export(folder)
    assert {row["label"]: row["score"] for row in predict(text)} == pytest.approx(fitted["probabilities"], abs=1e-5)
    card = (exported / "README.md").read_text(encoding="utf-8")
    assert "fitted on validation data" in card
    assert f"| test.csv | macro_f1 | {json.loads(result.out)['macro_f1']:.4g} |" in card
    assert "| validation |" not in card  # those scores are of the model before

    result = project.run("test", "-r", folder, "--data", valid)
    assert "flatter the model" in result.err
    if "thresholds" in wanted:
        assert json.loads(result.out)["macro_f1"] >= before["macro_f1"]
    else:
        assert json.loads(result.out)["loss"] < before["loss"]
        assert json.loads(result.out)["accuracy"] == before["accuracy"]

    project.run("test", "-r", folder, "--fit", "none")
    assert load(folder).predict(text)[0] == plain
    assert (folder / "model_best.pth").read_bytes() == weights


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
