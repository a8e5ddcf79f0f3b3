"""Extractive question answering on xquad-en, beside a tuned Trainer that gets the same windows, grouped by length."""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.speed import ours, peers
from benchmarks.speed.clock import WARM_UP, time_steps
from benchmarks.speed.workloads import MINILM, OPTIMIZER, ROOT, full_config
from parse_config import ConfigParser
from utils.errors import require
from utils.types import JsonObject

TRAINERS = ["firelighter", "trainer_tuned"]
STEPS = 8


def prepare(args: argparse.Namespace, folder: Path) -> JsonObject:
    """Save the model for the peer, and return the windows that both train on."""
    changes = [f"model.args.name={MINILM}"]
    if args.data:
        changes.append(f"data_loader.args.data_dir={args.data / 'xquad-en'}")
        changes += [f"data_loader.data_files.{split}={split}.json" for split in ("train", "valid", "test")]
    args = argparse.Namespace(**vars(args) | {"set": [*changes, *args.set]})
    settings = full_config(str(ROOT / "configs/question_answering.json"), args, folder)
    steps = args.steps or STEPS

    config = ConfigParser(settings, training=False)
    loader, model, warm_up = ours.build(config, steps)
    model.transformer.save_pretrained(folder / "model")
    loader.tokenizer.save_pretrained(folder / "model")
    loader.pad_multiple = 1  # the peer pads for itself
    rows = []
    for index in [*warm_up, *loader.sampler]:
        data, target = loader.load(np.array([index]), epoch=1)
        start, end = target["labels"][0].tolist()
        inputs = {name: ids[0].tolist() for name, ids in data.items() if model.reads_segments or "type" not in name}
        rows.append(inputs | {"start_positions": start, "end_positions": end})
    return {
        "settings": settings,
        "folder": str(folder / "model"),
        "rows": rows,
        **ours.job_of(config, loader, steps),
        "tokens": int(loader.lengths[loader.sampler].sum()),
    }


def run(job: JsonObject, trainer: str) -> dict[str, float]:
    if trainer == "firelighter":
        return ours.run(job["settings"], job["steps"])

    require("accelerate", "benchmark", "The benchmark")
    peers.tune()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(job["folder"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["folder"], padding_side="right")
    first = WARM_UP * job["batch_size"]
    timed = job["rows"][first:]
    order = get_length_grouped_indices([len(row["input_ids"]) for row in timed], job["batch_size"], 50)
    rows = [*job["rows"][:first], *(timed[index] for index in order)]
    arguments = transformers.TrainingArguments(**peers.training_arguments(job, OPTIMIZER))
    peer = transformers.Trainer(model, arguments, transformers.DataCollatorWithPadding(tokenizer), rows)
    return time_steps(peer.train, job["steps"], torch.device(job["device"]))
