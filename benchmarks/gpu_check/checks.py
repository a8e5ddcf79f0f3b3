"""Each check raises if it fails, and otherwise returns what it measured."""

import contextlib
import io
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

import export
import test
from benchmarks.gpu_check.workloads import (
    RECIPES,
    STEPS,
    TINY_BASE,
    installed,
    speed_configs,
    tiny_config,
    write_base,
    write_rows,
)
from predict import load
from train import train
from utils.run.checkpoint import load_checkpoint

STRATEGIES = ("ddp", "zero", "fsdp")
_PEERS = {"trainer_grouped": "accelerate", "trl_grouped": "trl"}  # with the package that each needs
_ROOT = Path(__file__).parents[2]
# The most that a run's weights may differ from the reference's, as a share of how far training has moved them.
_TOLERANCE = {"fp32": 0.01, "bf16": 0.3, "fp16": 0.3, "auto": 0.3}


class Checks:
    def __init__(self, folder: Path, n_gpu: int, deadline: float) -> None:
        self.folder = folder
        self.n_gpu = n_gpu
        self.deadline = deadline
        self.data = folder / "rows.jsonl"
        if not self.data.exists():
            write_rows(self.data, 120, vocabulary=50, longest=12)
            write_base(folder / "base", self.data, TINY_BASE)

    def train(self, name: str, run_id: str, changes: dict[str, object] | None = None) -> Path:
        config = tiny_config(name, self.data, self.folder) | {"n_gpu": self.n_gpu}
        with contextlib.redirect_stdout(io.StringIO()):
            return train(config, changes, run_id=run_id).folder

    def train_in_halves(self, name: str, run_id: str, changes: dict[str, object]) -> Path:
        folder = self.train(name, run_id, changes | {"trainer.max_steps": STEPS // 2})
        with contextlib.redirect_stdout(io.StringIO()):
            return train(changes={"trainer.max_steps": STEPS}, resume=folder).folder

    def _weights(self, name: str, run_id: str, step: int = STEPS) -> torch.Tensor:
        state = load_checkpoint(self.folder / name / run_id / f"checkpoint-step{step}.pth")["state_dict"]
        return torch.cat([tensor.flatten() for tensor in state.values() if tensor.is_floating_point()])

    def _compare(self, name: str, run_id: str, tolerance: float) -> float:
        """Against the CPU's run in float32."""
        reference = self._weights(name, "cpu")
        moved = (reference - self._weights(name, "cpu", step=1)).norm()
        difference = float((self._weights(name, run_id) - reference).norm() / moved)
        if not difference <= tolerance:
            raise AssertionError(f"{name}: the weights differ from the CPU's by {difference:.2g} of their change")
        return difference

    def recipe(self, name: str) -> str:
        self.train(name, "cpu", {"n_gpu": 0, "trainer.save_every": 1, "trainer.keep_checkpoints": None})
        folder = self.train(name, "whole")
        difference = self._compare(name, "whole", _TOLERANCE["fp32"])
        self.train_in_halves(name, "resumed", {})
        self._compare(name, "resumed", _TOLERANCE["fp32"])
        is_exact = torch.equal(self._weights(name, "resumed"), self._weights(name, "whole"))

        with contextlib.redirect_stdout(io.StringIO()) as scores:
            test.main(["-r", str(folder)])
        if json.loads(scores.getvalue())["loss"] is None:
            raise AssertionError("the test loss is not finite")
        load(folder).predict(RECIPES.get(name, RECIPES["chat"])[-1])
        export.main(["-r", str(folder), "-o", str(folder / "exported")])
        return f"{difference:.1g} from the CPU; resume is {'exact' if is_exact else 'NOT bit for bit'}"

    def precision(self, precision: str, names: list[str]) -> str:
        differences = []
        skipped = []
        for name in names:
            folder = self.train_in_halves(name, precision, {"trainer.precision": precision})
            scaler = load_checkpoint(folder / f"checkpoint-step{STEPS}.pth")["scaler"]
            if scaler.get("scale", 2**16) < 2**16:  # fp16 has skipped steps to lower its scale, and so lags behind
                skipped.append(name)
            else:
                differences.append(self._compare(name, precision, _TOLERANCE[precision]))
        if not differences:
            raise AssertionError("every run skipped steps for overflow")
        note = f"; not compared, as they skipped steps: {', '.join(skipped)}" if skipped else ""
        return f"at most {max(differences):.1g} from float32{note}"

    def data_parallel(self, precision: str) -> str:
        differences = []
        for name in RECIPES:
            self.train(name, f"dp_{precision}", {"n_gpu": -1, "trainer.precision": precision})
            differences.append(self._compare(name, f"dp_{precision}", _TOLERANCE[precision]))
        return f"at most {max(differences):.1g} from one device"

    def processes(self, names: list[str]) -> str:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        worker = ["-m", "benchmarks.gpu_check", "--worker", str(self.folder), *names]
        self._run_module(*torchrun, *worker, *self._cpu_flag())
        differences = [self._compare(name, strategy, _TOLERANCE["fp32"]) for name in names for strategy in STRATEGIES]
        return f"at most {max(differences):.1g} from one process"

    def work(self, names: list[str]) -> None:
        """What each of those processes does."""
        for name in names:
            for strategy in STRATEGIES:
                self.train_in_halves(name, strategy, {"trainer.strategy": strategy})

    def speed(self) -> str:
        steps = 20 if self.n_gpu else 2
        peers = [peer for peer, package in _PEERS.items() if installed(package)]
        configs = map(str, speed_configs(self.folder, steps, on_gpu=bool(self.n_gpu)))
        options = [f"--steps={steps}", "--repeats=1", *self._cpu_flag(), "--peers", *peers]
        return self._run_module("benchmarks.speed", *configs, *options).replace(f"{self.folder}/", "")

    def _cpu_flag(self) -> list[str]:
        return [] if self.n_gpu else ["--cpu"]

    def _run_module(self, *arguments: str) -> str:
        command = [sys.executable, "-m", *arguments]
        with subprocess.Popen(command, cwd=_ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                output, errors = process.communicate(timeout=max(1, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.terminate()  # on which torchrun ends its workers
                raise TimeoutError("the check's time ran out") from None
        if process.returncode:
            raise RuntimeError(errors[-2000:])
        return output
