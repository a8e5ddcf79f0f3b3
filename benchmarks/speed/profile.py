"""Where the time of a step goes, by stage: python -m benchmarks.speed.profile [--operators]"""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch

import trainer.trainer as loop
from benchmarks.speed import in_new_process
from benchmarks.speed.clock import WARM_UP, now, time_steps
from benchmarks.speed.ours import make_trainer
from benchmarks.speed.workloads import STEPS, add_arguments, full_config
from parse_config import ConfigParser
from utils.errors import run_script
from utils.hardware.tuning import tune_process
from utils.types import JsonObject


def profile(settings: JsonObject, steps: int, operators: bool) -> str:
    spent: Counter[str] = Counter()
    with ConfigParser(settings) as config, contextlib.ExitStack() as stack:
        tune_process(config["n_gpu"])  # as train.py does
        trainer = make_trainer(config, steps)

        def timed(stage: str, function: Callable[..., object]) -> Callable[..., object]:
            def call(*args: object, **kwargs: object) -> object:
                started = now(trainer.device)
                try:
                    return function(*args, **kwargs)
                finally:
                    spent[stage] += (now(trainer.device) - started) * (trainer.state.step >= WARM_UP)  # type: ignore[assignment]

            return call

        stages = [
            ("forward", trainer, "compute_loss"),
            ("backward", torch.Tensor, "backward"),
            ("clipping", loop, "clip_gradients"),
            ("optimizer", trainer.scaler, "step"),
        ]
        for stage, owner, name in stages:
            stack.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        profiler = None
        if operators:  # of the timed steps alone
            schedule = torch.profiler.schedule(wait=WARM_UP - 1, warmup=1, active=steps)
            profiler = stack.enter_context(torch.profiler.profile(schedule=schedule))
            stack.enter_context(trainer.optimizer.register_step_post_hook(lambda *_: profiler.step()))
        total = time_steps(trainer.train, steps, trainer.device)["seconds"]
    if profiler:  # whose own work would count as the optimizer's
        key = "self_cpu_time_total" if trainer.device.type == "cpu" else "self_device_time_total"
        times = Counter({event.key: getattr(event, key) for event in profiler.key_averages()})
        return "".join(f"\n  {time / times.total():6.1%}  {name}" for name, time in times.most_common(15))
    shares = {**spent, "loading and bookkeeping": total - sum(spent.values())}
    return f"{1000 * total / steps:.0f} ms a step: " + ", ".join(f"{k} {v / total:.1%}" for k, v in shares.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--operators", action="store_true", help="list torch's operators in place of the stages")
    args = parser.parse_args()
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            config, steps = full_config(name, args, Path(folder)), args.steps or STEPS.get(name, 20)
            print(f"{name}: {in_new_process('profile', 'profile', config, steps, args.operators)}", flush=True)


if __name__ == "__main__":
    sys.exit(run_script(main))
