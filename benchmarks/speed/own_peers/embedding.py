"""Embeddings, beside sentence-transformers' trainer: the same model, batches of pairs, loss and optimizer."""

import argparse
import copy
from pathlib import Path

import torch

from benchmarks.speed import ours, peers
from benchmarks.speed.clock import time_steps
from benchmarks.speed.workloads import OPTIMIZER, ROOT, SHARED
from parse_config import ConfigParser
from utils.config.paths import set_value
from utils.config.read import parse_override, read_config
from utils.errors import require
from utils.hardware.devices import precision_of
from utils.types import JsonObject

TRAINERS = ["firelighter", "sentence_transformers_tuned"]
STEPS = 12


def prepare(args: argparse.Namespace, folder: Path) -> JsonObject:
    """Return our config, and the very batches that it trains on."""
    config: JsonObject = read_config(ROOT / "configs/embedding.json")
    config.update(copy.deepcopy(SHARED), n_gpu=0 if args.cpu else 1)
    config["data_loader"]["data_files"] = {"train": "train.jsonl" if args.data else "train.csv"}
    if args.data:
        config["data_loader"]["args"]["data_dir"] = str(args.data / "nl2bash")
    for path, value in [("trainer.save_dir", str(folder)), *map(parse_override, args.set)]:
        set_value(config, path, value)

    steps = args.steps or STEPS
    with ConfigParser(config) as parser:
        trainer = ours.make_trainer(parser, steps)
    loader = trainer.data_loader
    pairs = [loader.dataset.pairs[index] for index in loader.plan(1).order]  # type: ignore[attr-defined]
    assert loader.lengths is not None
    return {
        "config": config,
        "folder": str(folder),
        "rows": {"query": [pair.query for pair in pairs], "positive": [pair.positive for pair in pairs]},
        "batch_size": loader.batch_size,
        "steps": steps,
        "device": str(trainer.device),
        "precision": precision_of(trainer.autocast),
        "tokens": int(loader.lengths[loader.sampler].sum()),
    }


def run(job: JsonObject, trainer: str) -> dict[str, float]:
    if trainer == "firelighter":
        return ours.run(job["config"], job["steps"])

    peers.tune()
    library = require("sentence_transformers.sentence_transformer", "embedding", "The benchmark")
    datasets = require("datasets", "benchmark", "The benchmark")
    model = library.SentenceTransformer(job["config"]["model"]["args"]["name"], device=job["device"])
    arguments = library.SentenceTransformerTrainingArguments(
        **peers.training_arguments(job, OPTIMIZER), batch_sampler=_in_order
    )
    loss = library.losses.MultipleNegativesRankingLoss(model)
    peer = library.SentenceTransformerTrainer(model, arguments, datasets.Dataset.from_dict(job["rows"]), loss=loss)
    return time_steps(peer.train, job["steps"], torch.device(job["device"]))


def _in_order(dataset: list[object], batch_size: int, **_: object) -> torch.utils.data.BatchSampler:
    return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, drop_last=False)
