import json
import random

from support import ROOT

from utils.config.read import merge, read_config

TINY = {
    "model_type": "bert",
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "hidden_size": 16,
    "intermediate_size": 32,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
NAMES = {"place": ["Paris", "New York", "Rio de Janeiro", "Seoul"], "product": ["Linux", "Game Boy", "Walkman"]}
FILLER = ["we", "saw", "a", "the", "in", "old", "and", "near", "."]


def tagged_sentences(count, seed, most_parts=7):
    """Lists of (word, BIO tag). Some have no entity, and some have two of one type side by side."""
    rng = random.Random(seed)
    sentences = []
    for _ in range(count):
        sentence = []
        for _ in range(rng.randint(1, most_parts)):
            if rng.random() < 0.6:
                sentence.append((rng.choice(FILLER), "O"))
                continue
            kind = rng.choice(list(NAMES))
            first, *rest = rng.choice(NAMES[kind]).split()
            sentence += [(first, f"B-{kind}"), *((word, f"I-{kind}") for word in rest)]
        sentences.append(sentence)
    return sentences


def write_lists(path, sentences):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"tokens": [word for word, _ in row], "tags": [tag for _, tag in row]} for row in sentences]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_entities(folder):
    for seed, (split, count) in enumerate({"train": 24, "valid": 9, "test": 9}.items()):
        write_lists(folder / f"{split}.jsonl", tagged_sentences(count, seed))
    return folder


def tiny(data_dir, **arguments):
    """The shipped config with a random model. `arguments` are the loader's. Longer texts take several windows."""
    given = {"data_dir": str(data_dir), "batch_size": 5, "eval_batch_size": 4, "max_length": 8, "overlap": 2}
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": None, "architecture": TINY}},
        "tokenizer": {"type": "word"},
        "data_loader": {"args": given | arguments},
        "optimizer": {"args": {"lr": 0.02}, "groups": None},
        "trainer": {"epochs": 1, "tensorboard": False, "log_every": 2},
    }
    return merge(read_config(ROOT / "configs/tagging.json"), small)


def configs(folder):
    loss = {"type": "TagCrossEntropy", "args": {"recall_bias": 1.0, "label_smoothing": 0.1}}
    return {"tagging": merge(tiny(write_entities(folder), no_entity_weight=0.5), {"loss": loss})}
