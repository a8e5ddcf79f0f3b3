"""On simulated clicks, correcting for position bias recovers what the naive objective cannot."""

import csv
import itertools

import numpy as np
import pytest
from support import records

import ranking_tools
from recipes.ranking.logs import Result
from recipes.ranking.simulation import write_results
from recipes.ranking.tests.tiny import tiny
from utils.config.read import merge

pytestmark = pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 6))])


def simulate(folder, seed, queries, grades, showings):
    """As in real logs, few results are sure to be clicked. Two-tower adds logits, which is close only then."""
    rng = np.random.default_rng(seed)
    judgments = (
        Result("", 0, str(query), f"q{query}", f"d{query}x{number}", "", grade=grade)
        for query in range(queries)
        for number, grade in enumerate(rng.permutation(grades if query else [*grades[:-1], 4]))
    )
    write_results(folder / "test.csv", judgments, [*Result._fields[2:6], "grade"])
    files = [folder / "test.csv", "-o", folder / "train.csv", "--propensities", folder / "propensities.csv"]
    options = ["--top", len(grades), "--showings", showings, "--seed", seed]
    ranking_tools.main(["simulate", *map(str, files + options)])


def train(project, seed, objective, batch_size, epochs):
    changes = {
        "seed": seed,
        "data_loader": {"data_files": {"valid": None}},
        "optimizer": {"args": {"lr": 0.01}, "groups": [{"pattern": "examination", "lr": 0.15}]},
        "trainer": {"epochs": epochs, "monitor": "off", "log_every": 100},
    }
    return project.train(merge(tiny(project.root, objective, batch_size=batch_size), changes)).folder


def column(path, name):
    with path.open(newline="") as file:
        return np.array([float(row[name]) for row in csv.DictReader(file)])


@pytest.mark.exhaustive
def test_the_learnt_examination_has_under_half_the_error_of_click_rates(project, seed):
    simulate(project.root, seed, queries=20, grades=[0, 0, 1, 3], showings=400)
    log, learnt = project.root / "train.csv", project.root / "learnt.csv"
    ranking_tools.main(["propensities", "-r", str(train(project, seed, "dla", 64, 2)), "-o", str(learnt)])
    clicks = np.bincount(column(log, "position").astype(int), column(log, "click"))[1:]

    def error(curve):
        return np.abs(np.log(curve / curve[0] * [1, 2, 3, 4])).mean()  # the truth is 1 / position

    assert error(column(learnt, "propensity")) < error(clicks) / 2


@pytest.mark.exhaustive
def test_two_tower_and_ips_misorder_fewer_pairs_than_the_naive_objective(project, seed):
    simulate(project.root, seed, queries=16, grades=[0, 0, 1, 2, 2, 3], showings=250)
    wrong = {}
    for objective in ("naive_pointwise", "two_tower", "ips_pointwise"):
        project.run("test", "-r", folder := train(project, seed, objective, 50, 3))
        pairs = itertools.permutations(records(folder / "test/predictions.jsonl"), 2)
        ordered = [(a, b) for a, b in pairs if a["query"] == b["query"] and a["grade"] > b["grade"]]
        wrong[objective] = sum(better["rank"] > worse["rank"] for better, worse in ordered)
    assert max(wrong["two_tower"], wrong["ips_pointwise"]) < wrong["naive_pointwise"]
