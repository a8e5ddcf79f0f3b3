import json
import random

from support import ROOT

from utils.config.read import merge, read_config

ARCHITECTURE = {
    "model_type": "bert",
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "hidden_size": 16,
    "intermediate_size": 32,
    "max_position_embeddings": 40,
    "initializer_range": 0.2,
    "attention_probs_dropout_prob": 0.0,
    "hidden_dropout_prob": 0.0,
}
FACTS = {"where ?": ["Oslo", "New York", "Lima"], "who ?": ["Ada", "Grace Hopper"], "on which day ?": ["Monday"]}
FILLER = ["we", "met", "at", "noon", "with", "some", "friends", "in", "town", "."]


def paragraphs(count, seed):
    """As SQuAD 2.0 has them. Each has two questions, and some of those have no answer."""
    rng = random.Random(seed)
    found = []
    for number in range(count):
        told = {question: rng.choice(FACTS[question]) for question in rng.sample(list(FACTS), 2)}
        parts = [*told.values(), *rng.choices(FILLER, k=rng.randint(2, 12))]
        context = " ".join(rng.sample(parts, len(parts)))
        questions = []
        for place, question in enumerate(rng.sample(list(FACTS), 2)):
            texts = [told[question]] if question in told else []
            answers = [{"text": text, "answer_start": context.index(text)} for text in texts]
            questions.append(
                {"id": f"q{number}-{place}", "question": question, "answers": answers, "is_impossible": not answers}
            )
        found.append({"context": context, "qas": questions})
    return found


def write_squad(path, found):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": "v2.0", "data": [{"title": "Meetings", "paragraphs": found}]}))
    return path


def tiny(folder, **arguments):
    """The shipped config with a random model. `arguments` are the loader's. Longer contexts take several windows."""
    files = {}
    for seed, (split, count) in enumerate({"train": 12, "valid": 4, "test": 5}.items()):
        files[split] = write_squad(folder / f"{split}.json", paragraphs(count, seed)).name
    given = {"data_dir": str(folder), "batch_size": 6, "eval_batch_size": 4, "max_length": 15, "overlap": 3}
    small = {
        "n_gpu": 0,
        "model": {"args": {"name": None, "architecture": ARCHITECTURE}},
        "tokenizer": {"type": "word"},
        "data_loader": {"args": given | arguments, "data_files": files},
        "optimizer": {"args": {"lr": 0.02}},
        "trainer": {"epochs": 1, "tensorboard": False, "log_every": 2},
    }
    return merge(read_config(ROOT / "configs/question_answering.json"), small)


def configs(folder):
    return {"question_answering": tiny(folder)}
