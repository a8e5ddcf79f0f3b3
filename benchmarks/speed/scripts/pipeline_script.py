"""Label a file with transformers' pipeline."""

import csv
import json
import sys

import transformers

folder, data, output, batch_size = sys.argv[1:]
with open(data, newline="", encoding="utf-8") as file:
    texts = [row["text"] for row in csv.DictReader(file)]

classify = transformers.pipeline("text-classification", folder)
with open(output, "w", encoding="utf-8") as file:
    for result in classify(texts, batch_size=int(batch_size), truncation=True, max_length=64):
        print(json.dumps({"prediction": result["label"], "score": result["score"]}), file=file)
