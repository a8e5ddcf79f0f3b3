import itertools
import json

import torch
import transformers
from support import ROOT, topic_rows

from utils.config.read import merge, read_config
from utils.pretrained import UntrainedTokenizer
from utils.text.tokenizers import fit_tokenizer

SMALL = {"num_attention_heads": 2, "hidden_size": 32}
ARCHITECTURES = {
    "t5": {"num_layers": 1, "d_ff": 32, "d_kv": 16, "dropout_rate": 0.0},
    "bart": {
        **{
            f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in [("layers", 1), ("ffn_dim", 32)]
        },
        **{"decoder_attention_heads": 2, "dropout": 0.0, "init_std": 0.15, "max_position_embeddings": 64},
    },
    "gpt2": {
        "n_layer": 1,
        "n_positions": 64,
        "initializer_range": 0.15,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    "llama": {"num_hidden_layers": 1, "intermediate_size": 32, "initializer_range": 0.15},
}
ANSWERS = {"cats": "purr", "dogs": "bark and fetch", "fish": "swim in the small old tank"}


def write_pairs(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate({"train": 45, "valid": 11, "test": 11}.items()):
        rows = [{"text": text, "target": ANSWERS[label]} for text, label in topic_rows(count, seed)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def tiny(data_dir, kind, **changes):
    architecture = {"model_type": kind, **SMALL, **ARCHITECTURES[kind]}
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": None, "architecture": architecture}},
        "tokenizer": {"type": "word", "args": {"min_frequency": 1}},
        "data_loader": {
            "args": {"data_dir": str(data_dir), "batch_size": 8, "eval_batch_size": 4, "task_prompt": " answer: "}
            | {"max_input_length": 32, "max_target_length": 12},
            "data_files": {split: f"{split}.jsonl" for split in ("train", "valid", "test")},
        },
        "optimizer": {"args": {"lr": 0.01}},
        "trainer": {"max_steps": None, "epochs": 1, "tensorboard": False, "monitor": "min val_loss"},
    }
    return merge(merge(read_config(ROOT / "configs/seq2seq.json"), small), changes)


def write_chats(folder):
    """Of one to three exchanges, some with a system turn, and some that end with the user."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate({"train": 45, "valid": 7, "test": 7}.items()):
        topics = iter(topic_rows(3 * count, seed))
        with (folder / f"{split}.jsonl").open("w") as file:
            for number in range(count):
                messages = [{"role": "system", "content": "my old tank"}] * (number % 4 == 0)
                for text, label in itertools.islice(topics, number % 3 + 1):
                    messages += [{"role": "user", "content": text}, {"role": "assistant", "content": ANSWERS[label]}]
                messages += [{"role": "user", "content": "and"}] * (number % 5 == 0)
                file.write(json.dumps({"id": f"00{number}", "messages": messages}) + "\n")
    return folder


def write_base(folder, kind="llama", chat_template=None, dtype=torch.float32, **fields):
    """A pretrained model in all but its weights, with a byte-level tokenizer."""
    words = UntrainedTokenizer("bpe", {"vocab_size": 330, "min_frequency": 1})
    tokenizer = fit_tokenizer(words, lambda: [text for text, _ in topic_rows(50, 0)])
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    fields = SMALL | ARCHITECTURES.get(kind, {}) | ids | fields
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **fields)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def tiny_chat(data_dir, base, **changes):
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": str(base), "lora": {"r": 4}, "generation": {"max_new_tokens": 4}}},
        "data_loader": {"args": {"data_dir": str(data_dir), "max_length": 128, "eval_batch_size": 4}},
        "optimizer": {"args": {"lr": 0.01}},
        "trainer": {"max_steps": None, "epochs": 1, "tensorboard": False, "micro_batch_tokens": None},
    }
    return merge(merge(read_config(ROOT / "configs/chat.json"), small), changes)


def configs(folder):
    """11 examples in batches of 4 leave two processes with unequal numbers of batches to generate from."""
    sampled = {"args": {"generation": {"do_sample": True}}}
    return {
        "seq2seq": tiny(write_pairs(folder), "t5"),
        "causal_lm": tiny(folder, "gpt2", model=sampled),
        "chat": tiny_chat(write_chats(folder / "chats"), write_base(folder / "base")),
    }
