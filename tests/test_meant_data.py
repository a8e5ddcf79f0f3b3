"""The classes and the splits are those that the user meant, or the run is refused with the setting that decides."""

import csv
import json
import shlex

import pandas
import pytest
from support import ROOT, last, topic_rows, write_csv, write_topics
from tiny_classifier import tiny

import data_loader as module_data
from model.model import TextClassifier
from parse_config import ConfigParser
from predict import load
from utils.config.read import merge, read_config
from utils.errors import DataError


def loader_of(root, labels, **args):
    rows = [(text, labels[number % len(labels)]) for number, (text, _) in enumerate(topic_rows(60, 0))]
    write_csv(root / "train.csv", rows)
    config = tiny(root, data_loader={"args": args, "data_files": {"valid": None, "test": None}})
    return ConfigParser(config, training=False).init_obj("data_loader", module_data)


@pytest.mark.parametrize(
    "odd", ["-1", "-", "?", "NA", "N/A", "#N/A", "None", "nan", "null", "<NA>", "n.a.", "--", "-999"]
)
def test_a_marker_of_a_missing_label_is_no_class(tmp_path, odd):
    with pytest.raises(DataError, match="ignore_labels"):
        loader_of(tmp_path, ["bad", "good", odd])
    assert loader_of(tmp_path, ["bad", "good", odd], ignore_labels=[odd]).label_names == ["bad", "good"]


@pytest.mark.parametrize(
    "labels",
    [
        *(
            ["bad", "good", odd]
            for odd in ["Good", "good.", "ｇｏｏｄ", "bad,good", "good,cheap", "bad/good", "bad good"]
        ),
        ["-1", "1", "2", "3"],
        [str(number / 7) for number in range(60)],
    ],
    ids=lambda labels: labels[2],
)
def test_doubtful_classes_are_refused_until_they_are_listed(tmp_path, labels):
    with pytest.raises(DataError, match="label_names"):
        loader_of(tmp_path, labels)
    assert len(loader_of(tmp_path, labels, label_names=labels).label_names) == len(labels)


@pytest.mark.parametrize("labels", [["-1", "1"], ["-1", "0", "1"], ["-", "+"], ["none", "hate"], ["good", "very good"]])
def test_real_label_sets_are_taken(tmp_path, labels):
    assert sorted(loader_of(tmp_path, labels).label_names) == sorted(labels)


@pytest.mark.parametrize("pattern", ["", "/*.csv"])
def test_a_folder_of_splits_is_followed(project, topics, pattern):
    folder = project.train(tiny(project.root), "--data", f"{topics}{pattern}").folder
    checkpoint = last(folder)
    assert (checkpoint["training_size"], checkpoint["validation_size"]) == (45, 21)
    project.run("test", "-r", folder)
    assert len((folder / "test/predictions.jsonl").read_text().splitlines()) == 18

    write_csv(topics / "more.csv", topic_rows(9, 8))
    assert "more.csv" in project.refused(tiny(project.root), "--data", f"{topics}{pattern}")


def test_shards_of_one_split_are_all_trained_on(project):
    for number in range(2):
        write_csv(project.root / f"contest/part-{number}.csv", topic_rows(30, number))
    assert last(project.train(tiny(project.root), "--data", project.root / "contest").folder)["training_size"] == 54


@pytest.mark.parametrize("name", ["split", "Data set"])
def test_a_column_of_splits_is_refused_with_a_setting_that_works(project, name):
    rows = [(*row, ["train", "Dev", "train", "test"][number % 4]) for number, row in enumerate(topic_rows(60, 0))]
    file = write_csv(project.root / "all.csv", rows, ["text", "label", name])
    message = project.refused(tiny(project.root), "--data", file)
    setting = shlex.split(message.partition("--set ")[2].partition(". split_values")[0])[0]
    checkpoint = last(project.train(tiny(project.root), "--data", file, "--set", setting).folder)
    assert (checkpoint["training_size"], checkpoint["validation_size"]) == (30, 15)


def test_a_row_of_totals_is_no_class(project):
    file = write_csv(project.root / "totals.csv", [*topic_rows(20, 0), ("Total", 20)])
    assert "line 22" in project.refused(tiny(project.root), "--data", file)


def test_a_config_s_own_file_is_not_taken_for_the_sample_s(tmp_path, monkeypatch):
    monkeypatch.chdir(write_topics(tmp_path))
    own = {"extends": str(ROOT / "config.json"), "data_loader": {"data_files": {"train": "train.csv"}}}
    (tmp_path / "mine.json").write_text(json.dumps(own))
    assert read_config("mine.json")["data_loader"]["data_files"] == {"train": str(tmp_path / "train.csv")}


def test_a_broken_test_file_is_found_before_training(project, topics):
    (topics / "test.csv").write_text("text,label\nthe paw, it is,cats\n")
    assert "test.csv, line 2" in project.refused(tiny(topics))


def test_an_unset_length_is_the_model_s(project):
    long = [(" ".join(["the"] * 25 + [text]), label) for text, label in topic_rows(30, 0)]
    config = tiny(project.root, model={"args": {"architecture": {"max_position_embeddings": 48}}})
    del config["data_loader"]["args"]["max_length"]
    result = project.train(config, "--data", write_csv(project.root / "long.csv", long))
    assert last(result.folder)["data_loader"]["max_length"] == 48
    assert "are truncated" not in result.err and "warning" not in result.err


def test_only_what_a_spreadsheet_would_run_is_guarded(project, topics):
    safe = ["-Xk3_aB9", "+1 202 555 0100", "+1 (202) 555", "-1e-05", "-.5", "@support it is late", "- first point"]
    run = ["=1+1", " =A1", "+SUM(1)", "@SUM(1)", "-2+3+cmd|' /C calc'!A0", "＝1", "\t=HYPERLINK(1)"]
    file = write_csv(project.root / "new.csv", [("purr", cell) for cell in safe + run], ["text", "id"])
    project.run("predict", "-r", project.train(tiny(topics)).folder, "--data", file, "-o", project.root / "out.csv")
    with (project.root / "out.csv").open(encoding="utf-8-sig", newline="") as written:
        assert [row["id"] for row in csv.DictReader(written)] == safe + [f"'{cell}" for cell in run]


@pytest.mark.parametrize("kind", [dict, pandas.DataFrame])
def test_a_table_in_memory_is_predicted_by_its_rows(project, topics, kind):
    rows = load(project.train(tiny(topics)).folder).predict(kind({"id": [7, 8, 9], "text": ["purr", "bark", "fin"]}))
    assert [(row["id"], row["text"]) for row in rows] == [(7, "purr"), (8, "bark"), (9, "fin")]


@pytest.mark.parametrize("kind", ["word", "wordpiece", "bpe"])
def test_a_new_tokenizer_holds_no_rare_word(project, kind):
    file = write_csv(project.root / "notes.csv", [*topic_rows(40, 0), ("my card is 4539148803436467", "cats")])
    config = merge(tiny(project.root), {"tokenizer": {"type": kind}, "trainer": {"max_steps": 1, "monitor": "off"}})
    folder = project.train(config, "--data", file, "--set", "data_loader.args.validation_split=0").folder
    assert "453914" not in last(folder)["tokenizer"]["tokenizer.json"]


@pytest.mark.parametrize("names", [("trainset", "testset"), ("TrainData", "TestData"), ("training", "holdout")])
def test_other_names_of_splits_are_known_and_their_test_rows_are_checked_first(project, names):
    for seed, name in enumerate(names):
        write_csv(project.root / f"set/{name}.csv", topic_rows(30, seed))
    assert last(project.train(tiny(project.root), "--data", project.root / "set").folder)["training_size"] == 27
    write_csv(project.root / f"set/{names[1]}.csv", [("the paw", "hares")])
    assert "hares" in project.refused(tiny(project.root), "--data", project.root / "set")

    rows = [(*row, ["", *names][number % 3]) for number, row in enumerate(topic_rows(30, 0))]
    file = write_csv(project.root / "all.csv", rows, ["text", "label", "part"])
    assert "split_column=part" in project.refused(tiny(project.root), "--data", file)


@pytest.mark.parametrize("kind", ["roberta", "mpnet"])
def test_an_unset_length_fits_a_model_whose_positions_start_late(project, kind):
    long = [(" ".join([text] + ["the"] * 60), label) for text, label in topic_rows(30, 0)]
    config = tiny(project.root, model={"args": {"architecture": {"model_type": kind, "max_position_embeddings": 48}}})
    del config["data_loader"]["args"]["max_length"]
    result = project.train(config, "--data", write_csv(project.root / "long.csv", long))
    assert last(result.folder)["data_loader"]["max_length"] == 46


def test_long_texts_go_through_a_cpu_a_few_at_a_time(project, monkeypatch):
    sizes = []
    forward = TextClassifier.forward

    def noting(self, **inputs):
        sizes.append(inputs["input_ids"].numel() * self.training)
        return forward(self, **inputs)

    monkeypatch.setattr(TextClassifier, "forward", noting)
    long = [(" ".join([text] + ["the"] * 600), label) for text, label in topic_rows(30, 0)]
    config = tiny(project.root, model={"args": {"architecture": {"max_position_embeddings": 512}}})
    config["data_loader"]["args"] |= {"max_length": None, "batch_size": 27}
    project.train(config, "--data", write_csv(project.root / "long.csv", long), "--set", "trainer.max_steps=1")
    assert max(sizes) == 4096
