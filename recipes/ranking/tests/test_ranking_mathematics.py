"""The objectives and metrics against values computed with rax 0.4.0, enumeration and scikit-learn."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import dcg_score, ndcg_score

from data_loader.text_loader import pad
from recipes.ranking.logs import Result
from recipes.ranking.losses import ClickLoss
from recipes.ranking.metrics import click_nll, dcg, mrr, ndcg
from recipes.ranking.simulation import ClickSimulator
from recipes.ranking.tests.tiny import OBJECTIVES

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_bytes())["batches"]
METRICS = {**{f"dcg@{k}": dcg(k) for k in (1, 3, 5, 10)}, "ndcg@10": ndcg(10), "mrr@10": mrr(10)}


def close(value):
    return pytest.approx(value, abs=1e-5)


def as_batch(inputs):
    queries = itertools.groupby(range(len(inputs["click"])), inputs["query_id"].__getitem__)
    columns = {key: torch.tensor(values, dtype=torch.float32) for key, values in inputs.items()}
    target = {"rows": pad([list(rows) for _, rows in queries], -1), "grade": columns["label"]}
    output = {key: columns[key].requires_grad_() for key in ("relevance", "examination")}
    return output, target | {key: columns[key] for key in ("click", "propensity")}


def means(loss, output, target):
    return {name: total / loss.count(target)[name] for name, total in loss(output, target).items()}


def score(metric, output, target):
    with torch.no_grad():
        return metric.score(np.array([float(value) for value in metric.statistics(output, target)]))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_losses_and_gradients_match_rax(objective):
    for batch in GOLDEN:
        (output, target), expected = as_batch(batch["inputs"]), batch["losses"][objective]
        parts = means(ClickLoss(objective, normalize=True), output, target)
        sum(parts.values()).backward()
        assert sum(parts.values()).item() == close(expected["value"])
        for name, values in output.items():
            assert (values.grad is None) == (f"grad_{name}" not in expected)
            assert values.grad is None or values.grad.tolist() == close(expected[f"grad_{name}"])
        if objective == "dla":
            assert parts["click"].item() == close(expected["relevance_loss"])


def test_the_default_forms_weigh_each_click_and_ignore_queries_with_none():
    for batch in GOLDEN:
        inputs, dla = {key: np.array(values) for key, values in batch["inputs"].items()}, batch["losses"]["dla"]
        same_query = inputs["query_id"][:, None] == inputs["query_id"]
        for objective, part, name, weights in [
            ("ips_listwise", "click", "relevance", np.minimum(1 / inputs["propensity"], 10)),
            ("dla", "click", "relevance", dla["examination_weight"]),
            ("dla", "examination", "examination", dla["relevance_weight"]),
        ]:
            output, target = as_batch(batch["inputs"])
            total = ClickLoss(objective)(output, target)[part]
            total.backward()
            shares, wanted = np.exp(inputs[name]) / (same_query @ np.exp(inputs[name])), inputs["click"] * weights
            assert total.item() == pytest.approx(-wanted @ np.log(shares), rel=1e-5)
            assert output[name].grad.tolist() == close(shares * (same_query @ wanted) - wanted)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_extreme_scores_give_finite_losses_and_gradients(objective):
    inputs = GOLDEN[1]["inputs"]
    output, target = as_batch(inputs | {key: [200 * x for x in inputs[key]] for key in ("relevance", "examination")})
    total = sum(ClickLoss(objective)(output, target).values())
    total.backward()
    assert total.isfinite()
    assert output["relevance"].grad.isfinite().all()
    assert math.isfinite(score(click_nll(), output, target))


def test_metrics_match_rax():
    for batch in GOLDEN:
        output, target = as_batch(batch["inputs"])
        for name, metric in METRICS.items():
            each = [score(metric, output, target | {"rows": rows[None]}) for rows in target["rows"]]
            assert each == close(batch["metrics"][name]["per_query"])
            assert score(metric, output, target) == close(batch["metrics"][name]["mean"])
        relevance, clicks = {"relevance": output["relevance"]}, {"click": target["click"]}
        cases = {"naive": (relevance, clicks), "additive": (output, clicks), "ips": (relevance, target)}
        assert {name: score(click_nll(), *case) for name, case in cases.items()} == close(batch["click_nll"])


@pytest.mark.parametrize("k", [1, 3, 10])
def test_ties_score_the_mean_over_their_orders(k):
    rng = np.random.default_rng(k)
    for levels in [1, 2, 3] * 10:
        scores, grades = rng.integers(levels, size=5) * 1.0, rng.choice([0.0, 0, 0, 1, 4], 5)
        orders = [grades[list(p)] for p in itertools.permutations(range(5)) if (np.diff(scores[list(p)]) <= 0).all()]
        reciprocals = [1 / (order.nonzero()[0][0] + 1) if order[:k].any() else 0 for order in orders]
        assert mrr(k).of_query(scores, grades) == close(np.mean(reciprocals))
        assert dcg(k).of_query(scores, grades) == close(dcg_score([2**grades - 1], [scores], k=k))
        assert ndcg(k).of_query(scores, grades) == close(ndcg_score([2**grades - 1], [scores], k=k))


def test_a_nan_score_makes_the_metrics_nan():
    output, target = as_batch(GOLDEN[0]["inputs"] | {"relevance": [math.nan] * len(GOLDEN[0]["inputs"]["click"])})
    assert all(math.isnan(score(metric, output, target)) for metric in METRICS.values())


def test_the_simulator_follows_the_position_based_model():
    judged = [[Result("", 0, "1", "query", f"grade {grade}", "", grade=grade) for grade in (0, 1, 2, 2)]]
    simulator = ClickSimulator(top=3, eta=0.5, click_noise=0.25, ranking_noise=0, showing_noise=3)
    position, click, grade = np.array([result[-3:] for result in simulator.simulate(judged, range(6000))]).T
    assert np.bincount(position).tolist() == [0, 6000, 6000, 6000]
    assert grade[position == 1].mean() > grade[position == 2].mean() > grade[position == 3].mean()
    for at, (level, attractive) in itertools.product((1, 2, 3), enumerate([0.25, 0.5, 1])):
        assert click[(position == at) & (grade == level)].mean() == pytest.approx(attractive / at**0.5, abs=0.05)


def test_the_logging_ranker_keeps_its_mistakes():
    judged = [[Result("", 0, "1", "query", str(grade), "", grade=grade) for grade in range(10)]]
    shown = [result.grade for result in ClickSimulator(showing_noise=0).simulate(judged, range(2))]
    assert shown[:10] == shown[10:] != sorted(shown[:10], reverse=True)
