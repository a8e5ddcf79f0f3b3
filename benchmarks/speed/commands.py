"""Time whole commands, from Python's start to its exit, beside scripts that do the same with transformers.

python -m benchmarks.speed.commands --data FOLDER train classify generate chat

FOLDER holds banking77/, shakespeare/ and taskmaster4/.
With --folder, the models are kept for the next time.
The peers' scripts are in benchmarks/speed/scripts/. Linux and macOS only.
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
        "Trainer, tuned": script,
    }


def prepare(command: Command, folder: Path, *export_flags: str) -> None:
    """Train and export, unless the folder has that already."""
    if not (folder / "exported").exists():
        run(command, folder)
        run([ROOT / "export.py", "-r", folder / "best.pth", "-o", folder / "exported", *export_flags], folder)


def classify(data: Path, folder: Path, batch_sizes: Sequence[int]) -> dict[str, Command]:
    """The 10,003 rows of banking77's training file."""
    prepare(training("banking77.json", data / "banking77", folder, "trainer.epochs=1"), folder, "--onnx", "--int8")
    inputs = data / "banking77/train.csv"
    int8 = [ROOT / "predict.py", "-r", folder / "exported", "--data", inputs, "-o", folder / "int8.jsonl"]
    return predicting("pipeline", inputs, folder, batch_sizes) | {"firelighter, int8": int8}


def one_text(data: Path, folder: Path, _: Sequence[int]) -> dict[str, Command]:
    """With that classifier, and with the code in its card."""
    prepare(training("banking77.json", data / "banking77", folder, "trainer.epochs=1"), folder, "--onnx", "--int8")
    (folder / "one.csv").write_text("text\nWhere is my card?\n")
    card = (folder / "exported/README.md").read_text(encoding="utf-8").rpartition("```python")[2].partition("```")[0]
    code = f"import os; os.chdir({str(folder)!r})\n{card}\nprint(logits('Where is my card?').argmax())"
    return predicting("pipeline", folder / "one.csv", folder, [1]) | {"the card's ONNX code": ["-c", code]}


def generate(data: Path, folder: Path, batch_sizes: Sequence[int]) -> dict[str, Command]:
    """Greedily, with a t5-small that has had just enough training to end its sentences."""
    changes = ["trainer.max_steps=10", "model.args.generation={}", "trainer.eval_at_start=false", "metrics=[]"]
    prepare(training("shakespeare.json", data / "shakespeare", folder, *changes), folder)
    lines = (data / "shakespeare/test.modern.nltktok").read_text(encoding="utf-8").splitlines(keepends=True)
    (folder / "inputs.txt").write_text("".join(lines[:GENERATED_ROWS]), encoding="utf-8")
    return predicting("generate", folder / "inputs.txt", folder, batch_sizes)


def chat(data: Path, folder: Path, batch_sizes: Sequence[int]) -> dict[str, Command]:
    """Replies of up to 64 tokens to the first turns of Taskmaster-4, from SmolLM2-135M with LoRA."""
    changes = ["trainer.max_steps=10", "trainer.monitor=off", "data_loader.data_files.valid=null"]
    changes += ["model.args.generation.max_new_tokens=64"]
    prepare(training("chat.json", data / "taskmaster4", folder, *changes), folder)
    rows = (data / "taskmaster4/train.jsonl").read_text(encoding="utf-8").splitlines()[-GENERATED_ROWS:]
    turns = (next(turn for turn in json.loads(row)["messages"] if turn["role"] == "user") for row in rows)
    (folder / "inputs.txt").write_text("".join(" ".join(turn["content"].split()) + "\n" for turn in turns), "utf-8")
    return predicting("generate", folder / "inputs.txt", folder, batch_sizes)


def predicting(peer: str, inputs: Path, folder: Path, batch_sizes: Sequence[int]) -> dict[str, Command]:
    """The peer gets the export of the run in `folder`, sorts its inputs by length, and has its best batch size."""
    script = [SCRIPTS / f"{peer}_script.py", folder / "exported", inputs, folder / "peer.jsonl"]
    best = batch_sizes[0]
    if len(batch_sizes) > 1:
        trials = {size: run([*script, size], folder, tuned=True) for size in batch_sizes}
        print(f"{peer}, by batch size: {trials}", file=sys.stderr)
        best = min(trials, key=lambda size: trials[size].seconds)
    return {
        "firelighter": [ROOT / "predict.py", "-r", folder / "best.pth", "--data", inputs, "-o", folder / "ours.jsonl"],
        f"{peer}, tuned, batch {best}": [*script, best],
    }


def agreement(folder: Path) -> float:
    """The share of rows with the same prediction from both."""
    ours, peer = ((folder / name).read_text(encoding="utf-8").splitlines() for name in ("ours.jsonl", "peer.jsonl"))
    pairs = zip(map(json.loads, ours), map(json.loads, peer), strict=True)
    return mean(one["prediction"] == other["prediction"] for one, other in pairs)


TASKS = {"train": train, "classify": classify, "one_text": one_text, "generate": generate, "chat": chat}


def report(task: str, args: argparse.Namespace, folder: Path) -> None:
    commands = TASKS[task](args.data.resolve(), folder, args.batch_sizes)
    results: dict[str, list[Measurement]] = {name: [] for name in commands}
    for _ in range(args.repeats):
        for name, command in commands.items():
            results[name].append(run(command, folder, tuned="tuned" in name))
            print(f"{task}, {name}: {results[name][-1].seconds:.1f} s", file=sys.stderr)
    if task != "train":
        print(f"{task}: {agreement(folder):.2%} of the predictions are the same", file=sys.stderr)

    peer = median(result.seconds for name, found in results.items() if "tuned" in name for result in found)
    for name, found in results.items():
        seconds = [result.seconds for result in found]
        timing = f"{median(seconds):.1f} ({min(seconds):.1f}–{max(seconds):.1f})"
        memory = median(result.peak_mib for result in found)
        print(f"| {task} | {name} | {timing} | {peer / median(seconds):.2f}× | {memory:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=list(TASKS))
    parser.add_argument("--data", type=Path, default=os.environ.get("FIRELIGHTER_DATA"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64, 128], help="to try for a peer")
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    if not args.data or args.repeats < 1:
        parser.error("give --data FOLDER, and --repeats of at least 1")
    print("| Task | Command | Seconds (range) | Against the peer | Peak MiB |")
    print("| --- | --- | --- | --- | --- |")
    for task in args.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (args.folder or Path(scratch)).resolve() / task.replace("one_text", "classify")
            folder.mkdir(parents=True, exist_ok=True)
            report(task, args, folder)


if __name__ == "__main__":
    sys.exit(run_script(main))
