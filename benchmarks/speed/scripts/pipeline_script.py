"""Label a file with transformers' pipeline."""

import csv
import json
import sys

import transformers

folder, data, output, batch_size, order = sys.argv[1:]
with open(data, newline="", encoding="utf-8") as file:
    texts = [row["text"] for row in csv.DictReader(file)]

classify = transformers.pipeline("text-classification", folder)
rows = list(range(len(texts)))
if order == "length":
    lengths = [len(ids) for ids in classify.tokenizer(texts)["input_ids"]]
    rows.sort(key=lengths.__getitem__)
results = classify([texts[row] for row in rows], batch_size=int(batch_size), truncation=True, max_length=64)

with open(output, "w", encoding="utf-8") as file:
    for _, result in sorted(zip(rows, results, strict=True)):
        print(json.dumps({"prediction": result["label"], "score": result["score"]}), file=file)
