"""test.py's intervals and scores by column, against scipy, scikit-learn and simulation."""

import json

import numpy as np
import pytest
import torch
import toys
import trials
from scipy import stats
from sklearn import metrics as sklearn
from support import token_config, toy_config

from base.seen_rows import LEFT_OUT
from base.weighted_score import WeightedScore
from model import metric
from options.statistics import bootstrap as intervals
from options.statistics import metrics, rescoring
from options.statistics.bootstrap import bootstrap
from options.statistics.scores import Scores
from options.statistics.summaries import bootstrap_interval

METRICS = vars(metric) | vars(metrics)


def classified(rows, seed, classes=3):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=rows)
    return rng.normal(size=(rows, classes)) + 1.5 * np.eye(classes)[labels], labels


def regressed(rows, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(6, size=rows).astype(float)
    return (labels + rng.normal(size=rows)).round(1), labels


def interval_of(function, output, target, resamples=1000, groups=None):
    output, target = torch.from_numpy(output), torch.from_numpy(target)
    value = function(output, target)
    rescorer = rescoring.of_whole_set(function, value, output, target, len(target))
    return bootstrap_interval(
        float(value),
        bootstrap(
            {"it": float(value)}, {"it": rescorer}, np.arange(len(target)) if groups is None else groups, resamples
        )["it"],
    )


REFERENCES = {
    "accuracy": (classified, lambda o, t: sklearn.accuracy_score(t, o.argmax(1))),
    "macro_f1": (classified, lambda o, t: sklearn.f1_score(t, o.argmax(1), average="macro")),
    "matthews": (classified, lambda o, t: sklearn.matthews_corrcoef(t, o.argmax(1))),
    "roc_auc": (classified, lambda o, t: sklearn.roc_auc_score(t, torch.tensor(o).softmax(1), multi_class="ovr")),
    "pearson": (regressed, lambda o, t: stats.pearsonr(o, t)[0]),
    "spearman": (regressed, lambda o, t: stats.spearmanr(o, t)[0]),
    "rmse": (regressed, lambda o, t: sklearn.root_mean_squared_error(t, o)),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_weighted_score_is_that_of_the_repeated_rows(name):
    make, reference = REFERENCES[name]
    output, target = make(200, 0)
    score = METRICS[name](torch.from_numpy(output), torch.from_numpy(target))
    assert isinstance(score, WeightedScore)
    for seed in range(3):
        rows = np.random.default_rng(seed).integers(200, size=200)
        weights = np.bincount(rows, minlength=200).astype(float)
        assert float(score.with_weights(weights)) == pytest.approx(reference(output[rows], target[rows]))


def plain_accuracy(output, target):
    return (output.argmax(1) == target).double().mean().item()


def plain_f1(output, target):
    predicted = output.argmax(1)
    return np.mean(
        [2 * sum((predicted == c) & (target == c)) / sum([*(predicted == c), *(target == c)]) for c in (0, 1, 2)]
    )


@pytest.mark.parametrize(
    ("function", "make", "reference"),
    [
        (metric.accuracy, classified, lambda o, t: np.mean(o.argmax(1) == t)),
        (plain_accuracy, classified, lambda o, t: np.mean(o.argmax(1) == t)),
        (metric.macro_f1, classified, plain_f1),
        (METRICS["pearson"], regressed, lambda o, t: np.corrcoef(o, t)[0, 1]),
    ],
)
def test_intervals_agree_with_scipy(function, make, reference):
    output, target = make(300, 1)
    expected = stats.bootstrap(
        (np.arange(300),),
        lambda rows: reference(output[rows], target[rows]),
        n_resamples=2000,
        method="percentile",
        rng=0,
    ).confidence_interval
    assert interval_of(function, output, target) == pytest.approx(expected, abs=0.08 * (expected.high - expected.low))


def test_an_interval_from_a_sample_of_many_rows_is_as_wide_as_the_binomial_one(monkeypatch):
    monkeypatch.setattr(rescoring, "SAMPLE_SIZE", 1000)
    output, target = classified(10_000, 2)
    expected = stats.binomtest(int((output.argmax(1) == target).sum()), 10_000).proportion_ci()
    found = interval_of(plain_accuracy, output, target)
    assert found == pytest.approx(expected, abs=0.08 * (expected.high - expected.low))


@pytest.mark.parametrize(
    ("name", "sets", "resamples"),
    [("accuracy", 200, 200), *(pytest.param(name, 1000, 1000, marks=pytest.mark.exhaustive) for name in REFERENCES)],
)
def test_intervals_cover_the_truth_95_times_in_100(name, sets, resamples):
    make, reference = REFERENCES[name]
    truth = reference(*make(1_000_000, 10**6))
    found = [interval_of(METRICS[name], *make(300, seed), resamples) for seed in range(sets)]
    covered = sum(low <= truth <= high for low, high in found)
    print(name, covered / sets)
    assert abs(covered / sets - 0.95) < 0.005 + 3 * np.sqrt(0.95 * 0.05 / sets)


def test_the_interval_of_macro_f1_on_many_small_classes_is_not_too_low():
    """Plain percentiles cover it about 3 times in 4 here."""

    def guessed(rows, seed):
        rng = np.random.default_rng(seed)
        labels = rng.integers(77, size=rows)
        guesses = np.where(rng.random(rows) < 0.7, labels, rng.integers(77, size=rows))
        return np.eye(77, dtype=np.float32)[guesses], labels

    truth = 0.7 + 0.3 / 77
    found = [interval_of(metric.macro_f1, *guessed(1000, seed), 200) for seed in range(100)]
    covered = sum(low <= truth <= high for low, high in found)
    print(covered)
    assert covered >= 88


@pytest.mark.parametrize(
    ("function", "count"), [(metric.accuracy, 6), pytest.param(plain_accuracy, 20, marks=pytest.mark.exhaustive)]
)
def test_intervals_over_groups_cover_the_truth(function, count, monkeypatch):
    """Each group has an accuracy of its own. Resampling single rows covers the mean about half of the time."""
    monkeypatch.setattr(rescoring, "SAMPLE_SIZE", 50)
    groups = np.repeat(np.arange(count), 25)
    covered = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        is_right = rng.random(len(groups)) < rng.uniform(0, 1, count)[groups]
        low, high = interval_of(function, np.eye(2)[is_right.astype(int)], np.ones_like(groups), 100, groups)
        covered += low <= 0.5 <= high
    assert 0.87 < covered / 150 < 0.995


def test_scores_by_column_change_no_interval(project, monkeypatch):
    monkeypatch.setattr(rescoring, "SAMPLE_SIZE", 8)
    folder = project.train(toy_config()).folder
    project.run("test", "-r", folder, "-o", project.root / "plain")
    monkeypatch.setattr("options.statistics.testing.check_columns", lambda *_: None)
    project.run("test", "-r", folder, "-o", project.root / "by", "--by", "any")
    assert details(project.root / "plain")[1]["intervals"] == details(project.root / "by")[1]["intervals"]


def details(folder):
    return [json.loads((folder / name).read_text()) for name in ("metrics.json", "intervals.json")]


@pytest.mark.parametrize("recipe", trials.NAMES)
def test_every_score_of_every_recipe_has_an_interval(project, recipe, monkeypatch):
    """With each example counted once, the parts that an interval is made from must give the score itself."""
    on_all = {}

    def watched(scores, rescorers, groups, *options):
        on_all.update({name: float(rescorer.score(np.ones(len(groups)))) for name, rescorer in rescorers.items()})
        return bootstrap(scores, rescorers, groups, *options)

    monkeypatch.setattr("options.statistics.testing.bootstrap", watched)
    for config in trials.configs_of(recipe, project.root).values():
        on_all.clear()
        folder = project.train(config, "--set", "trainer.max_steps=2").folder
        result = project.run("test", "-r", folder, "--resamples", "100")
        scores, found = details(folder / "test")
        assert json.loads(result.out) == scores
        scores.pop(LEFT_OUT, None)
        if recipe == "embedding":  # whose loss compares rows, and so has no value for one
            del scores["loss"]
        assert on_all == pytest.approx(scores, rel=1e-4)
        assert list(found["intervals"]) == list(scores)
        assert "95% intervals" in result.err
        assert (folder / "test/report.html").read_text(encoding="utf-8").count("95%: ") == len(scores)


@pytest.mark.parametrize("examples", [4, 300])
def test_a_perfect_score_is_not_certain(examples):
    scores = Scores({"accuracy": 1.0}, examples, "", {"accuracy": [1.0] * 100})
    assert scores.intervals()["accuracy"] == pytest.approx(tuple(stats.binomtest(examples, examples).proportion_ci()))


def test_the_interval_of_a_loss_over_tokens_is_over_examples(project):
    folder = project.train(token_config()).folder
    project.run("test", "-r", folder)
    scores, found = details(folder / "test")
    low, high = found["intervals"]["loss"]
    assert low < scores["loss"] < high

    project.run("test", "-r", folder, "--set", "data_loader.args.batch_size=1", "-o", project.root / "alone")
    assert details(project.root / "alone")[1]["intervals"]["loss"] == pytest.approx([low, high], rel=1e-5)


def test_one_example_gets_no_interval(project, monkeypatch):
    folder = project.train(toy_config()).folder
    monkeypatch.setattr(toys.Points, "__len__", lambda self: 1)
    assert "95%" not in project.run("test", "-r", folder).err
    scores, found = details(folder / "test")
    assert "loss" in scores and not found["intervals"]


def test_a_slow_metric_keeps_its_score_and_says_why_it_has_no_interval(project, monkeypatch):
    folder = project.train(toy_config(metrics=["accuracy", "toy_steep"])).folder
    monkeypatch.setattr(intervals, "MAX_CALL_SECONDS", -1)
    assert "toy_steep is too slow" in project.run("test", "-r", folder).err
    scores, found = details(folder / "test")
    assert list(scores) == ["loss", "accuracy", "toy_steep"]
    assert list(found["intervals"]) == ["loss", "accuracy"]

    project.run("test", "-r", folder, "--resamples", "100")
    assert list(details(folder / "test")[1]["intervals"]) == list(scores)

    assert "95%" not in project.run("test", "-r", folder, "--resamples", "0").err
    assert details(folder / "test")[0] == scores
