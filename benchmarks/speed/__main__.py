"""Train the same model on the same examples with each trainer in turn, and print the medians as a table."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.speed import in_new_process
from benchmarks.speed.workloads import OPTIMIZER, STEPS, add_arguments, full_config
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
    peers = [peer for peer in args.peers if (peer in CHAT_TRAINERS) == (job["kind"] == "chat")]
    calls |= {peer: ("trl_peer", "run", job, OPTIMIZER, peer) for peer in CHAT_TRAINERS}
    padded = len({len(row["input_ids"]) for row in job["rows"]}) > 2  # packed blocks, and a last short one
    runs: dict[str, list[dict[str, float]]] = {
        trainer: [] for trainer in ["firelighter", *peers] if padded or trainer != "trainer_grouped"
    }
    for _ in range(args.repeats):
        for trainer, results in runs.items():
            results.append(in_new_process(*calls[trainer]))
            print(f"{name}, {trainer}: {job['tokens'] / results[-1]['seconds']:,.0f} tokens/s", file=sys.stderr)
    speeds = {trainer: [job["tokens"] / run["seconds"] for run in results] for trainer, results in runs.items()}
    matmul = median(run["matmul"] for run in runs["firelighter"])
    print(f"{name}: {job['device']}, {job['precision']}, matrix multiply {matmul / 1e9:,.0f} GFLOP/s", file=sys.stderr)
    return [
        f"| {name} | {trainer} | {median(found):,.0f} ({min(found):,.0f}–{max(found):,.0f}) "
        f"| {median(speeds['firelighter']) / median(found):.2f}× "
        f"| {median(run['memory'] for run in runs[trainer]) / 2**20:,.0f} "
        f"| {median(found) * job['flops_per_token'] / matmul:.0%} |"
        for trainer, found in speeds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    peers = TRAINERS[1:] + CHAT_TRAINERS
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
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
            print(*measure(name, args, Path(folder)), sep="\n", flush=True)


if __name__ == "__main__":
    sys.exit(run_script(main))
