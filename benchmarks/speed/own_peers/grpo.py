"""GRPO with LoRA, against TRL's GRPOTrainer on the same prompts and rewards.

Each trainer samples its own replies, so each counts its own tokens: those of every reply and of the prompt before it.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import transformers

import data_loader as module_data
from base.batching import MicroBatch
from benchmarks.speed.clock import WARM_UP, time_steps
from benchmarks.speed.peers import training_arguments, tune
from benchmarks.speed.workloads import OPTIMIZER, ROOT, full_config
from options.lora.settings import PeftSettings
from parse_config import ConfigParser
from recipes.grpo.grpo import GRPOLoss, GRPOTrainer
from recipes.grpo.replies import Reply
from recipes.grpo.scoring import Row
from train import build_trainer
from utils.config.paths import args_of
from utils.config.read import merge, read_config
from utils.errors import UserError, require
from utils.hardware.devices import autocast, precision_of, prepare_device
from utils.hardware.tuning import tune_process
from utils.types import JsonObject, Unfinished

TRAINERS = ["firelighter", "trl_tuned", "trl_accumulating"]
REPLIES_IN_A_PASS = {"trl_tuned": 8, "trl_accumulating": 2}
CONFIG = ROOT / "configs/grpo.json"
STEPS = 2
SMALL = ["data_loader.args.batch_size=2", "model.args.generation.max_new_tokens=32"]


def prepare(args: argparse.Namespace, folder: Path) -> JsonObject:
    shipped = read_config(CONFIG)["trainer"]
    changes = [f"trainer.{key}={json.dumps(shipped[key])}" for key in ("micro_batch_tokens", "gradient_checkpointing")]
    changes += [*SMALL, "data_loader.args.shuffle=false"]
    if args.data:
        changes.append(f"data_loader.args.data_dir={args.data / 'party-size'}")
    own_args = argparse.Namespace(**vars(args) | {"set": changes + args.set})
    settings = full_config(str(CONFIG), own_args, folder)
    settings = merge(settings, {"data_loader": {"data_files": {"valid": None, "test": None}}})

    config = ConfigParser(settings, training=False)
    loader = config.init_obj("data_loader", module_data)
    steps = args.steps or STEPS
    examples = loader.dataset[: (WARM_UP + steps) * loader.batch_size]
    if len(examples) < (WARM_UP + steps) * loader.batch_size:
        raise UserError(f"The data must fill {WARM_UP + steps} batches. Lower --steps.")
    device, _ = prepare_device(config["n_gpu"])
    return {
        "settings": settings,
        "folder": str(folder),
        "rows": [{"prompt": each.conversation.messages, "row": loader.row(each).columns} for each in examples],
        "prompt_lengths": loader.lengths[: len(examples)].tolist(),
        "batch_size": loader.batch_size,
        "steps": steps,
        "device": str(device),
        "precision": precision_of(autocast(device, config.settings.precision)),
        "tokens": 0,  # which each run counts
    }


def run(job: JsonObject, trainer: str) -> dict[str, float]:
    tokens: list[int] = []  # of each step
    result = _ours(job, tokens) if trainer == "firelighter" else _trl(job, tokens, REPLIES_IN_A_PASS[trainer])
    return result | {"tokens": sum(tokens[WARM_UP:])}


def _ours(job: JsonObject, tokens: list[int]) -> dict[str, float]:
    class CountingTrainer(GRPOTrainer):
        def new_replies(self, micro_batches: list[MicroBatch]) -> list[Reply]:
            replies = super().new_replies(micro_batches)
            tokens.append(sum(len(reply.prompt) + len(reply.tokens) for reply in replies))
            return replies

    with ConfigParser(job["settings"], None, {"trainer.type": "CountingTrainer"}, extra=[CountingTrainer]) as config:
        tune_process(config["n_gpu"])  # as train.py does
        trainer = build_trainer(config)
        return time_steps(trainer.train, job["steps"], trainer.device)


def _trl(job: JsonObject, tokens: list[int], replies_in_a_pass: int) -> dict[str, float]:
    """With no gradient checkpointing, and with a step's replies all sampled together."""
    trl = require("trl", "benchmark", "The benchmark")
    datasets = require("datasets", "data", "The benchmark")
    tune()
    transformers.logging.disable_progress_bar()
    model_args = args_of(job["settings"], "model")
    loss = GRPOLoss(**args_of(job["settings"], "loss"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_args["name"])
    prompt_tokens = np.reshape(job["prompt_lengths"], (-1, job["batch_size"])).sum(1) * loss.group_size

    def reward(
        completions: list[list[JsonObject]], completion_ids: list[list[int]], row: list[JsonObject], **_: object
    ) -> list[float]:
        tokens.append(int(prompt_tokens[len(tokens)]) + sum(map(len, completion_ids)))
        texts = [
            turns[0]["content"].strip() if ids[-1] == tokenizer.eos_token_id else Unfinished()
            for turns, ids in zip(completions, completion_ids, strict=True)
        ]
        return [loss.judge.sum_over_rows([text], [Row(columns, "")]) for text, columns in zip(texts, row, strict=True)]

    arguments = training_arguments(job, OPTIMIZER) | {
        "per_device_train_batch_size": replies_in_a_pass,
        "gradient_accumulation_steps": job["batch_size"] * loss.group_size // replies_in_a_pass,
        "gradient_checkpointing": False,
        "shuffle_dataset": False,
        "num_generations": loss.group_size,
        "max_completion_length": model_args["generation"]["max_new_tokens"],
        "temperature": loss.temperature,
        "beta": loss.kl_weight,
    }
    adapter = None
    if lora := PeftSettings.of(model_args).lora:
        adapter = require("peft", "lora", "The benchmark").LoraConfig(
            task_type="CAUSAL_LM", r=lora.r, lora_alpha=lora.alpha, target_modules=lora.targets
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_args["name"], dtype=torch.float32)
    rows = datasets.Dataset.from_list(job["rows"])
    trainer = trl.GRPOTrainer(model, reward, trl.GRPOConfig(**arguments), rows, peft_config=adapter)
    trainer.remove_callback(transformers.PrinterCallback)
    return time_steps(trainer.train, job["steps"], torch.device(job["device"]))
