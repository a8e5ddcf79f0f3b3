"""A document that the weights have seen is not scored, by a masked LM or by a classifier that starts from one."""

import json
import os
from pathlib import Path

import pytest
import tiny_classifier
from support import ROOT, last, topic_rows, write_csv

import data_loader as module_data
from base.seen_rows import LEFT_OUT, is_seen
from parse_config import ConfigParser
from recipes.masked_lm.tests.tiny import tiny, write_corpus
from utils.config.read import read_config

ONE_FILE = {"valid": None, "test": None}


def write(path, texts):
    path.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
    return path


def loader_of(config, init=None):
    return ConfigParser(config, init=init, training=False).init_obj("data_loader", module_data)


@pytest.mark.parametrize("pack", [True, False])
def test_trained_documents_and_their_copies_are_not_scored(project, pack):
    corpus = write_corpus(project.root)
    trained, unseen = ((corpus / f"{split}.txt").read_text().splitlines() for split in ("train", "test"))
    # With every token chosen, the masks do not depend on a document's place.
    args = {"pack": pack, "mask_rate": 1, "mask_split": [1, 0, 0]}
    run = project.train(tiny(corpus, trainer={"max_steps": 1}, data_loader={"args": args})).folder
    (corpus / "train.txt").unlink()

    mixed = write(corpus / "mixed.txt", [trained[0], *unseen[:7], trained[1].upper(), *unseen[7:], trained[2]])
    expected = json.loads(project.run("test", "-r", run).out)
    assert json.loads(project.run("test", "-r", run, "--data", mixed).out) == pytest.approx(expected | {LEFT_OUT: 3})
    flags = ["--data", mixed, "--set", "data_loader.args.score_trained_rows=true"]
    assert json.loads(project.run("test", "-r", run, *flags).out)["loss"] != pytest.approx(expected["loss"])
    assert "score_trained_rows" in project.refused("-r", run, "--data", write(mixed, trained), script="test")


def test_a_classifier_holds_out_only_rows_that_pretraining_did_not_see(project):
    rows = topic_rows(60, 0)
    write(project.root / "train.txt", [text for text, _ in rows[:20]] + [text.upper() for text, _ in rows[20:40]])
    config = tiny(project.root, trainer={"max_steps": 1, "monitor": "off"}, data_loader={"data_files": ONE_FILE})
    run = project.train(config).folder

    write_csv(project.root / "train.csv", rows)
    data = {"args": {"validation_split": 15, "max_length": 64}, "data_files": ONE_FILE}
    held_out = loader_of(tiny_classifier.tiny(project.root, data_loader=data), run).held_out
    assert len(held_out) == 15
    assert min(held_out) >= 40


def test_a_document_with_no_tokens_shifts_no_key(project):
    corpus = write_corpus(project.root)
    tokenizer = loader_of(tiny(corpus)).tokenizer
    tokenizer.save_pretrained(corpus / "tokenizer")
    config = tiny(corpus, data_loader={"data_files": ONE_FILE | {"train": "ids.jsonl"}})
    keys = []
    for rows in ([[7, 8], [9]], [[7, 8], [tokenizer.pad_token_id], [9]]):
        write(corpus / "ids.jsonl", [json.dumps({"input_ids": ids}) for ids in rows])
        keys.append(loader_of(config | {"tokenizer": str(corpus / "tokenizer")}).trained_keys().tolist())
    assert keys[0] == keys[1]


@pytest.mark.parametrize("group_column", [None, "user"])
def test_init_holds_out_no_document_or_group_that_it_has_seen(project, group_column):
    rows = [(text, number // 2) for number, (text, _) in enumerate(topic_rows(60, 0))]
    write(project.root / "train.txt", [text for text, _ in rows[:40:2]])
    config = tiny(project.root, trainer={"max_steps": 1, "monitor": "off"}, data_loader={"data_files": ONE_FILE})
    first = project.train(config).folder
    assert "score_trained_rows" in project.refused(config, "--init", first, "--data", project.root / "train.txt")

    config["data_loader"]["data_files"]["train"] = write_csv(project.root / "all.csv", rows, ["text", "user"]).name
    config["data_loader"]["args"] |= {"validation_split": 10, "group_column": group_column}
    loader = loader_of(config, first)
    held_out = loader.split_validation().trained_keys()
    assert len(held_out) == 10
    assert len(loader.trained_keys()) == 50
    assert not is_seen(held_out, last(first)["seen"].numpy()).any()
    if group_column:
        texts = loader.tokenizer.batch_decode(list(loader.valid_dataset.rows), skip_special_tokens=True)
        assert set(texts) <= {text for text, _ in rows[40:]}

    second = project.train(config, "--init", first).folder
    resumed = ConfigParser(None, second, training=False).init_obj("data_loader", module_data)
    assert (resumed.split_validation().trained_keys() == held_out).all()


@pytest.mark.exhaustive
@pytest.mark.skipif("FIRELIGHTER_DATA" not in os.environ, reason="needs FIRELIGHTER_DATA")
def test_the_shipped_config_suits_a_real_corpus(project):
    file = Path(os.environ["FIRELIGHTER_DATA"], "wikitext-2/valid.txt")
    result = project.train_until(2, read_config(ROOT / "configs/masked_lm.json"), "--data", file)
    assert result.err.count("warning: ") == 1  # that of the stop
    assert "truncated" not in result.err
    loader = ConfigParser(None, result.folder, training=False).init_obj("data_loader", module_data)
    documents = sum(bool(line.strip()) for line in file.read_text("utf-8").splitlines())
    assert len(loader.trained_keys()) + len(loader.split_validation().trained_keys()) == documents
