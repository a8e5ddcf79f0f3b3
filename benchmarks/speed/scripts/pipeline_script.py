"""Label a file with transformers' pipeline."""

import csv
import json
import os
import sys

import torch
import transformers

attention = "sdpa"
if "USE_ONEDNN" in os.environ:
    torch.set_float32_matmul_precision("medium")
    attention = "eager"  # as that setting makes the fused attention several times slower

folder, data, output, batch_size = sys.argv[1:]
with open(data, newline="", encoding="utf-8") as file:
    texts = [row["text"] for row in csv.DictReader(file)]

classify = transformers.pipeline("text-classification", folder, model_kwargs={"attn_implementation": attention})
lengths = [len(ids) for ids in classify.tokenizer(texts)["input_ids"]]
rows = sorted(range(len(texts)), key=lengths.__getitem__)
results = classify([texts[row] for row in rows], batch_size=int(batch_size), truncation=True, max_length=64)

with open(output, "w", encoding="utf-8") as file:
    for _, result in sorted(zip(rows, results, strict=True)):
        print(json.dumps({"prediction": result["label"], "score": result["score"]}), file=file)
