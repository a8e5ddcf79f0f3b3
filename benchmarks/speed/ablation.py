"""What each fast path gains: python -m benchmarks.speed.ablation --data FOLDER classifier masked_lm distilgpt2 t5

Each batch is trained on with all of them, and with each one off in turn, so that a busy machine slows all alike.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch.nn.functional as F
from torch import nn

from benchmarks.speed import in_new_process
from benchmarks.speed.clock import WARM_UP
from benchmarks.speed.ours import make_trainer
from benchmarks.speed.workloads import add_arguments, full_config
from options.fast_paths import layers, onednn, passes
from parse_config import ConfigParser
from utils.errors import run_script
from utils.hardware.tuning import tune_process
from utils.types import JsonObject

_PATCHES: dict[str, contextlib.AbstractContextManager[object]] = {
    "no padding": patch.object(passes, "padding_free_output", lambda *_: None),
    "dropout": patch.object(layers, "dropout", F.dropout),
    "oneDNN": patch.object(onednn, "onednn_is_faster", lambda: False),
}
_LAYERS = ("Embedding", "Head", "_TanhGELU")


@contextlib.contextmanager
def _stock_layers(modules: list[nn.Module]) -> Iterator[None]:
    from transformers.activations import NewGELUActivation

    from options.fast_paths.linear_layers import Linear

    fast = type(modules[0])
    stock = {"_TanhGELU": NewGELUActivation, "Head": Linear}.get(fast.__name__, fast.__base__)
    for module in modules:
        module.__class__ = stock  # type: ignore[assignment]
    yield
    for module in modules:
        module.__class__ = fast


def ablate(settings: JsonObject, steps: int) -> str:
    with ConfigParser(settings) as config:
        tune_process(config["n_gpu"])
        trainer = make_trainer(config, steps)
        ours = [module for module in trainer.model.train().modules() if "fast_paths" in type(module).__module__]
        found = {name: [module for module in ours if type(module).__name__ == name] for name in _LAYERS}
        names = ["all", *_PATCHES, *(name for name in _LAYERS if found[name])]

        seconds: Counter[str] = Counter()
        for number, micro_batches in enumerate(trainer.data_loader.steps(1)):
            for name in names[number % len(names) :] + names[: number % len(names)]:
                with _stock_layers(found[name]) if name in found else _PATCHES.get(name, contextlib.nullcontext()):
                    started = time.perf_counter()
                    trainer.train_step(micro_batches)
                    seconds[name] += (time.perf_counter() - started) * (number >= WARM_UP)  # type: ignore[assignment]
    return ", ".join(f"{name} {seconds[name] / seconds['all'] - 1:+.1%}" for name in names[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    args = parser.parse_args()
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            found = in_new_process("ablation", "ablate", full_config(name, args, Path(folder)), args.steps or 10)
            print(f"{name}, a step's extra time without: {found}", flush=True)


if __name__ == "__main__":
    sys.exit(run_script(main))
