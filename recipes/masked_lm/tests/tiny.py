from support import ROOT, topic_rows

from utils.config.read import merge, read_config

TINY = {"num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.15}
BERT = {"model_type": "bert", "num_hidden_layers": 2, "max_position_embeddings": 64, "type_vocab_size": 2}
BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def write_corpus(folder, documents=60):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate({"train": documents, "valid": 15, "test": 15}.items()):
        (folder / f"{split}.txt").write_text("".join(f"{text}\n" for text, _ in topic_rows(count, 10 + seed)))
    return folder


def tiny(data_dir, **changes):
    small = {
        "n_gpu": 0,
        "model": {"args": {"architecture": TINY | BERT}},
        "optimizer": {"type": "AdamW", "args": {"lr": 2e-3, "betas": [0.9, 0.98]}},
        "tokenizer": {"args": {"vocab_size": 90}},
        "data_loader": {"args": {"data_dir": str(data_dir), "batch_size": 10, "max_length": 20}},
        "trainer": {"epochs": 2, "tensorboard": False, "log_every": 2},
    }
    shipped = read_config(ROOT / "configs/masked_lm.json")
    return merge(merge(shipped | {"model": {"type": "MaskedLM"}}, small), changes)


def configs(folder):
    # At so low a rate, many micro-batches have nothing masked.
    rows = {"args": {"pack": False, "whole_word": True, "mask_rate": 0.05, "batch_size": 16}}
    packed = tiny(write_corpus(folder), trainer={"gradient_checkpointing": True})
    return {"masked_lm": packed, "masked_lm_rows": tiny(folder, data_loader=rows)}
