"""transformers' Trainer and Lightning, set up as their own guides do: stock models, and padding batch by batch."""

import torch
import transformers
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.speed.clock import WARM_UP, time_steps
from options.fast_paths.onednn import onednn_is_faster
from options.fast_paths.tuning import keep_few_kernels, keep_freed_memory
from utils.errors import require
from utils.types import JsonObject

MODELS = {
    "classifier": "AutoModelForSequenceClassification",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal_lm": "AutoModelForCausalLM",
}


def _parts(job: JsonObject, grouped: bool) -> tuple[transformers.PreTrainedModel, transformers.DataCollator, list[int]]:
    """The model, the collator, and the order of the rows: the warm-up, and then the timed ones."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, MODELS[job["kind"]]).from_pretrained(job["folder"]).train()
    model.config.use_cache = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["folder"], padding_side="right")
    collators = {
        "classifier": transformers.DataCollatorWithPadding,
        "masked_lm": transformers.DataCollatorForLanguageModeling,
    }
    first = WARM_UP * job["batch_size"]
    lengths = [len(row["input_ids"]) for row in job["rows"][first:]]
    # Trainer's own grouping, with the pool that it takes on a whole data set. On so few rows it would take less.
    order = get_length_grouped_indices(lengths, job["batch_size"], 50) if grouped else range(len(lengths))
    collator = collators.get(job["kind"], transformers.DataCollatorForSeq2Seq)(tokenizer)
    return model, collator, [*range(first), *(first + index for index in order)]


def training_arguments(job: JsonObject, optimizer: dict[str, float]) -> JsonObject:
    """For Trainer and for TRL's subclass of it."""
    return {
        "output_dir": job["folder"],
        "per_device_train_batch_size": job["batch_size"],
        "num_train_epochs": 1,
        "learning_rate": optimizer["lr"],
        "weight_decay": optimizer["weight_decay"],
        "use_cpu": job["device"] == "cpu",
        "bf16": job["precision"] == "bf16",
        "fp16": job["precision"] == "fp16",
        "train_sampling_strategy": "sequential",
        "disable_tqdm": True,
        "report_to": "none",
    }


def tune() -> None:
    """What we do for ourselves, as far as a user of a peer could do it with environment variables and two calls."""
    keep_freed_memory()
    keep_few_kernels()
    if onednn_is_faster():
        torch.set_float32_matmul_precision("medium")  # which on such a processor means oneDNN, and still float32
        torch.backends.cuda.enable_flash_sdp(False)  # also the CPU's, which that setting makes several times slower


def run_trainer(job: JsonObject, optimizer: dict[str, float], grouped: bool, tuned: bool = False) -> dict[str, float]:
    if tuned:
        tune()
    require("accelerate", "benchmark", "The benchmark")
    model, collator, order = _parts(job, grouped)
    arguments = transformers.TrainingArguments(**training_arguments(job, optimizer))
    trainer = transformers.Trainer(model, arguments, collator, [job["rows"][index] for index in order])
    return time_steps(trainer.train, job["steps"], torch.device(job["device"]))


def run_lightning(job: JsonObject, optimizer: dict[str, float]) -> dict[str, float]:
    lightning = require("lightning", "benchmark", "The benchmark")
    model, collator, order = _parts(job, grouped=False)

    class Module(lightning.LightningModule):  # type: ignore[name-defined]
        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.model(**batch).loss

        def configure_optimizers(self) -> tuple[list[torch.optim.Optimizer], list[dict[str, object]]]:
            adamw = torch.optim.AdamW(self.parameters(), fused=True, **optimizer)  # type: ignore[arg-type]
            schedule = transformers.get_linear_schedule_with_warmup(adamw, 0, WARM_UP + job["steps"])
            return [adamw], [{"scheduler": schedule, "interval": "step"}]

        def configure_gradient_clipping(self, *_: object, **__: object) -> None:  # its own refuses a fused optimizer
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    module, device = Module(), torch.device(job["device"])
    module.model = model
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        precision={"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[job["precision"]],
        max_epochs=1,
        barebones=True,
    )
    loader = DataLoader(job["rows"], job["batch_size"], sampler=order, collate_fn=collator)
    return time_steps(lambda: trainer.fit(module, loader), job["steps"], device)
