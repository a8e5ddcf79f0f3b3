import itertools
import random

from support import ROOT

from recipes.ranking.logs import Result
from recipes.ranking.propensities import write_propensities
from recipes.ranking.simulation import ClickSimulator, write_results
from utils.config.read import merge, read_config

OBJECTIVES = ["naive_pointwise", "naive_listwise", "two_tower", "ips_pointwise", "ips_listwise", "dla"]
TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 32}
BERT = {"model_type": "bert", "max_position_embeddings": 64, "initializer_range": 0.1}
WORDS = ["red", "blue", "wool", "silk", "hat", "coat", "warm", "long", "new", "soft"]


def write_logs(folder):
    """Lists of one to five documents, some with no click and some with no abstract."""
    rng, simulator = random.Random(0), ClickSimulator(top=5)

    def words(fewest, most):
        return " ".join(rng.choices(WORDS, k=rng.randint(fewest, most)))

    judged = [
        [Result("", 0, str(n), query, words(1, 3), words(0, 8), grade=rng.randint(0, 4)) for _ in range(1 + n % 5)]
        for n, query in enumerate(words(1, 3) for _ in range(9))
    ]
    write_results(folder / "judgments.csv", itertools.chain(*judged), [*Result._fields[2:6], "grade"])
    write_propensities(folder / "propensities.csv", simulator.propensities())
    for split, showings in {"train": range(3), "valid": [3], "test": [4]}.items():
        write_results(folder / f"{split}.csv", simulator.simulate(judged, showings))
    return folder


def tiny(data_dir, objective="two_tower", **arguments):
    """`arguments` are the loader's."""
    given = {"data_dir": str(data_dir), "objective": objective, "batch_size": 5, "eval_batch_size": 4, "max_length": 14}
    given |= {"propensities": "propensities.csv", "score_trained_rows": True}  # the splits have the same queries
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": None, "architecture": BERT | TINY}},
        "tokenizer": {"type": "word", "args": {"vocab_size": 4000, "lowercase": True}},
        "optimizer": {"args": {"lr": 2e-3}},
        "data_loader": {"args": given | arguments},
        "trainer": {"epochs": 1, "tensorboard": False, "log_every": 2, "monitor": "min val_loss"},
    }
    return merge(read_config(ROOT / "configs/ranking.json"), small)


def configs(folder):
    """Between them, a loss by query and one by row, every part of the model, and a position table left unused."""
    dla = merge(tiny(write_logs(folder), "dla", masked_lm=True), {"loss": {"args": {"normalize": True}}})
    return {"ranking_dla": dla, "ranking_ips": tiny(folder, "ips_pointwise")}
