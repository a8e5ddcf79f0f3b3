"""One epoch of configs/banking77.json as a user of transformers would write it, with Trainer's length grouping."""

import csv
import os
import random
import sys

import numpy as np
import torch
import transformers

attention = "sdpa"
if "USE_ONEDNN" in os.environ:
    torch.set_float32_matmul_precision("medium")
    attention = "eager"  # as that setting makes the fused attention several times slower

name, data, output = sys.argv[1:]
with open(data, newline="", encoding="utf-8") as file:
    table = list(csv.DictReader(file))
random.Random(0).shuffle(table)
labels = sorted({row["category"] for row in table})

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
encoded = tokenizer([row["text"] for row in table], truncation=True, max_length=64)["input_ids"]
rows = [{"input_ids": ids, "labels": labels.index(row["category"])} for ids, row in zip(encoded, table, strict=True)]
held_out = round(0.05 * len(rows))


def accuracy(result: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": float(np.mean(np.argmax(result.predictions, axis=1) == result.label_ids))}


arguments = transformers.TrainingArguments(
    output,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=32,
    num_train_epochs=1,
    learning_rate=2e-4,
    weight_decay=0.01,
    warmup_steps=0.1,
    label_smoothing_factor=0.1,
    train_sampling_strategy="group_by_length",
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to="none",
)
transformers.Trainer(
    transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(labels), attn_implementation=attention
    ),
    arguments,
    train_dataset=rows[held_out:],
    eval_dataset=rows[:held_out],
    processing_class=tokenizer,
    compute_metrics=accuracy,
).train()
