from support import ROOT, write_topics

from utils.config.read import merge, read_config

KINDS = ["BLM", "LBLM", "InsT"]


def tiny(data_dir, kind="BLM", **changes):
    small = {
        "n_gpu": 0,
        "model": {"args": {"architecture": {"width": 16, "inner_width": 16, "heads": 2, "dropout": 0.0}}},
        "tokenizer": {"args": {"min_frequency": 1}},
        "data_loader": {"args": {"data_dir": str(data_dir), "batch_size": 8, "max_length": 16}},
        "optimizer": {"groups": []},
        "trainer": {"epochs": 1, "tensorboard": False},
    }
    config = merge(read_config(ROOT / "configs/infilling.json"), small)
    return merge(merge(config, {"model": {"type": kind}}), changes)


def configs(folder):
    write_topics(folder)
    return {f"infilling_{kind}": tiny(folder, kind) for kind in KINDS}
