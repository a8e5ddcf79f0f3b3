"""Train a teacher and its students, and print each one's score, size and prediction speed.

python -m benchmarks.distillation banking77 shakespeare --data FOLDER -o saved/distillation

FOLDER holds banking77/ and shakespeare/. Given again, the command goes on from where it stopped.
"""

import argparse
import contextlib
import csv
import os
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

import test
from options.statistics.scores import Scores
from options.statistics.summaries import bootstrap_interval
from predict import load
from train import train
from utils.errors import run_script
from utils.hardware.tuning import tune_process
from utils.types import JsonObject

CONFIGS = Path(__file__).parents[1] / "configs"
LABELS_A_CLASS = 10


@dataclass
class Study:
    config: Path
    score: str
    test_inputs: Path
    shared: JsonObject  # changes to the config, for every run
    runs: dict[str, JsonObject]  # each run's own. The first is the teacher, and the second the student alone.


def split_banking77(source: Path, folder: Path) -> None:
    """Ten rows of each class to train on and five to validate on. The other rows lose their labels."""
    with source.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    splits: dict[str, list[list[str]]] = {
        "train": [["text", "category"]],
        "valid": [["text", "category"]],
        "unlabelled": [["text"]],
    }
    seen = Counter[str]()
    for row in rows:
        seen[row["category"]] += 1
        if seen[row["category"]] <= LABELS_A_CLASS:
            splits["train"].append([row["text"], row["category"]])
        elif seen[row["category"]] <= LABELS_A_CLASS + 5:
            splits["valid"].append([row["text"], row["category"]])
        else:
            splits["unlabelled"].append([row["text"]])
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in splits.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(lines)


def banking77(data: Path, output: Path) -> Study:
    folder = output / "banking77_data"
    split_banking77(data / "train.csv", folder)
    files = {"train": "train.csv", "valid": "valid.csv", "test": str(data / "test.csv")}
    shared = {
        "data_loader.args.data_dir": str(folder),
        "data_loader.args.sha256": None,
        "data_loader.args.validation_split": 0,
        "data_loader.args.score_trained_rows": True,  # the whole test set, as published
        "data_loader.data_files": files,
    }
    student = {"model.args.keep_layers": [0], "optimizer.args.lr": 1e-3, "trainer.epochs": 30}
    teacher = {"checkpoint": str(output / "banking77/teacher")}
    unlabelled = {"data_loader.data_files.unlabelled": "unlabelled.csv", "trainer.epochs": 6}
    runs: dict[str, JsonObject] = {
        "teacher": {"trainer.epochs": 15},
        "alone": student,
        "soft_labels": student | {"trainer.teacher": teacher},
        "unlabelled": student | unlabelled | {"trainer.teacher": teacher | {"weight": 0.9}},
    }
    return Study(CONFIGS / "banking77.json", "accuracy", data / "test.csv", shared, runs)


def shakespeare(data: Path, output: Path) -> Study:
    shared: JsonObject = {
        "data_loader.args.data_dir": str(data),
        "data_loader.args.score_trained_rows": True,
        "model.args.generation": {},
        "trainer.epochs": None,
        "trainer.eval_at_start": False,
        "trainer.monitor": "max val_bleu",
    }
    student = {
        "model.args.keep_layers": {"decoder": [0, 5]},
        "data_loader.args.train_size": 3072,
        "trainer.max_steps": 192,
    }
    teacher = {"checkpoint": str(output / "shakespeare/teacher"), "temperature": 1}
    runs: dict[str, JsonObject] = {
        "teacher": {"trainer.max_steps": 360},
        "alone": student,
        "token_level": student | {"trainer.teacher": teacher},
        "pseudo_targets": student | {"trainer.teacher": teacher | {"pseudo_targets": True}},
        "joint": student | {"trainer.teacher": teacher | {"pseudo_targets": True, "joint": True}},
    }
    return Study(CONFIGS / "shakespeare.json", "bleu", data / "test.modern.nltktok", shared, runs)


STUDIES = {"banking77": banking77, "shakespeare": shakespeare}


def train_and_test(study: Study, name: str, folder: Path) -> Scores:
    if not (folder / "test/tested.json").exists():
        changes = study.shared | study.runs[name] | {"trainer.save_dir": str(folder.parents[1])}
        with contextlib.redirect_stdout(sys.stderr):
            train(study.config, changes, run_id=name)
            test.main(["-r", str(folder)])
    return Scores.read(folder / "test")


def size_and_speed(folder: Path, inputs: Path, repeats: int) -> tuple[int, float]:
    """Parameters, and rows a second from a file to predictions, once the model is loaded."""
    predictor = load(folder)
    speeds = []
    for _ in range(repeats):
        started = time.perf_counter()
        rows = predictor.predict_file(inputs)
        speeds.append(len(rows) / (time.perf_counter() - started))
    return sum(parameter.numel() for parameter in predictor.model.parameters()), median(speeds)


def with_interval(value: float, resamples: np.ndarray) -> str:
    low, high = bootstrap_interval(value, resamples) or (np.nan, np.nan)
    return f"{value:.3f} ({low:.3f} to {high:.3f})"


def report(study: Study, folder: Path, repeats: int) -> None:
    results = {name: train_and_test(study, name, folder / name) for name in study.runs}
    score = {name: result.values[study.score] for name, result in results.items()}
    resamples = {name: np.array(result.resamples[study.score]) for name, result in results.items()}

    print(f"| {folder.name} | {study.score} | Gain over the student alone | Gap closed | Parameters | Rows/s |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in study.runs:
        gain = score[name] - score["alone"]
        size, speed = size_and_speed(folder / name, study.test_inputs, repeats)
        cells = [
            name,
            with_interval(score[name], resamples[name]),
            with_interval(gain, resamples[name] - resamples["alone"]),  # paired, as all have the same resamples
            f"{gain / (score['teacher'] - score['alone']):.0%}",
            f"{size:,}",
            f"{speed:,.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=list(STUDIES))
    parser.add_argument("--data", type=Path, default=os.environ.get("FIRELIGHTER_DATA"))
    parser.add_argument("-o", "--output", type=Path, default="saved/distillation")
    parser.add_argument("--repeats", type=int, default=3, help="of the timed predictions")
    args = parser.parse_args()
    if not args.data or args.repeats < 1:
        parser.error("give --data FOLDER, and --repeats of at least 1")
    tune_process(n_gpu=1)  # as train.py does
    output = args.output.resolve()
    for name in args.studies:
        report(STUDIES[name](args.data.resolve() / name, output), output / name, args.repeats)


if __name__ == "__main__":
    sys.exit(run_script(main))
