import json

from support import ROOT, topic_rows

from recipes.generation.tests.tiny import ANSWERS, write_base
from utils.config.read import merge, read_config

WRONG = dict(zip(ANSWERS, ["bark and fetch", "bark", "swim"], strict=True))  # two begin as the right answer does


def pairs(count, seed):
    return [
        {"prompt": text, "chosen": ANSWERS[label], "rejected": WRONG[label]} for text, label in topic_rows(count, seed)
    ]


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def write_preferences(folder):
    for seed, (split, count) in enumerate({"train": 22, "valid": 5, "test": 5}.items(), 10):
        write_rows(folder / f"{split}.jsonl", pairs(count, seed))
    return folder


def tiny_dpo(data_dir, base, **changes):
    loader = {"data_dir": str(data_dir), "max_length": 128, "batch_size": 4, "eval_batch_size": 2}
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": str(base), "lora": {"r": 4}, "generation": {"max_new_tokens": 4}}},
        "data_loader": {"args": loader},
        "optimizer": {"args": {"lr": 0.01}},
        "trainer": {"tensorboard": False, "micro_batch_tokens": None},
    }
    return merge(merge(read_config(ROOT / "configs/dpo.json"), small), changes)


def configs(folder):
    return {"dpo": tiny_dpo(write_preferences(folder), write_base(folder / "base"))}
