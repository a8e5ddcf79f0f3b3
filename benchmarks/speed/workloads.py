"""What is trained: a config for each workload, on public data or on the sample data."""

import argparse
import copy
import os
import pkgutil
from pathlib import Path

from benchmarks.speed import own_peers
from utils.config.paths import set_value
from utils.config.read import merge, parse_override, read_config
from utils.types import JsonObject

ROOT = Path(__file__).parents[2]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_BERT = {"model_type": "bert", "num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
SHAKESPEARE = ["train.modern.nltktok", "train.original.nltktok"]
STEPS = {"classifier": 50, "masked_lm": 20, "distilgpt2": 16, "t5": 16}  # of the timed part, on a CPU
STEPS |= {"taskmaster4": 6, "oasst": 4}
CHATS = {"taskmaster4": ("taskmaster4", "train.jsonl", 8), "oasst": ("oasst-100", "chat_train.jsonl", 4)}  # and batch
WITH_OWN_PEERS = [module.name for module in pkgutil.iter_modules(own_peers.__path__)]
OPTIMIZER = {"lr": 5e-5, "weight_decay": 0.01}
SHARED = {  # with Trainer's own clipping and schedule
    "optimizer": {"type": "AdamW", "args": {"lr": OPTIMIZER["lr"]}, "weight_decay": OPTIMIZER["weight_decay"]},
    "lr_scheduler": {"type": "WarmupLinear", "args": {"warmup": 0}},
    "trainer": {"epochs": 1, "max_grad_norm": 1.0, "verbosity": 0},
}


def _config(model: str, args: JsonObject, loader: str, loss: str, **loader_args: object) -> JsonObject:
    return {
        "model": {"type": model, "args": args},
        "data_loader": {"type": loader, "args": loader_args},
        "loss": loss,
    }


def _workload(name: str, data: Path | None) -> JsonObject:
    """`data` is a folder holding the public data sets. Any other name is a config file."""
    files: str | list[str]
    model: JsonObject
    if name == "classifier":
        sample, folder, files = ("sample://topics", "train.csv"), "banking77", "train.csv"
        config = _config("TextClassifier", {"name": MINILM}, "TextClassificationLoader", "cross_entropy", batch_size=32)
        config["data_loader"]["args"] |= {"label_column": "category" if data else "label", "max_length": 128}
    elif name == "masked_lm":
        sample, folder, files = ("sample://text", "train.txt"), "wikitext-2", "test.txt"
        model = {"architecture": SMALL_BERT | {"intermediate_size": 1024}}
        config = _config("MaskedLM", model, "MaskedLMLoader", "TokenCrossEntropy", batch_size=16, max_length=128)
        config["tokenizer"] = MINILM  # BERT's own, with 30,522 tokens
    elif name in CHATS:
        sample = ("sample://chat", "train.jsonl")
        folder, files, batch_size = CHATS[name]
        model = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {}}
        config = _config("ChatModel", model, "ChatLoader", "TokenCrossEntropy", batch_size=batch_size, max_length=1024)
    elif name in STEPS:
        sample, folder, files = ("sample://names", "train.csv"), "shakespeare", SHAKESPEARE
        model = {"name": "google-t5/t5-small" if name == "t5" else "distilbert/distilgpt2"}
        config = _config("TextGenerator", model, "GenerationLoader", "TokenCrossEntropy", batch_size=16)
        config["data_loader"]["args"] |= {"max_input_length": 128, "max_target_length": 128}
        config["data_loader"]["args"]["task_prompt"] = None if name == "t5" else "\n"
    else:
        return read_config(name)
    data_dir, train = (str(data / folder), files) if data else sample
    return merge(config, {"data_loader": {"args": {"data_dir": data_dir}, "data_files": {"train": train}}})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join([*STEPS, *WITH_OWN_PEERS])
    parser.add_argument("workloads", nargs="*", default=list(STEPS), help=f"of {names}, or config files")
    parser.add_argument("--data", type=Path, default=os.environ.get("FIRELIGHTER_DATA"), help="else the sample data")
    parser.add_argument("--steps", type=int, help="timed steps in each run")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the config")


def full_config(name: str, args: argparse.Namespace, folder: Path) -> JsonObject:
    config = _workload(name, args.data) | copy.deepcopy(SHARED) | {"n_gpu": 0 if args.cpu else 1}
    if name in CHATS:
        limit = read_config(ROOT / "configs/chat.json")["trainer"]["micro_batch_tokens"]
        set_value(config, "trainer.micro_batch_tokens", limit)
    for path, value in [("trainer.save_dir", str(folder)), *map(parse_override, args.set)]:
        set_value(config, path, value)
    return config
