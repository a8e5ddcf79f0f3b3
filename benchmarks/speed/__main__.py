"""Train the same model on the same examples with each trainer in turn, and print the medians as a table."""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.speed import in_new_process
from benchmarks.speed.workloads import OPTIMIZER, STEPS, WITH_OWN_PEERS, add_arguments, full_config
from utils.errors import run_script

TRAINERS = ["firelighter", "trainer", "trainer_grouped", "trainer_tuned", "lightning"]
CHAT_TRAINERS = ["trl", "trl_grouped", "trl_packed", "trl_accumulating", "trl_tuned"]


def measure(name: str, args: argparse.Namespace, folder: Path) -> list[str]:
    config = full_config(name, args, folder)
    job = in_new_process("ours", "prepare", config, args.steps or STEPS.get(name, 20), folder / "model")
    calls = {
        "firelighter": ("ours", "run", config, job["steps"]),
        "trainer": ("peers", "run_trainer", job, OPTIMIZER, False),
        "trainer_grouped": ("peers", "run_trainer", job, OPTIMIZER, True),
        "trainer_tuned": ("peers", "run_trainer", job, OPTIMIZER, True, True),
        "lightning": ("peers", "run_lightning", job, OPTIMIZER),
    }
    peers = [
        peer
        for peer in args.peers or TRAINERS[1:] + CHAT_TRAINERS
        if (peer in CHAT_TRAINERS) == (job["kind"] == "chat")
    ]
    calls |= {peer: ("trl_peer", "run", job, OPTIMIZER, peer) for peer in CHAT_TRAINERS}
    padded = len({len(row["input_ids"]) for row in job["rows"]}) > 2  # packed blocks, and a last short one
    runs: dict[str, list[dict[str, float]]] = {
        trainer: [] for trainer in ["firelighter", *peers] if padded or trainer != "trainer_grouped"
    }
    for _ in range(args.repeats):
        for trainer, results in runs.items():
            results.append({"tokens": job["tokens"]} | in_new_process(*calls[trainer]))
            print(f"{name}, {trainer}: {job['tokens'] / results[-1]['seconds']:,.0f} tokens/s", file=sys.stderr)
    matmul = median(run["matmul"] for run in runs["firelighter"])
    print(f"{name}: {job['device']}, {job['precision']}, matrix multiply {matmul / 1e9:,.0f} GFLOP/s", file=sys.stderr)
    return table_rows(name, runs, matmul / job["flops_per_token"])


def measure_with_own_peers(name: str, args: argparse.Namespace, folder: Path) -> list[str]:
    module = f"own_peers.{name}"
    job = in_new_process(module, "prepare", args, folder)
    trainers = importlib.import_module(f"benchmarks.speed.{module}").TRAINERS
    runs: dict[str, list[dict[str, float]]] = {
        trainer: [] for trainer in trainers if trainer in ["firelighter", *(args.peers or trainers)]
    }
    for _ in range(args.repeats):
        for trainer, results in runs.items():
            run = {"tokens": job["tokens"]} | in_new_process(module, "run", job, trainer)
            results.append(run)
            print(f"{name}, {trainer}: {run['tokens'] / run['seconds']:,.0f} tokens/s", file=sys.stderr)
    return table_rows(name, runs, None)


def table_rows(name: str, runs: dict[str, list[dict[str, float]]], most_tokens: float | None) -> list[str]:
    """`most_tokens` is how many a second there would be if the device did nothing but multiply matrices."""
    speeds = {trainer: [run["tokens"] / run["seconds"] for run in results] for trainer, results in runs.items()}
    return [
        f"| {name} | {trainer} | {median(found):,.0f} ({min(found):,.0f}–{max(found):,.0f}) "
        f"| {median(speeds['firelighter']) / median(found):.2f}× "
        f"| {median(run['memory'] for run in runs[trainer]) / 2**20:,.0f} "
        f"| {f'{median(found) / most_tokens:.0%}' if most_tokens else ''} |"
        for trainer, found in speeds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--peers", nargs="*", help="by default, all that the workload has")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.repeats < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--repeats and --steps must be at least 1")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # one device each
    if any(change.startswith(("optimizer", "lr_scheduler", "trainer.max_grad_norm")) for change in args.set):
        parser.error("every trainer has the same optimizer, schedule and clipping, which --set cannot change")
    if args.set:
        print(
            f"With {' '.join(args.set)}. Only the model, the data, the batch size and the precision reach the peers.\n"
        )
    print("| Workload | Trainer | Tokens/s (range) | Firelighter is | Peak MiB | Matrix-multiply share |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            rows = (measure_with_own_peers if name in WITH_OWN_PEERS else measure)(name, args, Path(folder))
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    sys.exit(run_script(main))
