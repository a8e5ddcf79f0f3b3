import json

from support import ROOT, topic_rows

from recipes.generation.tests.tiny import write_base
from utils.config.read import merge, read_config

STOPS = list(range(200, 290))  # over a quarter of the vocabulary, so that most replies of a random model come to an end
REWARDS = [
    {"type": "regex_reward", "name": "letters", "args": {"pattern": "[a-m]"}},
    {"type": "regex_reward", "name": "long", "args": {"pattern": "(?s).{3}"}, "weight": 0.3},
]


def write_prompts(folder, sizes=(17, 5, 5)):
    """Some have a system turn, so that they do not all begin alike."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate(zip(("train", "valid", "test"), sizes, strict=True)):
        rows = [
            {"id": number, "prompt": text, "answer": label} | ({"system": "my tank"} if number % 4 == 0 else {})
            for number, (text, label) in enumerate(topic_rows(count, seed))
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def tiny(folder, kind="llama", **changes):
    base = folder / "base"
    if not base.exists():
        write_base(base, kind, eos_token_id=STOPS)
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": str(base), "lora": {"r": 4}, "generation": {"max_new_tokens": 5}}},
        "data_loader": {
            "args": {"data_dir": str(write_prompts(folder)), "batch_size": 3, "max_length": 56, "eval_batch_size": 3}
        },
        "optimizer": {"args": {"lr": 0.01}},
        "loss": {"args": {"rewards": REWARDS, "group_size": 4}},
        "trainer": {"tensorboard": False, "micro_batch_tokens": None},
    }
    return merge(merge(read_config(ROOT / "configs/grpo.json"), small), changes)


def configs(folder):
    """With two updates a batch, the trials stop it both between two batches and within one."""
    settings = {"kl_weight": 0.1, "updates_per_batch": 2, "temperature": 0.8}
    return {"grpo": tiny(folder, loss={"args": settings}, data_loader={"args": {"batch_size": 6}})}
