"""Run every recipe, precision and kind of parallelism on this machine's GPUs, and write a report to send us."""

import argparse
import functools
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu_check.checks import STRATEGIES, Checks
from benchmarks.gpu_check.workloads import ADAPTERS, RECIPES, installed
from utils.errors import one_line
from utils.hardware.devices import best_precision, prepare_device

SECONDS = 450  # after which no more is started


def plan(checks: Checks, device: torch.device) -> dict[str, Callable[[], str] | str]:
    """Each step by its title, or why it cannot run here."""
    steps: dict[str, Callable[[], str] | str] = {name: functools.partial(checks.recipe, name) for name in RECIPES}
    for name, (packages, _) in ADAPTERS.items():
        steps[name] = functools.partial(checks.recipe, name) if installed(*packages) else f"it needs {packages[-1]}"
    # A CPU only shows that the check itself works, for which one recipe is enough.
    names = list(RECIPES)[:1] if device.type == "cpu" else list(RECIPES)
    names += ["lora"] if installed("peft") else []
    for precision in ("auto", "bf16", "fp16"):
        steps[precision] = functools.partial(checks.precision, precision, names)
    if device.type == "cuda" and best_precision(device) != "bf16":
        steps["bf16"] = "this GPU has no bf16"

    has_several = device.type == "cuda" and torch.cuda.device_count() > 1
    for precision in {"fp32", best_precision(device)} - {"fp16"}:
        run = functools.partial(checks.data_parallel, precision)
        steps[f"DataParallel, {precision}"] = run if has_several else "it needs two GPUs"
    title = f"{', '.join(STRATEGIES)} over {'gloo' if device.type == 'cpu' else 'NCCL'}"
    steps[title] = "it needs two GPUs"
    if has_several or device.type == "cpu":
        steps[title] = functools.partial(checks.processes, names)
    steps["speed"] = checks.speed
    return steps


def machine(device: torch.device) -> str:
    hardware = device.type
    if device.type == "cuda":
        hardware = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    software = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {version('transformers')}"
    return f"{hardware}; {platform.system()}; {software}"


def run_steps(checks: Checks, device: torch.device) -> tuple[str, bool]:
    """The report, and whether all that can run here has passed."""
    lines = ["# GPU check", "", machine(device), "", "| Step | Result | Seconds |", "| --- | --- | --- |"]
    details = []
    passed = True
    for title, step in plan(checks, device).items():
        started = time.monotonic()
        if isinstance(step, str):
            result = f"skipped: {step}"
        elif started > checks.deadline:
            result = "FAILED: no time was left"
            passed = False
        else:
            try:
                result = f"passed: {step()}"
            except Exception as error:  # the other steps are still worth knowing about
                result = f"FAILED: {one_line(error, 150)}"
                details += ["", f"## {title}", "", "```text", traceback.format_exc(limit=-5), "```"]
                passed = False
        if "\n" in result:  # the benchmark's table
            details += ["", f"## {title}", "", result.removeprefix("passed: ")]
            result = "passed: see below"
        lines.append(f"| {title} | {result} | {time.monotonic() - started:.0f} |")
        print(lines[-1], flush=True)
    return "\n".join([*lines, *details, ""]), passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the same steps on the CPU")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)  # a folder, and recipes
    args = parser.parse_args()
    n_gpu = 0 if args.cpu else 1
    deadline = time.monotonic() + SECONDS
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.worker:
        Checks(Path(args.worker[0]), n_gpu, deadline).work(args.worker[1:])
        return 0

    device, _ = prepare_device(n_gpu)
    if n_gpu and device.type == "cpu":
        print("There is no GPU to check. For the same steps on the CPU: python -m benchmarks.gpu_check --cpu")
        return 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FIRELIGHTER_CACHE"] = f"{folder}/cache"
        report, passed = run_steps(Checks(Path(folder), n_gpu, deadline), device)
    args.output.write_text(report.replace(str(Path.home()), "~"), encoding="utf-8")
    print(f"{'Everything passed' if passed else 'Something failed'}. The report is {args.output}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
