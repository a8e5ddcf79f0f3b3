"""Peak memory of LoRA, QLoRA and FSDP on a random Llama of a billion parameters, beside the estimate and TRL.

python -m benchmarks.large_models [CASE ...]

Each case is whole processes on the CPU, from loading to the last checkpoint. It takes 10 GB of disk. Linux only.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check.workloads import write_base, write_rows
from benchmarks.speed.workloads import ROOT
from utils.errors import RunError, run_script

# The shapes of TinyLlama 1.1B.
LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "vocab_size": 32000}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 4}
CASES = {
    "lora": [],
    "qlora": ["model.args.quantize=nf4"],
    "fsdp": ["trainer.strategy=fsdp"],
    "bf16": ["model.args.dtype=bfloat16"],
    "checkpointing": ["trainer.gradient_checkpointing=true"],
    "trl": [],
}
TRL = Path(__file__).parent / "speed/scripts/qlora_script.py"


def peak_of(*command: object) -> tuple[float, str]:
    """Return the most MiB that any of the command's processes had, and its output."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log, cwd=ROOT)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise RunError(output[-3000:])
    return usage.ru_maxrss / 1024, output


def torchrun() -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def measure(case: str, folder: Path, changes: list[str]) -> str:
    if case == "trl":
        return f"| trl | | {peak_of(TRL, folder / 'base', folder / 'rows.jsonl', folder / 'trl')[0]:,.0f} | |"
    settings = [f"model.args.name={folder / 'base'}", f"trainer.save_dir={folder}", "n_gpu=0", "trainer.max_steps=2"]
    settings += ["data_loader.args.input_column=text", "data_loader.args.target_column=target"]
    settings += ["data_loader.args.batch_size=2", "trainer.micro_batch_size=1", "data_loader.args.validation_split=2"]
    settings += ["model.args.generation.max_new_tokens=2", *CASES[case], *changes]
    command = ["train.py", "-c", "configs/chat.json", "--data", folder / "rows.jsonl"]
    training, output = peak_of(*torchrun() * (case == "fsdp"), *command, *(f"--set={each}" for each in settings))
    expected = re.search(r"Expected memory: ([\d.]+)", output)
    with tempfile.TemporaryDirectory(dir=folder) as exported:
        exporting, _ = peak_of("export.py", "-r", folder / "ckpt.pth", "-o", exported)
    return f"| {case} | {1024 * float(expected[1]) if expected else 0:,.0f} | {training:,.0f} | {exporting:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--words", type=int, default=40, help="the most in a prompt")
    parser.add_argument("--folder", type=Path, help="keep the model here for the next time")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--only-base", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only_base:
        write_base(args.folder / "base", args.folder / "rows.jsonl", LLAMA)
        return

    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        write_rows(folder / "rows.jsonl", 24, vocabulary=50, longest=args.words)
        if not (folder / "base").exists():  # in a process of its own, as a child starts with its parent's peak
            peak_of("-m", "benchmarks.large_models", "--only-base", "--folder", folder)
        print("| Case | Expected MiB | Training | Export |\n| --- | --- | --- | --- |")
        for case in args.cases:
            print(measure(case, folder, args.set), flush=True)


if __name__ == "__main__":
    sys.exit(run_script(main))
