"""Does grouping by length cost quality? Trains a config with and without it, on several seeds.

python -m benchmarks.speed.grouping CONFIG [--seeds N] [--set KEY=VALUE]...
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

import train
from utils.errors import run_script


def final_scores(config: str, changes: list[str]) -> dict[str, float]:
    """On validation data after the last step, as choosing the best step would hide a difference."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        changes = [*changes, f"trainer.save_dir={folder}", "trainer.monitor=off", "trainer.verbosity=0"]
        train.main(["-c", config, *(f"--set={change}" for change in changes)])
        last = json.loads(next(Path(folder).rglob("metrics.jsonl")).read_text().splitlines()[-1])
    print(changes, last, file=sys.stderr, flush=True)
    return {name: value for name, value in last.items() if name.startswith("val_")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("--seeds must be at least 2, to show the noise")
    pairs = [
        [
            final_scores(args.config, [*args.set, f"seed={seed}", f"data_loader.args.group_by_length={grouped}"])
            for grouped in ("true", "false")
        ]
        for seed in range(args.seeds)
    ]
    print("| Score | Grouped | Random | Difference |\n| --- | --- | --- | --- |")
    for name in pairs[0][0]:
        rows = [(grouped[name], random[name], grouped[name] - random[name]) for grouped, random in pairs]
        cells = (f"{mean(column):.3f} ± {stdev(column):.3f}" for column in zip(*rows, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    sys.exit(run_script(main))
