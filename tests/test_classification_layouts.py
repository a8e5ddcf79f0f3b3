"""Labels as they are published, and classifiers as they are."""

import json

import pytest
import sentencepiece
import torch
import transformers
from support import FILLER, WORDS, last, records, topic_rows, write_csv
from tiny_classifier import TINY_BERT, tiny

from data_loader.data_loaders import TextClassificationLoader
from model.model import TextClassifier
from utils.errors import ConfigError, DataError
from utils.log import start_logging
from utils.pretrained import UntrainedTokenizer, load_tokenizer
from utils.text.tokenizers import fit_tokenizer

TEXTS = ["late and dented", "late", "dented", "fine"]


@pytest.fixture
def load(tmp_path):
    def load(kind, rows=None, header=("text", "label"), files="a.csv", **args):
        start_logging(main_process=True)
        if rows:
            write_csv(tmp_path / "a.csv", rows, header)
        tokenizer = UntrainedTokenizer("word", {"min_frequency": 1})
        return kind(tokenizer=tokenizer, data_files={"train": files}, data_dir=str(tmp_path), batch_size=2, **args)

    return load


@pytest.mark.parametrize("marker", [-1, "-"])
def test_a_marker_for_unlabelled_rows_is_refused_and_can_be_ignored(project, topics, marker):
    write_csv(topics / "train.csv", [*topic_rows(30, 0), ("purr bark", marker)])
    write_csv(topics / "test.csv", [*topic_rows(6, 9), ("bark purr", marker), ("fin", marker)])
    assert "ignore_labels" in project.refused(tiny(topics))
    result = project.train(tiny(topics), "--set", f"data_loader.args.ignore_labels={json.dumps([marker])}")
    assert "1 of 31 rows are left out" in result.err
    assert last(result.folder)["data_loader"]["label_names"] == ["cats", "dogs", "fish"]
    assert "2 of 8 rows are left out" in project.run("test", "-r", result.folder).err
    assert len(records(result.folder / "test/predictions.jsonl")) == 6


def test_joined_labels_are_refused_and_a_name_with_a_comma_is_not(load):
    with pytest.raises(DataError, match="MultiLabelLoader"):
        load(TextClassificationLoader, list(zip(TEXTS, ["0,2", "0", "2", "1"], strict=True)))
    load(TextClassificationLoader, list(zip(TEXTS, ["arts, music", "sport", "arts", "news"], strict=True)))


def test_several_fields_are_one_text(load):
    rows = [["Late", "by a week", "a"], ["", "fine", "b"]]
    loader = load(TextClassificationLoader, rows, ["title", "body", "label"], text_column=["title", "body"])
    assert [loader._texts(record) for record in loader.dataset.records] == [("Late\nby a week",), ("fine",)]
    assert loader.for_inputs(["Late by"]).dataset.lengths.tolist() == [4]


def test_a_config_is_tested_on_a_file_s_own_labels_without_its_training_file(project):
    file = write_csv(project.root / "mine.csv", [("late", "bad"), ("fine", "good")])
    project.run("test", tiny(project.root / "nowhere"), "--data", file, "-o", project.root / "out")
    assert set(records(project.root / "out/predictions.jsonl")[0]["probabilities"]) == {"bad", "good"}


def word_tokenizer():
    return fit_tokenizer(UntrainedTokenizer("word", {}), lambda: [*TEXTS, *FILLER, *WORDS["dogs"], *WORDS["fish"]] * 2)


def test_added_tokens_grow_the_embeddings(project, topics):
    tokenizer = word_tokenizer()
    old = TextClassifier(["a", "b"], architecture=TINY_BERT, tokenizer=tokenizer).transformer
    old.save_pretrained(folder := project.root / "bert")
    tokenizer.add_tokens(["<sku>"])
    tokenizer.save_pretrained(folder)
    config = tiny(topics, model={"args": {"name": str(folder), "architecture": None}}, tokenizer=None)
    result = project.train(config, "--lr", 0, "--set", 'tokenizer.args.add_tokens=["purr"]')
    assert "grow by 2 rows" in result.err
    grown = last(result.folder)["state_dict"]["transformer.bert.embeddings.word_embeddings.weight"]
    assert torch.equal(grown[:-2], old.get_input_embeddings().weight)
    _, predict = project.export(result.folder)
    (row,) = project.run("predict", "-r", result.folder, "<sku> purr").rows
    assert {entry["label"]: entry["score"] for entry in predict("<sku> purr")} == pytest.approx(
        row["probabilities"], 1e-4
    )


def test_relative_positions_take_a_longer_text():
    size = {
        key: TINY_BERT[key] for key in ("num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size")
    }
    size["max_position_embeddings"] = 8
    deberta = {"model_type": "deberta-v2", "position_biased_input": False, "pooler_hidden_size": 16}
    for architecture in (deberta, {"model_type": "llama", "num_key_value_heads": 2}):
        model = TextClassifier(["a", "b"], None, architecture | size, word_tokenizer(), max_length=20)
        assert model(input_ids=torch.full((1, 20), 5), attention_mask=torch.ones(1, 20)).isfinite().all()
    with pytest.raises(ConfigError, match="at most 8"):
        TextClassifier(["a", "b"], None, deberta | size | {"position_biased_input": True}, word_tokenizer(), 20)


@pytest.mark.pretrained
def test_bart_classifies_a_text_that_spells_its_end_token(project, topics):
    write_csv(topics / "train.csv", [("<s>bark</s> purr", "cats"), *topic_rows(7, 0)])
    sides = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    config = tiny(topics, tokenizer={"type": "FacebookAI/roberta-base"})
    config["model"]["args"]["architecture"] = {"model_type": "bart", "d_model": 4, **sides}
    folder = project.train(config).folder
    together = project.run("predict", "-r", folder, "a </s> b", "purr").rows
    assert together[0]["probabilities"] == pytest.approx(
        project.run("predict", "-r", folder, "a </s> b").rows[0]["probabilities"], 1e-4
    )


def test_kernels_from_the_hub_are_off_unless_asked_for_and_then_on_after_a_resume_too(project, topics, monkeypatch):
    tokenizer = word_tokenizer()
    TextClassifier(["a", "b"], architecture=TINY_BERT, tokenizer=tokenizer).transformer.save_pretrained(
        project.root / "bert"
    )
    tokenizer.save_pretrained(project.root / "bert")
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda self, on, *_: asked.append(on))
    config = tiny(topics, model={"args": {"name": str(project.root / "bert"), "architecture": None}}, tokenizer=None)
    project.train(config)
    assert asked == [False]
    project.train("-r", project.train_until(2, config, "--set", "trainer.use_kernels=true").folder)
    assert asked == [False, False, True, True]


def test_a_tokenizer_with_only_a_sentencepiece_model_loads(tmp_path, monkeypatch):
    with (tmp_path / "spm.model").open("wb") as file:
        options = {"vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS * 9), model_writer=file, **options)
    transformers.DebertaV2Config().save_pretrained(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path), "model.args.name")
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "spm.model"))
    assert tokenizer.tokenize("late and fine") == pieces.encode("late and fine", out_type=str)
