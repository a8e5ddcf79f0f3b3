"""Generate for each line of a file, with an encoder-decoder or a chat model."""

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

folder, data, output, batch_size = sys.argv[1:]
texts = Path(data).read_text(encoding="utf-8").splitlines()

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
is_chat = not transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
auto_class = transformers.AutoModelForCausalLM if is_chat else transformers.AutoModelForSeq2SeqLM
model = auto_class.from_pretrained(folder, attn_implementation=attention).to(device)
if is_chat:
    tokenizer.padding_side = "left"
    turns = [[{"role": "user", "content": text}] for text in texts]
    texts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
rows = sorted(range(len(texts)), key=lambda row: len(tokenizer.encode(texts[row])))

results = []
for start in range(0, len(rows), int(batch_size)):
    batch = [texts[row] for row in rows[start : start + int(batch_size)]]
    inputs = tokenizer(batch, padding=True, return_tensors="pt").to(device)
    outputs = model.generate(**inputs)[:, inputs["input_ids"].shape[1] if is_chat else 0 :]
    results += tokenizer.batch_decode(outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False)

with open(output, "w", encoding="utf-8") as file:
    for _, text in sorted(zip(rows, results, strict=True)):
        print(json.dumps({"prediction": text.strip()}), file=file)
