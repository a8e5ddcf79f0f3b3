"""Time whole commands, from Python's start to its exit, beside scripts that do the same with transformers.

python -m benchmarks.speed.commands --data FOLDER train classify generate

FOLDER holds banking77/ and shakespeare/. The peers' scripts are in benchmarks/speed/scripts/. Linux and macOS only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

from benchmarks.speed.workloads import MINILM, ROOT
from options.fast_paths.onednn import onednn_is_faster
from options.fast_paths.tuning import KERNEL_CACHES
from utils.errors import RunError, run_script

SCRIPTS = Path(__file__).parent / "scripts"
GENERATED_ROWS = 500

# What utils/hardware/tuning.py does for our own scripts. A tuned peer gets it too.
TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), **KERNEL_CACHES}
if onednn_is_faster():
    TUNING["USE_ONEDNN"] = "1"  # which the peers' scripts read

Command = Sequence[object]  # what follows "python"


@dataclass
class Measurement:
    seconds: float
    peak_mib: float


def run(command: Command, folder: Path, tuned: bool = False) -> Measurement:
    """Each run has an empty cache, so that it reads and tokenizes its data anew."""
    with tempfile.TemporaryDirectory() as cache, (folder / "output.log").open("w+") as log:
        environment = os.environ | {"FIRELIGHTER_CACHE": cache}
        if tuned:
            environment |= TUNING
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log, env=environment)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise RunError(f"{command[0]} failed:\n{log.read()[-2000:]}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Measurement(seconds, usage.ru_maxrss / unit)


def training(config: str, data: Path, folder: Path, *changes: str) -> Command:
    settings = [f"data_loader.args.data_dir={data}", f"trainer.save_dir={folder}", "trainer.precision=fp32", *changes]
    return [ROOT / "train.py", "-c", ROOT / "configs" / config, *(f"--set={setting}" for setting in settings)]


def train(data: Path, folder: Path, _: Sequence[int]) -> dict[str, Command]:
    """One epoch of banking77, with validation and a checkpoint."""
    script = [SCRIPTS / "trainer_script.py", MINILM, data / "banking77/train.csv", folder / "peer"]
    return {
        "firelighter": training("banking77.json", data / "banking77", folder, "trainer.epochs=1"),
        "Trainer, grouped": script,
        "Trainer, tuned": script,
    }


def classify(data: Path, folder: Path, batch_sizes: Sequence[int]) -> dict[str, Command]:
    """The 10,003 rows of banking77's training file."""
    run(training("banking77.json", data / "banking77", folder, "trainer.max_steps=30"), folder)
    return predicting("pipeline", data / "banking77/train.csv", folder, batch_sizes)


def generate(data: Path, folder: Path, batch_sizes: Sequence[int]) -> dict[str, Command]:
    """Greedily, with a t5-small that has had just enough training to end its sentences."""
    changes = ["trainer.max_steps=10", "model.args.generation={}", "trainer.eval_at_start=false", "metrics=[]"]
    run(training("shakespeare.json", data / "shakespeare", folder, *changes), folder)
    lines = (data / "shakespeare/test.modern.nltktok").read_text(encoding="utf-8").splitlines(keepends=True)
    (folder / "inputs.txt").write_text("".join(lines[:GENERATED_ROWS]), encoding="utf-8")
    return predicting("generate", folder / "inputs.txt", folder, batch_sizes)


def predicting(peer: str, inputs: Path, folder: Path, batch_sizes: Sequence[int]) -> dict[str, Command]:
    """The peer gets the export of the run in `folder`, and the batch size at which it is fastest.

    When tuned, it also sorts its inputs by length.
    """
    checkpoint = folder / "best.pth"
    run([ROOT / "export.py", "-r", checkpoint, "-o", folder / "exported"], folder)
    script = [SCRIPTS / f"{peer}_script.py", folder / "exported", inputs, folder / "peer.jsonl"]
    commands: dict[str, Command] = {
        "firelighter": [ROOT / "predict.py", "-r", checkpoint, "--data", inputs, "-o", folder / "ours.jsonl"]
    }
    for name, order in [(peer, "file"), (f"{peer}, tuned", "length")]:
        best = batch_sizes[0]
        if len(batch_sizes) > 1:
            seconds = {size: run([*script, size, order], folder, "tuned" in name).seconds for size in batch_sizes}
            print(f"{name}, seconds by batch size: {seconds}", file=sys.stderr)
            best = min(seconds, key=seconds.__getitem__)
        commands[f"{name}, batch {best}"] = [*script, best, order]
    return commands


def agreement(folder: Path) -> float:
    """The share of rows with the same prediction from both."""
    ours, peer = ((folder / name).read_text(encoding="utf-8").splitlines() for name in ("ours.jsonl", "peer.jsonl"))
    pairs = zip(map(json.loads, ours), map(json.loads, peer), strict=True)
    return mean(one["prediction"] == other["prediction"] for one, other in pairs)


TASKS = {"train": train, "classify": classify, "generate": generate}


def report(task: str, args: argparse.Namespace, folder: Path) -> None:
    commands = TASKS[task](args.data.resolve(), folder, args.batch_sizes)
    results: dict[str, list[Measurement]] = {name: [] for name in commands}
    for _ in range(args.repeats):
        for name, command in commands.items():
            results[name].append(run(command, folder, tuned="tuned" in name))
            print(f"{task}, {name}: {results[name][-1].seconds:.1f} s", file=sys.stderr)
    if task != "train":
        print(f"{task}: {agreement(folder):.2%} of the predictions are the same", file=sys.stderr)

    ours = median(result.seconds for result in results["firelighter"])
    for name, found in results.items():
        seconds = [result.seconds for result in found]
        timing = f"{median(seconds):.1f} ({min(seconds):.1f}–{max(seconds):.1f})"
        memory = median(result.peak_mib for result in found)
        print(f"| {task} | {name} | {timing} | {median(seconds) / ours:.2f}× | {memory:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=list(TASKS))
    parser.add_argument("--data", type=Path, default=os.environ.get("FIRELIGHTER_DATA"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64, 128], help="to try for a peer")
    args = parser.parse_args()
    if not args.data or args.repeats < 1:
        parser.error("give --data FOLDER, and --repeats of at least 1")
    print("| Task | Command | Seconds (range) | Firelighter is | Peak MiB |")
    print("| --- | --- | --- | --- | --- |")
    for task in args.tasks:
        with tempfile.TemporaryDirectory() as folder:
            report(task, args, Path(folder))


if __name__ == "__main__":
    sys.exit(run_script(main))
