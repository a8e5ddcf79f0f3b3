"""A cross-encoder on Cranfield with simulated clicks, scored on held-out queries. Prints a Markdown table.

Run from the project's folder, with cran.all.1400, cran.qry and cranqrel in $FIRELIGHTER_DATA/cranfield:
python -m benchmarks.ranking_cranfield
It writes the data that configs/cranfield.json reads. A run that is already finished is not repeated.

Cranfield's codes 1 to 4 become grades 4 to 1, and unjudged documents 0. The one document a query with code -1 is left
out, and so is the title at the start of an abstract. The model reads 128 tokens, and the loss is the normalised one.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import test
import train
from recipes.ranking.logs import Result
from recipes.ranking.metrics import dcg, mrr, ndcg
from recipes.ranking.propensities import write_propensities
from recipes.ranking.simulation import ClickSimulator, write_results
from utils.config.read import read_config
from utils.errors import DataError, run_script
from utils.seeding import generator

CONFIG = "configs/cranfield.json"
CANDIDATES = 20
SHOWINGS = {"train": 8, "valid": 3, "test": 3}  # of each query
SOURCE_PAPER = -1  # the code of one document a query, which BM25 often ranks first. It is no candidate here.
METRICS = {**{f"DCG@{k}": dcg(k) for k in (1, 3, 5, 10)}, "nDCG@10": ndcg(10), "MRR@10": mrr(10)}
RUNS = [
    *["naive_pointwise", "two_tower", "ips_pointwise", "naive_listwise"],
    *["ips_listwise", "ips_listwise-unnormalised", "dla", "dla-unnormalised"],
]

Scored = list[tuple[np.ndarray, np.ndarray]]  # each query's scores and grades


def read_entries(path: Path) -> list[tuple[str, str]]:
    """(title, text). The text runs to the end of the entry, as one has stray .A and .B markers inside it."""
    entries = []
    for entry in re.split(r"(?m)^\.I \d+\n", path.read_text("utf-8"))[1:]:
        head, _, text = f"\n{entry}".partition("\n.W\n")
        title = head.partition("\n.A")[0].removeprefix("\n.T")
        entries.append((" ".join(title.split()), " ".join(re.sub(r"(?m)^\.[AB]$", "", text).split())))
    return entries


def read_cranfield(folder: Path) -> tuple[list[str], list[tuple[str, str]], list[dict[int, int]]]:
    """Queries, documents, and each query's codes by document index. cranqrel numbers queries by order, not by id."""
    if not (folder / "cranqrel").is_file():
        raise DataError(f"There is no {folder / 'cranqrel'}. Set FIRELIGHTER_DATA to the folder that holds cranfield/.")
    queries = [text for _, text in read_entries(folder / "cran.qry")]
    codes: list[dict[int, int]] = [{} for _ in queries]
    for query, document, code in np.loadtxt(folder / "cranqrel", dtype=int).tolist():
        codes[query - 1][document - 1] = code
    return queries, read_entries(folder / "cran.all.1400"), codes


def grade_of(code: int | None) -> int:
    """Code 1 is the best and 4 the weakest."""
    return 0 if code is None or code == SOURCE_PAPER else 5 - code


def bm25(queries: list[str], texts: list[str], k1: float = 1.2, b: float = 0.75) -> np.ndarray:
    """[queries, texts]"""
    counts = [Counter(re.findall("[a-z0-9]+", text)) for text in texts]
    lengths = np.array([count.total() for count in counts])
    scores = np.zeros((len(queries), len(texts)))
    for row, query in zip(scores, queries, strict=True):
        for word in re.findall("[a-z0-9]+", query):
            found = np.array([count.get(word, 0) for count in counts])
            rarity = math.log(1 + (len(texts) - (found > 0).sum() + 0.5) / ((found > 0).sum() + 0.5))
            row += rarity * found * (k1 + 1) / (found + k1 * (1 - b + b * lengths / lengths.mean()))
    return scores


def judged_splits(folder: Path) -> dict[str, list[list[Result]]]:
    """Each query's candidates, in the order of BM25."""
    queries, documents, codes = read_cranfield(folder)
    # An abstract begins by repeating its title, which would waste much of the length.
    texts = [(title, text.removeprefix(title).strip()) for title, text in documents]
    judged = []
    for number, scores in enumerate(bm25(queries, [text for _, text in documents])):
        ranked: list[int] = np.argsort(-scores, kind="stable").tolist()
        found = [d for d in ranked if codes[number].get(d) != SOURCE_PAPER][:CANDIDATES]
        query = str(number + 1), queries[number]
        judged.append([Result("", 0, *query, *texts[d], grade=grade_of(codes[number].get(d))) for d in found])
    parts = np.split(generator("cranfield").permutation(len(judged)), [140, 165])
    return {split: [judged[i] for i in part] for split, part in zip(("train", "valid", "test"), parts, strict=True)}


def write_data(splits: dict[str, list[list[Result]]], folder: Path) -> None:
    write_propensities(folder / "propensities.csv", ClickSimulator().propensities())
    for split, judged in splits.items():
        write_results(folder / f"{split}.csv", itertools.chain(*judged), [*Result._fields[2:6], "grade"])
        clicks = ClickSimulator().simulate(judged, range(SHOWINGS[split]))
        write_results(folder / f"{split}_clicks.csv", clicks, Result._fields[2:8])


def in_order(results: list[Result]) -> tuple[np.ndarray, np.ndarray]:
    return -np.arange(len(results), dtype=float), np.array([result.grade for result in results], dtype=float)


def run_model(run: str, data: Path, split: str, changes: list[str], runs: Path) -> tuple[Scored, float]:
    """Its scores on the split's judgments, and its negative log-likelihood on the split's clicks."""
    objective, _, variant = run.partition("-")
    settings = [f"trainer.save_dir={runs}", *changes]
    if run != "untrained":
        settings += [f"data_loader.args.objective={objective}", f"loss.args.normalize={json.dumps(not variant)}"]
    source, folder = ["-c", CONFIG, *(f"--set={setting}" for setting in settings)], runs / "cranfield" / run
    with contextlib.redirect_stdout(sys.stderr):
        if run != "untrained":
            train.main([*source, "--run-id", run])
            source = ["-r", str(folder)]
        for name in (split, f"{split}_clicks"):
            if not (folder / name / "predictions.jsonl").exists():
                test.main([*source, "--data", str(data / f"{name}.csv"), "-o", str(folder / name)])
    queries = defaultdict(list)
    for row in map(json.loads, (folder / split / "predictions.jsonl").read_bytes().splitlines()):
        queries[row["query_id"]].append((row["prediction"], row["grade"]))
    scored = [(np.array(pairs)[:, 0], np.array(pairs)[:, 1]) for pairs in queries.values()]
    return scored, json.loads((folder / f"{split}_clicks" / "metrics.json").read_bytes())["click_nll"]


def print_row(name: str, scored: Scored, nll: float | None = None) -> None:
    means = [f"{np.mean([metric.of_query(*query) for query in scored]):.3f}" for metric in METRICS.values()]
    spread = np.std([ndcg(10).of_query(*query) for query in scored], ddof=1) / math.sqrt(len(scored))
    means[4] += f" ± {spread:.3f}"
    print(f"| {name} | {' | '.join(means)} | {'' if nll is None else f'{nll:.3f}'} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="tune on valid")
    parser.add_argument("--only", nargs="*", choices=["untrained", *RUNS], help="default: untrained ips_listwise")
    parser.add_argument("--runs", type=Path, default=Path("saved"), metavar="DIR")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    splits = judged_splits(Path(os.environ.get("FIRELIGHTER_DATA", "data")) / "cranfield")
    write_data(splits, data := Path(read_config(CONFIG)["data_loader"]["args"]["data_dir"]))

    print(f"| Ranking | {' | '.join(METRICS)} | Click NLL |\n{'| --- ' * (len(METRICS) + 2)}|")
    judged = splits[args.split]
    logger = ClickSimulator(top=CANDIDATES)
    print_row("Logging ranking", [in_order(list(logger.simulate([results], range(1)))) for results in judged])
    print_row("BM25", [in_order(results) for results in judged])
    print_row("Random order", [(0 * scores, grades) for scores, grades in map(in_order, judged)])
    for run in ["untrained", "ips_listwise"] if args.only is None else args.only:
        print_row(run, *run_model(run, data, args.split, args.set, args.runs))


if __name__ == "__main__":
    sys.exit(run_script(main))
