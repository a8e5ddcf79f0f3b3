"""configs/dpo.json beside TRL's DPOTrainer, on the same tokens in the same batches.

Both score the reference once, before training, and the time includes the timed pairs' share of that pass. TRL has no
gradient checkpointing, and pads no further than a batch needs. "trl_accumulating" takes one pair at a time.
The tokens that count are those of each answer with its prompt.
"""

import argparse
import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

import model as module_model
from benchmarks.speed import ours, peers
from benchmarks.speed.clock import WARM_UP, now, time_steps
from benchmarks.speed.workloads import OPTIMIZER, ROOT, full_config
from options.lora.settings import PeftSettings
from parse_config import ConfigParser
from recipes.dpo.trainer import DPOTrainer
from utils.config.paths import args_of
from utils.config.read import merge, read_config
from utils.errors import require
from utils.hardware.devices import prepare_device
from utils.hardware.tuning import tune_process
from utils.types import Built, JsonObject

TRAINERS = ["firelighter", "trl_grouped", "trl_accumulating"]
STEPS = 3
CONFIG = ROOT / "configs/dpo.json"


def _build(config: ConfigParser, steps: int) -> tuple[Built, Built]:
    """Return the model, and a loader that gives the warm-up's pairs and then the timed ones, grouped by length."""
    loader, model, warm_up = ours.build(config, steps)
    loader.sampler = np.concatenate([warm_up, *loader.plan(1)])
    loader.shuffle = False
    return model, loader


def prepare(args: argparse.Namespace, folder: Path) -> JsonObject:
    shipped = read_config(CONFIG)
    settings = full_config(str(CONFIG), args, folder)
    kept = {name: shipped["trainer"][name] for name in ("type", "micro_batch_tokens")}
    settings["trainer"] = kept | settings["trainer"]
    data: JsonObject = {"data_files": {"valid": None, "test": None}}
    if args.data:
        data["args"] = {"data_dir": str(args.data / "polite-prefs")}
    settings = merge(settings, {"data_loader": data})

    steps = args.steps or STEPS
    config = ConfigParser(copy.deepcopy(settings), training=False)
    model, loader = _build(config, steps)
    if model.trained_part:
        model.trained_part.merge()  # TRL adds its own adapter
    model.transformer.save_pretrained(folder / "model")
    loader.tokenizer.save_pretrained(folder / "model")

    rows = []
    for pair in (loader.dataset[index] for index in loader.sampler):
        start = pair.is_learnt.argmax()
        parts = {"prompt": pair.ids[:start], "chosen": pair.ids[start:], "rejected": pair.rejected.ids[start:]}
        rows.append({f"{name}_ids": ids.tolist() for name, ids in parts.items()})
    timed = rows[WARM_UP * loader.batch_size :]
    lora = PeftSettings.of(args_of(config.config, "model")).lora
    return {
        "settings": settings,
        "folder": str(folder / "model"),
        "rows": rows,
        **ours.job_of(config, loader, steps),
        "tokens": sum(len(row["prompt_ids"]) + sum(map(len, row.values())) for row in timed),
        "lora": lora and dataclasses.asdict(lora),
    }


def run(job: JsonObject, trainer: str) -> dict[str, float]:
    device = torch.device(job["device"])
    seconds = []

    def timed(function: Callable[..., Built]) -> Callable[..., Built]:
        def call(*args: object) -> Built:
            started = now(device)
            result = function(*args)
            seconds.append(now(device) - started)
            return result

        return call

    result = _run_ours(job, timed) if trainer == "firelighter" else _run_trl(job, trainer, timed)
    (for_reference,) = seconds
    return result | {"seconds": result["seconds"] + for_reference * job["steps"] / (WARM_UP + job["steps"])}


def _run_ours(job: JsonObject, timed: Callable[[Built], Built]) -> dict[str, float]:
    class Timed(DPOTrainer):
        score_reference = timed(DPOTrainer.score_reference)

    with ConfigParser(job["settings"]) as config:
        tune_process(config["n_gpu"])  # as train.py does
        device, _ = prepare_device(config["n_gpu"])
        model, loader = _build(config, job["steps"])
        optimizer = config.init_obj("optimizer", [torch.optim, module_model], model)
        scheduler = config.init_obj("lr_scheduler", module_model, optimizer)
        trainer = Timed(model, config.init_loss(module_model), [], optimizer, config, device, loader, None, scheduler)
        return time_steps(trainer.train, job["steps"], device)


def _run_trl(job: JsonObject, variant: str, timed: Callable[[Built], Built]) -> dict[str, float]:
    trl = require("trl", "benchmark", "The benchmark")
    datasets = require("datasets", "data", "The benchmark")
    peers.tune()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()

    class Timed(trl.DPOTrainer):  # type: ignore[name-defined]
        _precompute_ref_logps = timed(trl.DPOTrainer._precompute_ref_logps)

        def _prepare_dataset(self, dataset: Built, *_: object) -> Built:
            return dataset  # which has our tokens

    settings = peers.training_arguments(job, OPTIMIZER) | {"gradient_checkpointing": False, "pad_to_multiple_of": None}
    settings |= {"precompute_ref_log_probs": True, "max_length": None}
    if variant == "trl_accumulating":
        settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": job["batch_size"]}
    adapter = None
    if lora := job["lora"]:
        names = {"r": "r", "alpha": "lora_alpha", "dropout": "lora_dropout", "targets": "target_modules"}
        options = {names[name]: value for name, value in lora.items()}
        adapter = require("peft", "lora", "The benchmark").LoraConfig(task_type="CAUSAL_LM", **options)

    model = transformers.AutoModelForCausalLM.from_pretrained(job["folder"])
    rows = datasets.Dataset.from_list(job["rows"])
    trainer = Timed(model, args=trl.DPOConfig(**settings), train_dataset=rows, peft_config=adapter)
    trainer.remove_callback(transformers.PrinterCallback)
    return time_steps(trainer.train, job["steps"], torch.device(job["device"]))
