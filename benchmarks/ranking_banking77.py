"""Learning from simulated clicks to rank banking77's intents for a question, on a log that BM25 made.

python -m benchmarks.ranking_banking77 --data FOLDER

FOLDER holds banking77/. Given again, the command goes on from where it stopped.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import test
from benchmarks.ranking_cranfield import bm25, in_order
from benchmarks.seeds import mean_with_interval
from recipes.ranking.logs import Result
from recipes.ranking.metrics import ndcg
from recipes.ranking.propensities import write_propensities
from recipes.ranking.simulation import ClickSimulator, write_results
from train import train
from utils.config.read import parse_override
from utils.errors import run_script
from utils.hardware.tuning import tune_process
from utils.seeding import generator

CONFIG = Path(__file__).parents[1] / "configs/ranking_banking77.json"
CANDIDATES = 10
VALIDATION_QUERIES = 700
SHOWINGS = 2  # of each training query

Judged = list[list[Result]]


def judged_queries(path: Path) -> Judged:
    """Each question's candidates, in the order of BM25. A question whose own intent is not among them is left out."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({row["category"] for row in rows})
    names = [intent.replace("_", " ").lower() for intent in intents]
    judged = []
    for number, (row, scores) in enumerate(zip(rows, bm25([row["text"].lower() for row in rows], names), strict=True)):
        query = f"{path.stem}{number}", " ".join(row["text"].split())
        found = np.argsort(-scores, kind="stable")[:CANDIDATES]
        results = [Result("", 0, *query, names[i], "", grade=int(intents[i] == row["category"])) for i in found]
        if any(result.grade for result in results):
            judged.append(results)
    return judged


def judged_splits(folder: Path) -> dict[str, Judged]:
    judged = judged_queries(folder / "train.csv")
    judged = [judged[index] for index in generator("banking77").permutation(len(judged))]
    test_queries = judged_queries(folder / "test.csv")
    return {"train": judged[VALIDATION_QUERIES:], "valid": judged[:VALIDATION_QUERIES], "test": test_queries}


def write_data(splits: dict[str, Judged], folder: Path, seed: int, eta: float) -> None:
    """The log has the clicks of this seed, and no grades."""
    simulator = ClickSimulator(top=CANDIDATES, eta=eta, showing_noise=0, seed=seed)
    write_propensities(folder / "propensities.csv", simulator.propensities())
    clicks = simulator.simulate(splits["train"], range(SHOWINGS), keep_order=True)
    write_results(folder / "train.csv", clicks, Result._fields[2:8])
    for split in ("valid", "test"):
        write_results(folder / f"{split}.csv", itertools.chain(*splits[split]), [*Result._fields[2:6], "grade"])


def model_scores(source: list[str], data: Path, results: Path) -> list[float]:
    """Each query's nDCG."""
    if not (results / "tested.json").exists():
        test.main([*source, "--data", str(data), "-o", str(results), "--resamples", "0"])
    queries = defaultdict(list)
    for row in map(json.loads, (results / "predictions.jsonl").read_bytes().splitlines()):
        queries[row["query_id"]].append((row["prediction"], row["grade"]))
    return [ndcg(10).of_query(*np.array(pairs).T) for pairs in queries.values()]


def run_all(args: argparse.Namespace) -> dict[str, list[list[float]]]:
    """For each ranking, each seed's nDCG on each query."""
    splits = judged_splits(args.data / "banking77")
    output = args.output.resolve()
    for seed in range(args.seeds):
        write_data(splits, output / f"data{seed}", seed, args.eta)
    scored = output / "data0" / f"{args.split}.csv"
    untrained = ["-c", str(CONFIG), f"--set=data_loader.args.data_dir={output / 'data0'}"]
    scores = {
        "logging": [[ndcg(10).of_query(*in_order(results)) for results in splits[args.split]]],
        "untrained": [model_scores(untrained, scored, output / "untrained" / args.split)],
    }
    for objective, seed in itertools.product(args.objectives, range(args.seeds)):
        changes = {
            "seed": seed,
            "data_loader.args.data_dir": str(output / f"data{seed}"),
            "data_loader.args.objective": objective,
            "trainer.save_dir": str(output),
        }
        folder = train(CONFIG, changes | dict(map(parse_override, args.set)), run_id=f"{objective}-{seed}").folder
        scores.setdefault(objective, []).append(model_scores(["-r", str(folder)], scored, folder / args.split))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.environ.get("FIRELIGHTER_DATA"))
    parser.add_argument("-o", "--output", type=Path, default="saved/ranking_banking77")
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="tune on valid")
    parser.add_argument("--objectives", nargs="+", default=["naive_listwise", "ips_listwise"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--eta", type=float, default=1.0, help="a position is examined with chance 1 / position^eta")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if not args.data or args.seeds < 1:
        parser.error("give --data FOLDER, and --seeds of at least 1")
    tune_process(n_gpu=1)  # as train.py does
    with contextlib.redirect_stdout(sys.stderr):
        scores = {name: np.array(values) for name, values in run_all(args).items()}

    baselines = ["logging", "untrained", args.objectives[0]]
    print(f"| Ranking | nDCG@10 | {' | '.join(f'Gain over {name}' for name in baselines)} |")
    print("| --- " * (len(baselines) + 2) + "|")
    for name, values in scores.items():
        gains = [mean_with_interval(values - scores[baseline]) for baseline in baselines]
        print(f"| {name} | {mean_with_interval(values)} | {' | '.join(gains)} |")


if __name__ == "__main__":
    sys.exit(run_script(main))
