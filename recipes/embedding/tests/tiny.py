import json
import random

from support import ROOT

from utils.config.read import merge, read_config

SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 32}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BERT = {"model_type": "bert", "max_position_embeddings": 64, "initializer_range": 0.2} | SIZES | NO_DROPOUT
WORDS = ["red", "blue", "wool", "silk", "hat", "coat", "warm", "long", "new", "soft", "old", "thin"]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def texts(count, seed):
    """All different."""
    rng = random.Random(seed)
    found = dict.fromkeys(" ".join(rng.sample(WORDS, rng.randint(2, 7))) for _ in range(2 * count))
    return list(found)[:count]


def write_data(folder):
    """Rows with no, one and two negatives, and in training some repeated queries and positives."""
    new = iter(texts(200, 0))
    for split, count in {"train": 20, "valid": 9, "test": 9}.items():
        rows = [
            {"query": next(new), "positive": next(new), "negative": [next(new) for _ in range(number % 3)]}
            for number in range(count)
        ]
        if split == "train":
            rows += [row | {key: next(new)} for row, key in zip(rows, ["query", "positive"] * 2, strict=False)]
        write_rows(folder / f"{split}.jsonl", rows)
    write_rows(folder / "corpus.jsonl", [{"id": f"d{number}", "text": next(new)} for number in range(14)])
    return folder


def tiny(data_dir, **arguments):
    """`arguments` are the loader's."""
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": None, "architecture": BERT}},
        "tokenizer": {"type": "word", "args": {"vocab_size": 100}},
        "optimizer": {"args": {"lr": 2e-3}},
        "data_loader": {
            "args": {"data_dir": str(data_dir), "batch_size": 7, "eval_batch_size": 4} | arguments,
            "data_files": {split: f"{split}.jsonl" for split in ("train", "valid", "test", "corpus")},
        },
        "loss": {"type": "EmbeddingLoss", "args": {"scale": 5}},
        "trainer": {"epochs": 2, "tensorboard": False, "log_every": 2},
    }
    return merge(read_config(ROOT / "configs/embedding.json"), small)


def configs(folder):
    return {"embedding": tiny(write_data(folder))}
