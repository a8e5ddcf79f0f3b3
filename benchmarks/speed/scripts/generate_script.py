"""Generate for each line of a file with an encoder-decoder, for which transformers has no pipeline."""

import json
import sys
from pathlib import Path

import torch
import transformers

folder, data, output, batch_size = sys.argv[1:]
texts = Path(data).read_text(encoding="utf-8").splitlines()

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).to(device)
with open(output, "w", encoding="utf-8") as file:
    for start in range(0, len(texts), int(batch_size)):
        batch = texts[start : start + int(batch_size)]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=96, return_tensors="pt").to(device)
        for text in tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True):
            print(json.dumps({"prediction": text}), file=file)
