"""TRL's SFTTrainer, given the very tokens and labels that our loader makes."""

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.speed.clock import WARM_UP, time_steps
from benchmarks.speed.peers import training_arguments, tune
from utils.errors import require
from utils.types import JsonObject


def run(job: JsonObject, optimizer: dict[str, float], variant: str) -> dict[str, float]:
    """The variant "trl" has its defaults. The others save padding, and have no gradient checkpointing."""
    trl = require("trl", "benchmark", "The benchmark")
    datasets = require("datasets", "data", "The benchmark")
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    batch_size = job["batch_size"]
    steps = job["steps"]
    warm_up, timed = job["rows"][: WARM_UP * batch_size], job["rows"][WARM_UP * batch_size :]

    settings = training_arguments(job, optimizer)
    if variant != "trl":
        settings["gradient_checkpointing"] = False
    if variant == "trl_grouped":
        order = get_length_grouped_indices([len(row["input_ids"]) for row in timed], batch_size, 50)
        timed = [timed[index] for index in order]
    if variant in ("trl_packed", "trl_tuned"):
        tune()
    if variant in ("trl_accumulating", "trl_tuned"):
        settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": batch_size}
    if variant == "trl_packed":
        # What packing=True does, but with the timed rows in blocks of their own. A step is one block.
        length = max(512, *(len(row["input_ids"]) for row in job["rows"]))
        warm_up, timed = (list(trl.pack_dataset(datasets.Dataset.from_list(rows), length)) for rows in (warm_up, timed))
        warm_up = (warm_up * WARM_UP)[:WARM_UP]
        steps = len(timed)
        settings |= {"per_device_train_batch_size": 1, "padding_free": True, "max_length": None}
        settings["dataset_kwargs"] = {"skip_prepare_dataset": True}

    arguments = trl.SFTConfig(**settings)
    adapter = None
    if lora := job["lora"]:
        adapter = require("peft", "lora", "The benchmark").LoraConfig(
            task_type="CAUSAL_LM",
            r=lora["r"],
            lora_alpha=lora["alpha"],
            lora_dropout=lora["dropout"],
            target_modules=lora["targets"],
        )
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(job["precision"], torch.float32)
    loading: JsonObject = {"dtype": dtype} if lora else {}  # as we keep frozen weights
    if job["quantize"]:
        in_4_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": job["quantize"], "bnb_4bit_compute_dtype": dtype}
        loading["quantization_config"] = transformers.BitsAndBytesConfig(**in_4_bits)
    model = transformers.AutoModelForCausalLM.from_pretrained(job["folder"], **loading)
    rows = datasets.Dataset.from_list(warm_up + timed)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, peft_config=adapter)
    trainer.remove_callback(transformers.PrinterCallback)
    return time_steps(trainer.train, steps, torch.device(job["device"]))
