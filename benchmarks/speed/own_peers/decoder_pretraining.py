"""configs/decoder_pretraining.json beside a tuned Trainer, on the same tokens in the same order.

"trainer_tuned" has them in full blocks with no mask, as transformers' run_clm.py does, so that a document also
attends to those before it. "trainer_isolated" gives it position_ids, from which it masks those, as we do.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.speed import ours, peers
from benchmarks.speed.clock import WARM_UP, time_steps
from benchmarks.speed.workloads import OPTIMIZER, ROOT, full_config
from parse_config import ConfigParser
from utils.config.read import merge
from utils.errors import require
from utils.types import JsonObject

TRAINERS = ["firelighter", "trainer_tuned", "trainer_isolated"]
STEPS = 100


def prepare(args: argparse.Namespace, folder: Path) -> JsonObject:
    settings = full_config(str(ROOT / "configs/decoder_pretraining.json"), args, folder)
    if args.data:
        files = {"train": "test.txt", "valid": None, "test": None}
        data = {"args": {"data_dir": str(args.data / "wikitext-2")}, "data_files": files}
        settings = merge(settings, {"data_loader": data})
    steps = args.steps or STEPS
    config = ConfigParser(copy.deepcopy(settings), training=False)
    loader, model, warm_up = ours.build(config, steps)
    model.transformer.save_pretrained(folder / "model")

    # Our blocks end to end, cut into equal ones. The last few tokens may be left over, or needed twice.
    blocks = [*warm_up, *np.concatenate(list(loader.plan(1)))]
    windows = [window.ids[:-1] for index in blocks for window in loader.dataset[index]]
    shape = len(blocks), loader.max_length
    positions = np.resize(np.concatenate([np.arange(len(ids)) for ids in windows]), shape)
    return {
        "settings": settings,
        "folder": str(folder / "model"),
        "input_ids": np.resize(np.concatenate(windows), shape).tolist(),
        "position_ids": positions.tolist(),
        **ours.job_of(config, loader, steps),
        "tokens": int(loader.lengths[loader.sampler].sum()),
    }


def run(job: JsonObject, trainer: str) -> dict[str, float]:
    if trainer == "firelighter":
        return ours.run(job["settings"], job["steps"])
    require("accelerate", "benchmark", "The benchmark")
    peers.tune()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(job["folder"], use_cache=False)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.tensor(job["input_ids"])]
    if trainer == "trainer_isolated":
        for row, positions in zip(rows, torch.tensor(job["position_ids"]), strict=True):
            row["position_ids"] = positions
    arguments = transformers.TrainingArguments(**peers.training_arguments(job, OPTIMIZER))
    peer = transformers.Trainer(model, arguments, transformers.default_data_collator, rows)
    tokens = sum(len(row["input_ids"]) for row in rows[WARM_UP * job["batch_size"] :])
    return time_steps(peer.train, job["steps"], torch.device(job["device"])) | {"tokens": tokens}
