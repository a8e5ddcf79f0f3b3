"""Greedy filling of a run's test sentences on one CPU thread: in batches, against one sentence at a time.

Run from the project's folder: python -m benchmarks.infilling_speed -r RUN
"""

import argparse
import statistics
import sys
import time

import torch

import data_loader as module_data
import model as module_model
from base.evaluation import Evaluator
from base.inference import Inference
from parse_config import ConfigParser
from utils.errors import UserError, run_script
from utils.files import to_json
from utils.hardware.devices import autocast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--resume", required=True, help="a checkpoint or run folder")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.device("cpu")
    with ConfigParser(None, args.resume, {"model.args.decoding": "greedy"}, training=False) as config:
        if (loader := config.init_test_loader(module_data)) is None:
            raise UserError("The run has no test data.")
        loader, model = loader.for_evaluation(), Inference(config, module_model, device).model

    sizes = {"batched": args.batch_size, "single": 1}
    times: dict[str, list[tuple[float, float]]] = {mode: [] for mode in sizes}
    filled = {}
    for _ in range(args.rounds):
        for mode, size in sizes.items():  # in turn, so that other work on the machine falls on both
            loader.eval_batch_size = size
            cpu, wall = time.process_time(), time.perf_counter()
            filled[mode] = Evaluator(model, loader, device, autocast(device, "fp32"), predict=True).run().predictions
            times[mode].append((time.process_time() - cpu, time.perf_counter() - wall))

    differing = sum(one != other for one, other in zip(*filled.values(), strict=True))
    report: dict[str, object] = {"sentences": loader.n_samples, "differing": differing}
    for column, clock in enumerate(("cpu", "wall")):
        median = {mode: statistics.median(pair[column] for pair in times[mode]) for mode in sizes}
        report[f"{clock}_seconds"] = median | {"speed_up": median["single"] / median["batched"]}
    print(to_json(report, indent=2))


if __name__ == "__main__":
    sys.exit(run_script(main))
