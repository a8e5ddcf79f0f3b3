from support import ROOT, topic_rows

from utils.config.read import merge, read_config

LLAMA = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 32}
LLAMA |= {"max_position_embeddings": 16, "initializer_range": 0.15}


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
    return path


def tiny(folder, **changes):
    for seed, (split, count) in enumerate({"train": 24, "valid": 6, "test": 8}.items()):
        write(folder / f"{split}.txt", [text for text, _ in topic_rows(count, 20 + seed)])
    small = {
        "n_gpu": 0,
        "model": {"args": {"architecture": LLAMA}},
        "optimizer": {"type": "AdamW", "args": {"lr": 2e-3, "betas": [0.9, 0.98]}},
        "tokenizer": {"args": {"vocab_size": 320}},
        "data_loader": {"args": {"data_dir": str(folder), "batch_size": 4, "max_new_tokens": 3}},
        "trainer": {"epochs": 2, "tensorboard": False, "log_every": 2},
    }
    return merge(merge(read_config(ROOT / "configs/decoder_pretraining.json"), small), changes)


def configs(folder):
    return {"decoder_pretraining": tiny(folder)}
