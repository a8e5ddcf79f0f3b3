"""How predict.py's memory grows with its input, and what intervals add to test.py, with a very small model.

FILE is a CSV with a text and a label in each row, which are repeated. Linux only.
Run from the project's folder: python -m benchmarks.classification_scaling FILE
"""

import argparse
import csv
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from train import train

ARCHITECTURE = {
    "model_type": "bert",
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
}


def write_rows(source: Path, path: Path, count: int) -> Path:
    with source.open(newline="", encoding="utf-8") as file:
        _, *rows = csv.reader(file)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for number, row in enumerate(itertools.islice(itertools.cycle(rows), count)):
            writer.writerow([f"{number:07}", *row[:2]])
    return path


def measure(name: str, *command: object) -> None:
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed.")
    print(f"| {name} | {usage.ru_utime + usage.ru_stime:.1f} s | {usage.ru_maxrss / 1024:,.0f} MiB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    source = parser.parse_args().file
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small = write_rows(source, folder / "small.csv", 50_000)
        large = write_rows(source, folder / "large.csv", 500_000)
        changes = {
            "model.args": {"architecture": ARCHITECTURE},
            "tokenizer": {"type": "word"},
            "data_loader.data_files": {"train": str(write_rows(source, folder / "train.csv", 12_000))},
            "data_loader.args.validation_split": 0.1,
            "data_loader.args.eval_batch_size": 256,
            "trainer.max_steps": 20,
            "trainer.save_dir": scratch,
        }
        run = train("config.json", changes).folder

        print("| Command | Processor time | Peak memory |\n| --- | --- | --- |")
        test = ["test.py", "-r", run, "--data", small]
        measure("test.py, 50,000 rows, no intervals", *test, "--resamples", 0)
        measure("test.py, 50,000 rows", *test)
        for name, data in {"50,000": small, "500,000": large}.items():
            predict = ["predict.py", "-r", run, "--data", data, "--top-k", 3, "-o", folder / "out.csv"]
            measure(f"predict.py, {name} rows", *predict)


if __name__ == "__main__":
    main()
