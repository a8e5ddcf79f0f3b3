"""Two steps of QLoRA with TRL, a row at a time, with its default gradient checkpointing."""

import json
import sys
from pathlib import Path

import datasets
import peft
import transformers
import trl

name, data, output = sys.argv[1:]
rows = map(json.loads, Path(data).read_text(encoding="utf-8").splitlines())
pairs = datasets.Dataset.from_list([{"prompt": row["text"] + " ", "completion": row["target"]} for row in rows])

in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=in_4_bits)
adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
arguments = trl.SFTConfig(
    output, max_steps=2, per_device_train_batch_size=1, gradient_accumulation_steps=2, bf16=False, report_to="none"
)
trl.SFTTrainer(model, arguments, train_dataset=pairs, peft_config=adapter).train()
