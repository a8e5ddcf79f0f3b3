from support import ROOT, write_topics

from utils.config.read import merge, read_config

TINY_BERT = {
    "model_type": "bert",
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_size": 16,
    "intermediate_size": 32,
    "max_position_embeddings": 32,
    "initializer_range": 0.15,  # the usual 0.02 is far too small at this width
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def tiny(data_dir, **changes):
    """The default config, with a random model and a tokenizer trained on the spot."""
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": None, "architecture": TINY_BERT}},
        "tokenizer": {"type": "word"},
        "data_loader": {"args": {"data_dir": str(data_dir), "batch_size": 8, "max_length": 24}},
        "optimizer": {"args": {"lr": 0.01}},
        "trainer": {"epochs": 1, "tensorboard": False},
    }
    return merge(merge(read_config(ROOT / "config.json"), small), changes)


def configs(folder):
    loss = {"type": "WeightedCrossEntropy", "args": {"weights": [1, 5, 0.2], "label_smoothing": 0.1}}
    return {"classification": tiny(write_topics(folder), loss=loss, trainer={"epochs": 2})}
