"""Which models already do their job before the first step, and warnings about models that never will."""

import pytest
import tiny_classifier as classification
import torch
import toys
import transformers
from support import WORDS, toy_config
from trials import configs_of

import data_loader as module_data
import model as module_model
from model.model import TextClassifier
from parse_config import ConfigParser
from recipes.ranking.cross_encoder import CrossEncoder
from utils.config.read import merge

SIZE = {key: value for key, value in classification.TINY_BERT.items() if key != "model_type"}


def starts_trained(config, init=None):
    with ConfigParser(config, init=init) as parser:
        parser.init_obj("data_loader", module_data)
        return parser.init_obj("model", module_model).starts_trained


def saved(folder, model_class, labels=("LABEL_0",)):
    config = transformers.BertConfig(**SIZE, vocab_size=32, id2label=dict(enumerate(labels)))
    model_class(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("recipe", ["classification", "masked_lm", "generation", "infilling", "ranking", "tagging"])
def test_each_recipe_starts_trained_from_its_own_export_or_checkpoint(project, recipe):
    config = next(iter(configs_of(recipe, project.root).values()))
    assert not starts_trained(config)
    run = project.train(config, "--set", "trainer.epochs=null", "--set", "trainer.max_steps=1").folder
    assert starts_trained(config, init=run)

    project.run("export", "-r", run, "-o", project.root / "exported")
    named = {"model": {"args": {"name": str(project.root / "exported"), "architecture": None}}, "tokenizer": None}
    assert starts_trained(merge(config, named))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["cats", "dogs", "fish"], True),
        (["Fish", "Cats", "Dogs"], True),
        (["LABEL_0", "LABEL_1", "LABEL_2"], True),
        (["cats", "dogs", "birds"], False),
        (["cats", "dogs"], False),
        (["LABEL_0", "LABEL_1"], False),
    ],
)
def test_a_head_counts_only_for_the_labels_that_it_learnt(tmp_path, labels, expected):
    name = saved(tmp_path, transformers.BertForSequenceClassification, labels)
    assert TextClassifier(list(WORDS), name).starts_trained is expected


def test_a_new_head_does_not_start_trained_unless_only_training_uses_it(tmp_path):
    body = saved(tmp_path / "body", transformers.BertModel)
    assert not TextClassifier(list(WORDS), body).starts_trained
    assert not CrossEncoder(None, body).starts_trained

    ranker = saved(tmp_path / "ranker", transformers.BertForSequenceClassification)
    model = CrossEncoder(None, ranker, masked_lm=True)
    assert model.starts_trained
    model.own_head = torch.nn.Linear(2, 2)
    assert not model.starts_trained


def test_init_does_not_start_trained_on_other_labels(project, topics):
    config = classification.tiny(topics)
    run = project.train(config).folder
    reordered = merge(config, {"data_loader": {"args": {"label_names": ["fish", "cats", "dogs"]}}})
    assert starts_trained(reordered, init=run)
    for file in topics.iterdir():
        file.write_text(file.read_text().replace("cats", "zebras"))
    assert not starts_trained(config, init=run)
    assert not starts_trained(merge(config, {"data_loader": {"args": {"label_names": [*WORDS, "zebras"]}}}), init=run)


@pytest.mark.parametrize("count", [-1, 0])
def test_no_layers_is_refused(project, topics, count):
    setting = "model.args.architecture.num_hidden_layers"
    assert setting in project.refused(classification.tiny(topics), "--set", f"{setting}={count}")


def test_nll_loss_is_quiet_about_log_probabilities(project, monkeypatch):
    forward = toys.ToyModel.forward
    monkeypatch.setattr(toys.ToyModel, "forward", lambda self, data: forward(self, data).log_softmax(1))
    assert "nll_loss needs" not in project.train(toy_config(loss="nll_loss")).err
