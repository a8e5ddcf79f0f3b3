"""Made-up data and models with random weights, so that the check needs no network."""

import importlib.util
import json
import random
from pathlib import Path

from utils.config.read import merge
from utils.pretrained import UntrainedTokenizer
from utils.text.tokenizers import fit_tokenizer
from utils.types import Config, JsonObject

STEPS = 6
_ENCODER = {"model_type": "bert", "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
_ENCODER |= {"intermediate_size": 64, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_T5 = {"model_type": "t5", "num_layers": 1, "num_heads": 2, "d_model": 32, "d_kv": 16, "d_ff": 64, "dropout_rate": 0.0}
_GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_embd": 32}
_GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
_LLAMA |= {"intermediate_size": 64}
_AS_TURNS = {"input_column": "text", "target_column": "target", "max_length": 48}
_INFILLER = {"width": 32, "inner_width": 32, "heads": 2, "layers": 1, "dropout": 0.0}
_SHORT_TARGETS = {"max_target_length": 8}

# For each: the model, its architecture, the loader, its arguments, the loss, and what to predict on.
RECIPES: dict[str, tuple[str, JsonObject, str, JsonObject, str, list[str]]] = {
    "classification": ("TextClassifier", _ENCODER, "TextClassificationLoader", {}, "cross_entropy", ["w1 w2"]),
    "masked_lm": ("MaskedLM", _ENCODER, "MaskedLMLoader", {"max_length": 16}, "TokenCrossEntropy", ["w1 [MASK]"]),
    "seq2seq": ("TextGenerator", _T5, "GenerationLoader", _SHORT_TARGETS, "TokenCrossEntropy", ["w1 w2"]),
    "causal_lm": ("TextGenerator", _GPT2, "GenerationLoader", _SHORT_TARGETS, "TokenCrossEntropy", ["w1 w2"]),
    "chat": ("ChatModel", _LLAMA, "ChatLoader", _AS_TURNS, "TokenCrossEntropy", ["w1 w2"]),
    "infilling": ("BLM", _INFILLER, "InfillingLoader", {"max_length": 16}, "InfillingLoss", ["w1 ___ w2"]),
    "ranking": ("CrossEncoder", _ENCODER, "RankingLoader", {"objective": "two_tower"}, "ClickLoss", ["w1", "w2", "w3"]),
    "tagging": ("TokenTagger", _ENCODER, "TaggingLoader", {}, "TagCrossEntropy", ["w1 w2"]),
}
# Chat on a saved base: the packages that each needs, and its model.args.
ADAPTERS: dict[str, tuple[list[str], JsonObject]] = {
    "lora": (["peft"], {"lora": {}}),
    "qlora": (["peft", "bitsandbytes"], {"lora": {}, "quantize": "nf4"}),
}
TINY_BASE = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64}
TINY_BASE |= {"intermediate_size": 128, "vocab_size": 64}
_BASE = {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 2048}
_BASE |= {"intermediate_size": 5632, "vocab_size": 32000}  # half a billion parameters
# BERT-base, GPT-2 and T5-small, which are transformers' defaults, with their batch sizes.
_FULL_SIZE = {"classification": ("bert", 128), "causal_lm": ("gpt2", 32), "seq2seq": ("t5", 64)}


def write_rows(path: Path, count: int, vocabulary: int, longest: int) -> Path:
    """Rows that every recipe can read."""
    rng = random.Random(0)

    def words(most: int) -> list[str]:
        return [f"w{rng.randrange(vocabulary)}" for _ in range(rng.randint(2, most))]

    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            tokens = words(longest)
            row = {"text": " ".join(tokens), "label": rng.choice("abc"), "target": " ".join(words(longest // 2))}
            row |= {
                "query_id": str(number // 3),
                "query": f"w{number // 3}",
                "title": tokens[0],
                "abstract": row["text"],
            }
            clicks = {"position": number % 3 + 1, "click": rng.randint(0, 1)}
            tags = {"tokens": tokens, "tags": [rng.choice(["O", "B-x"]) for _ in tokens]}
            file.write(json.dumps(row | clicks | tags) + "\n")
    return path


def write_base(folder: Path, rows: Path, fields: JsonObject) -> Path:
    """Save a random Llama, with a tokenizer for these rows, as a pretrained model would be."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    texts = [json.loads(line)["text"] for line in rows.read_text().splitlines()]
    tokenizer = fit_tokenizer(UntrainedTokenizer("word", {}), lambda: [*texts, "User: Assistant:"] * 2)
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(**fields, pad_token_id=tokenizer.pad_token_id, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def tiny_config(name: str, data: Path, save_dir: Path) -> Config:
    """With no dropout and plain SGD, so that every device and precision should give nearly the same weights."""
    if name in ADAPTERS:
        config: Config = tiny_config("chat", data, save_dir) | {"name": name, "tokenizer": None}
        config["model"]["args"] = {"name": str(save_dir / "base"), **ADAPTERS[name][1]}
        config["optimizer"]["args"]["lr"] = 0.2
        return config
    model, architecture, loader, args, loss, _ = RECIPES[name]
    return {
        "name": name,
        "model": {"type": model, "args": {"architecture": architecture}},
        "tokenizer": {"type": "word"},
        "data_loader": {
            "type": loader,
            "args": {"batch_size": 8, "validation_split": 0.2, **args},
            "data_files": {"train": str(data)},
        },
        "optimizer": {"type": "SGD", "args": {"lr": 0.02, "momentum": 0.5}},
        "loss": loss,
        "trainer": {
            "max_steps": STEPS,
            "precision": "fp32",
            "deterministic": True,
            "monitor": "off",
            "save_dir": str(save_dir),
            "tensorboard": False,
            "verbosity": 0,
        },
    }


def installed(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def speed_configs(folder: Path, steps: int, on_gpu: bool) -> list[Path]:
    if not on_gpu:  # only to show that the benchmark runs
        sizes = {"classification": tiny_config("classification", write_rows(folder / "speed.jsonl", 99, 50, 9), folder)}
    else:
        data = write_rows(folder / "speed.jsonl", (steps + 2) * 128, vocabulary=29_000, longest=120)
        sizes = {}
        for name, (model_type, batch_size) in _FULL_SIZE.items():
            args = {"batch_size": batch_size, "validation_split": 0}
            sizes[name] = merge(tiny_config(name, data, folder), {"data_loader": {"args": args}})
            sizes[name]["data_loader"]["args"].pop("max_target_length", None)
            sizes[name]["model"]["args"] = {"architecture": {"model_type": model_type}}
    chats = write_rows(folder / "chats.jsonl", (steps + 2) * 8, vocabulary=50, longest=600 if on_gpu else 9)
    base = write_base(folder / "speed_base", chats, _BASE if on_gpu else TINY_BASE)
    for name, (packages, _) in ADAPTERS.items():
        if installed(*packages):
            changes = {"data_loader": {"args": {"validation_split": 0, "max_length": 1024}}}
            sizes[name] = merge(tiny_config(name, chats, folder), changes | {"model": {"args": {"name": str(base)}}})
    for name, config in sizes.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return [folder / f"{name}.json" for name in sizes]
