import json

import torch
import transformers
from support import ROOT, topic_rows, write_topics

from utils.config.read import merge, read_config
from utils.pretrained import UntrainedTokenizer
from utils.text.tokenizers import fit_tokenizer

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


def pretrained(root, kind="bert", mean=True, sizes=(), **changes):
    """The default config on the topics, with a random model that is saved as a pretrained one would be."""
    folder = root / f"base_{kind}"
    tokenizer = fit_tokenizer(UntrainedTokenizer("word", {}), lambda: (text for text, _ in topic_rows(90, 0)))
    fields = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "hidden_dim": 32}
    fields |= {f"{role}_token_id": 2 for role in ("bos", "eos", "cls", "sep")}
    torch.manual_seed(0)
    architecture = transformers.AutoConfig.for_model(**TINY_BERT | fields | dict(sizes) | {"model_type": kind})
    transformers.AutoModel.from_config(architecture).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": mean}))

    config = tiny(write_topics(root / "topics"), **changes) | {"tokenizer": None}
    config["model"]["args"] = {"name": str(folder)}
    return config


def configs(folder):
    loss = {"type": "WeightedCrossEntropy", "args": {"weights": [1, 5, 0.2], "label_smoothing": 0.1}}
    return {"classification": tiny(write_topics(folder), loss=loss, trainer={"epochs": 2})}
