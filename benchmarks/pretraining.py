"""What pretraining gives a classifier that has few labels: Yelp sentiment, beside the same model from scratch.

python -m benchmarks.pretraining --data FOLDER

FOLDER holds yelp-shen/. Given again, the command goes on from where it stopped.
"""

import argparse
import contextlib
import csv
import os
import random
import sys
from pathlib import Path

import numpy as np

from benchmarks.seeds import mean_with_interval
from predict import load
from train import train
from utils.errors import run_script
from utils.files import write_lines
from utils.hardware.tuning import tune_process

ROOT = Path(__file__).parents[1]
SIZES = {"train": 300, "valid": 1000, "test": 3000}
RATES = [3e-4, 1e-3, 3e-3]  # of which each start takes the best on the validation rows
SEEDS = [0, 1, 2]
# The sentences are short, and `write_data` has kept the splits apart.
SHARED = {"data_loader.args.max_length": 32, "data_loader.args.score_trained_rows": True}

Rows = list[tuple[str, str]]  # text and label


def read_sentences(folder: Path, part: str) -> Rows:
    rows = []
    for number, label in enumerate(["negative", "positive"]):
        rows += [(line, label) for line in (folder / f"sentiment.{part}.{number}").read_text("utf-8").splitlines()]
    return rows


def write_data(source: Path, folder: Path) -> dict[str, Rows]:
    """Labelled rows from one part of the reviews, and a corpus from the other that has none of their sentences."""
    labelled = list(dict(read_sentences(source, "dev")).items())
    random.Random(0).shuffle(labelled)
    folder.mkdir(parents=True, exist_ok=True)
    splits = {}
    for name, size in SIZES.items():
        splits[name], labelled = labelled[:size], labelled[size:]
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *splits[name]])

    taken = {text for rows in splits.values() for text, _ in rows}
    corpus = sorted({text for text, _ in read_sentences(source, "test")} - taken)
    random.Random(0).shuffle(corpus)  # or the neighbours in a packed block would share a label
    write_lines(folder / "corpus.txt", corpus)
    return splits


def pretrain(name: str, changes: dict[str, object], output: Path) -> Path:
    settings = {
        "data_loader.args.data_dir": str(output / "data"),
        "data_loader.data_files": {"train": "corpus.txt"},
        "data_loader.args.validation_split": 0.02,
        "data_loader.args.batch_size": 32,
        "model.args.architecture.max_position_embeddings": 64,
        "tokenizer.args.min_frequency": 1,
        "trainer.save_dir": str(output),
    }
    return train(ROOT / "configs/masked_lm.json", SHARED | settings | changes, run_id=name).best


def fine_tune(start: Path, lr: float, seed: int, output: Path) -> Path:
    settings = {
        "name": "classifier",
        "seed": seed,
        "data_loader.args.data_dir": str(output / "data"),
        "optimizer.args.lr": lr,
        "trainer": {"epochs": 10, "monitor": "max val_accuracy", "save_dir": str(output), "verbosity": 0},
    }
    run_id = f"{start.parent.name}-{lr}-{seed}"
    return train(ROOT / "config.json", SHARED | settings, run_id=run_id, init=start).best


def is_right(checkpoints: list[Path], rows: Rows) -> np.ndarray:
    """[checkpoints, rows]"""
    texts, labels = zip(*rows, strict=True)
    predictions = [[row["prediction"] for row in load(path).predict(texts)] for path in checkpoints]
    return (np.array(predictions) == np.array(labels)).astype(float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.environ.get("FIRELIGHTER_DATA"))
    parser.add_argument("-o", "--output", type=Path, default="saved/pretraining")
    args = parser.parse_args()
    if not args.data:
        parser.error("give --data FOLDER")
    tune_process(n_gpu=1)  # as train.py does
    output = args.output.resolve()
    splits = write_data(args.data / "yelp-shen", output / "data")

    # A rate of 0 gives the same architecture and tokenizer, with random weights.
    starts: dict[str, dict[str, object]] = {
        "scratch": {"optimizer.args.lr": 0, "trainer.max_steps": 1},
        "pretrained": {"trainer.epochs": 4},
    }
    print("| Start | Learning rate | Test accuracy | Gain |\n| --- | --- | --- | --- |")
    results = {}
    for name, changes in starts.items():
        with contextlib.redirect_stdout(sys.stderr):
            start = pretrain(name, changes, output)
            runs = {lr: [fine_tune(start, lr, seed, output) for seed in SEEDS] for lr in RATES}
            validation = {lr: is_right(runs[lr], splits["valid"]).mean().item() for lr in RATES}
            print(f"{name}, validation accuracy by learning rate: {validation}")
        lr = max(validation, key=validation.__getitem__)
        results[name] = is_right(runs[lr], splits["test"])
        gain = mean_with_interval(results[name] - results["scratch"])
        print(f"| {name} | {lr} | {mean_with_interval(results[name])} | {gain} |", flush=True)


if __name__ == "__main__":
    sys.exit(run_script(main))
