"""Generate for each line of a file with an encoder-decoder, for which transformers has no pipeline."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

attention = "sdpa"
if "USE_ONEDNN" in os.environ:
    torch.set_float32_matmul_precision("medium")
    attention = "eager"  # as that setting makes the fused attention several times slower

folder, data, output, batch_size, order = sys.argv[1:]
texts = Path(data).read_text(encoding="utf-8").splitlines()

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation=attention).to(device)
rows = list(range(len(texts)))
if order == "length":
    rows.sort(key=lambda row: len(tokenizer.encode(texts[row])))

results = []
for start in range(0, len(rows), int(batch_size)):
    batch = [texts[row] for row in rows[start : start + int(batch_size)]]
    inputs = tokenizer(batch, padding=True, truncation=True, max_length=96, return_tensors="pt").to(device)
    outputs = model.generate(**inputs)
    results += tokenizer.batch_decode(outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False)

with open(output, "w", encoding="utf-8") as file:
    for _, text in sorted(zip(rows, results, strict=True)):
        print(json.dumps({"prediction": text}), file=file)
