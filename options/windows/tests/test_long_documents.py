import random

import pytest
import transformers
from support import FILLER, WORDS, assert_same_run, logged, write_csv
from tiny_classifier import pretrained

from options.windows import pooling
from predict import load


def documents(count, seed):
    """What tells the class comes long after the model's limit."""
    rng = random.Random(seed)
    labels = [list(WORDS)[index % 3] for index in range(count)]
    return [
        (" ".join(rng.choices(FILLER, k=rng.randint(30, 70)) + rng.choices(WORDS[label], k=20)), label)
        for label in labels
    ]


@pytest.fixture
def config(project):
    config = pretrained(project.root, data_loader={"args": {"windows": True}})
    for seed, (split, count) in enumerate({"train": 48, "valid": 30}.items()):
        write_csv(project.root / f"topics/{split}.csv", documents(count, seed))
    return config


def test_the_end_of_a_long_text_is_read_in_training_in_predicting_and_by_the_card(project, config):
    result = project.train(config)
    assert logged(result.folder, "val_accuracy")[0] > 0.85 and "are truncated" not in result.err
    truncated = project.train(config, "--set", "data_loader.args.windows=false").folder
    assert logged(truncated, "val_accuracy")[0] < 0.6

    texts = ["purr", " ".join(["bark"] * 22), " ".join(["bark"] * 23), *(text for text, _ in documents(3, 9))]
    folder, from_card = project.export(result.folder)
    for text, row in zip(texts, load(result.folder).predict(texts), strict=True):
        assert {each["label"]: each["score"] for each in from_card(text)} == pytest.approx(
            row["probabilities"], abs=1e-3
        )

    # 30 words are two windows of 15.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    halves = ["purr the a " * 5, "fin very old " * 5]
    logits = model(**transformers.AutoTokenizer.from_pretrained(folder)(halves, return_tensors="pt")).logits
    (row,) = load(result.folder).predict("".join(halves))
    assert row["probabilities"]["cats"] == pytest.approx(logits.mean(0).softmax(0)[0].item(), abs=1e-3)


def test_passes_that_are_run_again_give_the_same_gradient_and_a_resume_is_exact(project, config, monkeypatch):
    config |= {"optimizer": {"type": "SGD", "args": {"lr": 0.01}}, "lr_scheduler": None}
    config["trainer"]["fit_head"] = False
    whole = project.train(config).folder
    monkeypatch.setattr(pooling, "PASS_TOKENS", 100)
    in_parts = project.train(config).folder
    assert_same_run(in_parts, whole, 1e-5)
    stopped = project.train_until(2, config).folder
    project.train("-r", stopped)
    assert_same_run(stopped, in_parts)


def test_a_pass_that_is_run_again_has_the_same_dropout(project, config, monkeypatch):
    config["model"]["args"]["architecture"] = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    config["trainer"] |= {"fit_head": False, "max_steps": 2}
    monkeypatch.setattr(pooling, "PASS_TOKENS", 100)
    again = project.train(config).folder
    monkeypatch.setattr(pooling, "checkpoint", lambda function, part, **_: function(part))
    assert_same_run(again, project.train(config).folder, 1e-6)


def test_a_pair_is_refused(project, config):
    config["data_loader"]["args"] |= {"pair_column": "other", "data_dir": str(project.root)}
    write_csv(
        project.root / "pairs.csv", [(text, text, label) for text, label in documents(9, 0)], ["text", "other", "label"]
    )
    assert "windows" in project.refused(config, "--data", project.root / "pairs.csv")
