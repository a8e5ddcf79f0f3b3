"""config.json on part of a public data set, beside logistic regression on the same frozen model.

python -m benchmarks.few_labels banking77 10x 300 1000 all [--seeds 0 1 2] [--setfit]

A size is a number of rows, 10x for ten a class, or all. The data is under $FIRELIGHTER_DATA.
"""

import argparse
import contextlib
import csv
import functools
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score

from predict import load
from train import train
from utils.errors import require, run_script
from utils.hardware.tuning import tune_process

Rows = list[tuple[str, str]]
ROOT = Path(__file__).parents[1]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {"banking77": MINILM, "yelp": MINILM, "korean": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"}


def read(name: str, data: Path) -> tuple[Rows, Rows]:
    """Return the training rows, and the test rows that are none of them."""

    def table(file: str, text: str, label: str) -> Rows:
        with (data / file).open(encoding="utf-8", newline="") as lines:
            return [(row[text], row[label]) for row in csv.DictReader(lines, delimiter="\t" if ".tsv" in file else ",")]

    def reviews(stem: str) -> Rows:
        return [(text, label) for label in "01" for text in (data / f"{stem}.{label}").read_text().splitlines()]

    if name == "banking77":
        pool, test = (table(f"banking77/{split}.csv", "text", "category") for split in ("train", "test"))
    elif name == "korean":  # whose test labels are not public
        pool, test = (
            table(f"korean-hate-speech/labeled/{split}.tsv", "comments", "hate") for split in ("train", "dev")
        )
    else:
        pool, test = reviews("yelp-shen/sentiment.test"), reviews("yelp-li/sentiment.test")
        tested = {text for text, _ in test}
        pool = [row for row in pool if row[0] not in tested]
    trained = {text.strip().lower() for text, _ in pool}
    return pool, [row for row in test if row[0].strip().lower() not in trained]


def subset(pool: Rows, size: str, seed: int) -> Rows:
    if size == "all":
        return pool
    rows = random.Random(seed).sample(pool, len(pool))
    if not size.endswith("x"):
        return rows[: int(size)]
    counts = Counter[str]()
    kept = []
    for text, label in rows:
        counts[label] += 1
        if counts[label] <= int(size[:-1]):
            kept.append((text, label))
    return kept


def ours(model: str, rows: Rows, texts: list[str], seed: int) -> tuple[list[str], float]:
    """Return the predictions, and the processor seconds that training took."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        changes = {"seed": seed, "model.args.name": model, "trainer.save_dir": folder}
        started = time.process_time()
        run = train(ROOT / "config.json", changes, data=[{"text": text, "label": label} for text, label in rows])
        seconds = time.process_time() - started
        return [row["prediction"] for row in load(run.best).predict(texts)], seconds


_VECTORS: dict[str, np.ndarray] = {}


def logistic_regression(model: str, rows: Rows, texts: list[str], seed: int) -> tuple[list[str], float]:
    """On the mean of the tokens' states, before it is normalised, which suits scikit-learn's default penalty best."""
    started = time.process_time()
    if new := sorted({*texts, *(text for text, _ in rows)} - _VECTORS.keys()):
        _VECTORS.update(zip(new, _encoder(model).encode(new), strict=True))
    head = LogisticRegression(max_iter=1000).fit([_VECTORS[text] for text, _ in rows], [label for _, label in rows])
    return list(head.predict([_VECTORS[text] for text in texts])), time.process_time() - started


@functools.cache
def _encoder(model: str):  # type: ignore[no-untyped-def]
    library = require("sentence_transformers", "benchmark", "The benchmark")
    return library.SentenceTransformer(modules=list(library.SentenceTransformer(model))[:2])


def setfit(model: str, rows: Rows, texts: list[str], seed: int) -> tuple[list[str], float]:
    """For 200 steps of 16 pairs. Its default takes every pair of rows, which is hours on a CPU."""
    import datasets
    import setfit

    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        classifier = setfit.SetFitModel.from_pretrained(model)
        settings = setfit.TrainingArguments(
            folder, num_iterations=20, max_steps=200, seed=seed, report_to="none", save_strategy="no"
        )
        table = datasets.Dataset.from_list([{"text": text, "label": label} for text, label in rows])
        setfit.Trainer(classifier, settings, table).train()
    return list(classifier.predict(texts)), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--setfit", action="store_true", help="run SetFit in their place: pip install setfit")
    args = parser.parse_args()
    tune_process(0)
    pool, test = read(args.name, Path(os.environ["FIRELIGHTER_DATA"]))
    texts, labels = map(list, zip(*test, strict=True))

    print("| Data | Rows | Method | Accuracy | Macro-F1 | Accuracy by seed | CPU seconds |")
    for size in args.sizes:
        for method in [setfit] if args.setfit else [ours, logistic_regression]:
            runs = [method(MODELS[args.name], subset(pool, size, seed), texts, seed) for seed in args.seeds]
            accuracy = [accuracy_score(labels, predictions) for predictions, _ in runs]
            macro_f1 = mean(f1_score(labels, predictions, average="macro") for predictions, _ in runs)
            by_seed = ", ".join(f"{score:.3f}" for score in accuracy)
            cells = [args.name, size, method.__name__, f"{mean(accuracy):.3f}", f"{macro_f1:.3f}", by_seed]
            print(f"| {' | '.join(cells)} | {mean(seconds for _, seconds in runs):.0f} |", flush=True)


if __name__ == "__main__":
    sys.exit(run_script(main))
