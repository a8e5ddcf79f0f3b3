"""This template's side of the benchmark: its own ConfigParser, loader and Trainer."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import data_loader as module_data
import model as module_model
from base.batching import Plan
from benchmarks.speed.clock import WARM_UP, matmul_rate, time_steps
from options.lora.settings import PeftSettings
from parse_config import ConfigParser
from trainer import Trainer
from utils.config.paths import args_of
from utils.errors import UserError
from utils.hardware.devices import autocast, precision_of, prepare_device
from utils.hardware.tuning import tune_process
from utils.tensors import IGNORE, call
from utils.types import Built, JsonObject

KINDS = {"TextClassifier": "classifier", "MaskedLM": "masked_lm", "TextGenerator": "generator", "ChatModel": "chat"}


def build(config: ConfigParser, steps: int) -> tuple[Built, Built, np.ndarray]:
    """The loader, narrowed to the timed examples; the model; and the examples of the warm-up."""
    loader = config.init_obj("data_loader", module_data)
    if not loader.batch_size or loader.n_samples < (WARM_UP + steps) * loader.batch_size:
        raise UserError(f"The data must fill {WARM_UP + steps} batches of a fixed batch_size. Lower --steps.")
    order = np.random.default_rng(0).permutation(np.array(loader.sampler))
    warm_up, loader.sampler, _ = np.split(order, np.array([WARM_UP, WARM_UP + steps]) * loader.batch_size)
    return loader, config.init_obj("model", module_model), warm_up


def make_trainer(config: ConfigParser, steps: int) -> Trainer:
    device, _ = prepare_device(config["n_gpu"])
    loader, model, warm_up = build(config, steps)
    batches = [*np.split(warm_up, WARM_UP), *loader.plan(1)]
    plan = Plan(np.concatenate(batches), np.cumsum([0, *map(len, batches)]))
    loader.plan = lambda epoch: plan
    optimizer = config.init_obj("optimizer", [torch.optim, module_model], model)
    scheduler = config.init_obj("lr_scheduler", module_model, optimizer)
    return Trainer(model, config.init_loss(module_model), [], optimizer, config, device, loader, None, scheduler)


def run(settings: JsonObject, steps: int) -> dict[str, float]:
    with ConfigParser(settings) as config:
        tune_process(config["n_gpu"])  # as train.py does
        trainer = make_trainer(config, steps)
        result = time_steps(trainer.train, steps, trainer.device)
        return result | {"matmul": matmul_rate(trainer.device, trainer.autocast)}


def _for_peers(kind: str, data: Built, target: Built) -> JsonObject:
    """A batch of one as the row that transformers' collators take."""
    ids = data["input_ids"][0].tolist()
    if kind == "classifier":
        return {name: value[0].tolist() for name, value in data.items()} | {"labels": target[0].tolist()}
    if kind == "masked_lm":  # unmasked again, as the collator masks
        return {"input_ids": data["input_ids"].where(target == IGNORE, target)[0].tolist()}
    labels = target["labels"][0].tolist()
    if kind == "seq2seq":
        return {"input_ids": ids, "labels": labels}
    return {"input_ids": [*ids, labels[-1]], "labels": [IGNORE, *labels]}  # transformers shifts the labels itself


def prepare(settings: JsonObject, steps: int, folder: Path) -> JsonObject:
    """Save the model and the tokenizer for the peers. Returns their examples, and the work that those hold."""
    if (kind := KINDS.get(settings["model"]["type"])) is None:
        raise UserError(f"The peers can train only these models: {', '.join(KINDS)}.")
    config = ConfigParser(settings, training=False)
    loader, model, warm_up = build(config, steps)
    if kind == "generator":
        kind = "seq2seq" if model.encoder_decoder else "causal_lm"
    peft = PeftSettings.of(args_of(config.config, "model"))
    if peft and (kind != "chat" or peft.freeze):
        raise UserError("Of lora and freeze, the peers take only lora, and only for a chat model.")
    if model.trained_part:
        model.trained_part.merge()  # they add their own adapter
    model.transformer.save_pretrained(folder)
    loader.tokenizer.save_pretrained(folder)
    loader.pad_multiple = 1  # the peers pad for themselves
    alone = [loader.load(np.array([index]), epoch=1) for index in [*warm_up, *loader.sampler]]
    timed = alone[len(warm_up) :]
    # An example on its own has no padding. A backward pass multiplies twice as much as a forward one,
    # or as much where the weights are frozen.
    model.transformer.set_attn_implementation("eager")  # the counter cannot see into fused attention
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for batch in (sample := timed[: 8 if kind == "chat" else 64]):
            call(model, batch.data)
    return {
        "kind": kind,
        "folder": str(folder),
        "rows": [_for_peers(kind, *batch) for batch in alone],
        **job_of(config, loader, steps),
        "tokens": sum(batch.tokens for batch in timed),
        "lora": peft.lora and dataclasses.asdict(peft.lora),
        "quantize": peft.quantize,
        "flops_per_token": (2 if peft.lora else 3) * counter.get_total_flops() / sum(batch.tokens for batch in sample),
    }


def job_of(config: ConfigParser, loader: Built, steps: int) -> JsonObject:
    """Return what every peer is told of the run."""
    device, _ = prepare_device(config["n_gpu"])
    precision = precision_of(autocast(device, config.settings.precision))
    return {"batch_size": loader.batch_size, "steps": steps, "device": str(device), "precision": precision}
