import json

from support import ROOT, topic_rows

from utils.config.read import merge, read_config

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
        "tokenizer": {"type": "word"},
        "data_loader": {
            "args": {"data_dir": str(data_dir), "batch_size": 8, "eval_batch_size": 4, "task_prompt": " answer: "},
            "data_files": {split: f"{split}.jsonl" for split in ("train", "valid", "test")},
        },
        "optimizer": {"args": {"lr": 0.01}},
        "trainer": {"max_steps": None, "epochs": 1, "tensorboard": False, "monitor": "min val_loss"},
    }
    return merge(merge(read_config(ROOT / "configs/seq2seq.json"), small), changes)


def configs(folder):
    """11 examples in batches of 4 leave two processes with unequal numbers of batches to generate from."""
    sampled = {"args": {"generation": {"do_sample": True}}}
    return {"seq2seq": tiny(write_pairs(folder), "t5"), "causal_lm": tiny(folder, "gpt2", model=sampled)}
