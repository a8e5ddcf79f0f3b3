"""The classification recipe, end to end through the three scripts."""

import json
import shutil

import edits
import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, f1_score
from support import ROOT, WORDS, assert_same_run, finish, last, load, records, topic_rows, write_csv
from tiny_classifier import TINY_BERT, tiny

import data_loader as module_data
import model as module_model
from model.model import TextClassifier
from parse_config import ConfigParser
from utils.config.read import merge, read_config
from utils.errors import ConfigError, DataError
from utils.stored_tokenizer import tokenizer_from_data

LONG = {"epochs": 12, "early_stop": None}


def loader_of(config):
    return ConfigParser(config, training=False).init_obj("data_loader", module_data)


def as_pretrained(checkpoint, folder, **labels):
    """A checkpoint as a folder that plain transformers loads."""
    saved = load(checkpoint)
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**saved["model"]["stored_config"] | labels)
    )
    model.load_state_dict({key.removeprefix("transformer."): value for key, value in saved["state_dict"].items()})
    model.save_pretrained(folder)
    tokenizer_from_data(saved["tokenizer"]).save_pretrained(folder)
    return {"model": {"args": {"name": str(folder), "architecture": None}}, "tokenizer": None}


@pytest.fixture
def trained(project, topics):
    return project.train(tiny(topics, trainer=LONG)).folder


def test_train_test_and_predict(project, trained):
    result = project.run("test", "-r", trained)
    scores, rows = json.loads(result.out), records(trained / "test/predictions.jsonl")
    assert scores == json.loads((trained / "test/metrics.json").read_text())
    assert [(row["text"], row["label"]) for row in rows] == topic_rows(18, 2)
    actual, predicted = ([row[key] for row in rows] for key in ("label", "prediction"))
    assert scores["accuracy"] == accuracy_score(actual, predicted) > 0.9
    assert scores["macro_f1"] == pytest.approx(f1_score(actual, predicted, average="macro"))

    as_pretrained(trained / "model_best.pth", project.root / "plain")
    pipeline = transformers.pipeline("text-classification", str(project.root / "plain"), top_k=None, device="cpu")
    texts = ["bark puppy", "my very small old kitten is near the paw and a whisker", "swim"]
    for text, row in zip(texts, project.run("predict", "-r", trained, *texts).rows, strict=True):
        expected = {entry["label"]: entry["score"] for entry in pipeline([text])[0]}
        assert row["probabilities"] == pytest.approx(expected, abs=1e-5)
        assert (row["text"], row["prediction"]) == (text, next(iter(expected)))


@pytest.mark.exhaustive
def test_a_checkpoint_alone_predicts_in_an_ascii_locale_with_no_network(project, trained, topics):
    expected = project.run("predict", "-r", trained, "bark 한글").rows
    path = shutil.copy(trained / "model_best.pth", project.root / "모델 [1].pth")
    write_csv(project.root / "입력.csv", [["bark 한글"]], ["Text"])
    shutil.rmtree(topics), shutil.rmtree(project.saved)
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "HF_HUB_OFFLINE": "1"}
    jobs = [["predict", "-r", path, "bark 한글"], ["predict", "-r", path, "--data", project.root / "입력.csv"]]
    output = finish(project.launch(*jobs, env=env))
    assert [json.loads(line) for line in output.splitlines() if line.startswith("{")] == expected * 2


def test_predicting_a_file_keeps_every_row_in_order(project, trained):
    texts = ["purr " * 40, "", "fin gill", "bark"]
    write_csv(project.root / "new.csv", enumerate(texts), ["id", "text"])
    (project.root / "new.txt").write_text("\n".join(texts))
    for name in ("new.csv", "new.txt"):
        result = project.run("predict", "-r", trained, "--data", project.root / name, "-o", project.root / "out.jsonl")
        assert [row["text"] for row in records(project.root / "out.jsonl")] == [text.strip() for text in texts]
        assert "1 inputs are empty" in result.err


def test_label_names_are_saved(project, trained):
    rows = [row for row in topic_rows(18, 2) if row[1] != "cats"][::-1]
    file, out = write_csv(project.root / "two.csv", rows), project.root / "out"
    assert json.loads(project.run("test", "-r", trained, "--data", file, "-o", out).out)["accuracy"] > 0.9
    assert [row["label"] for row in records(out / "predictions.jsonl")] == [label for _, label in rows]
    write_csv(file, [*rows[:2], ["tweet", "birds"]])
    assert "two.csv, line 4: the label 'birds'" in project.refused("-r", trained, "--data", file, script="test")
    reordered = 'data_loader.args.label_names=["fish","cats","dogs"]'
    assert "cannot change" in project.refused("-r", trained, "--set", reordered, script="test")


def test_testing_uses_the_loader_settings_of_the_checkpoint(project, topics):
    config = tiny(topics, data_loader={"args": {"max_length": 5}, "data_files": {"test": "valid.csv"}})
    folder = project.train(config).folder
    validation = last(folder)["scores"]["val_loss"]
    assert json.loads(project.run("test", "-r", folder).out)["loss"] == validation
    assert (
        json.loads(project.run("test", "-r", folder, "--set", "data_loader.args.max_length=20").out)["loss"]
        != validation
    )


def test_one_file_is_split_by_class_and_tested_on_its_held_out_part(project, topics):
    file = write_csv(project.root / "mine.csv", sorted(topic_rows(90, 7), key=lambda row: row[1]))
    folder = project.train(tiny("nowhere"), "--data", file).folder
    result = project.run("test", "-r", folder)
    assert "scores on the validation data" in result.err
    assert json.loads(result.out)["loss"] == last(folder)["scores"]["val_loss"]
    assert sorted(row["label"] for row in records(folder / "test/predictions.jsonl")) == sorted([*WORDS] * 3)
    changes = [{"seed": 1}, {"seed": 2}, {"data_loader": {"args": {"split_seed": 2}}}]
    splits = [loader_of(merge(last(folder)["config"], change)).held_out.tolist() for change in changes]
    assert splits[0] == splits[1] != splits[2]


def test_a_json_file_of_splits_needs_no_other(project):
    splits = {
        name: [{"text": t, "label": y} for t, y in topic_rows(n, n)]
        for name, n in [("train", 30), ("dev", 6), ("test", 9)]
    }
    (file := project.root / "all.json").write_text(json.dumps(splits))
    loader = loader_of(tiny(".", data_loader={"data_files": {"train": str(file), "valid": None, "test": None}}))
    assert (loader.n_samples, loader.split_validation().n_samples) == (30, 6)
    folder = project.train(tiny("nowhere"), "--data", file).folder
    project.run("test", "-r", folder)
    assert len(records(folder / "test/predictions.jsonl")) == 9


def test_pairs(project):
    rows = [
        (text, other, label) for (text, _), (other, label) in zip(topic_rows(60, 0)[1:], topic_rows(59, 1), strict=True)
    ]
    file = write_csv(project.root / "pairs.csv", rows, ["text", "second", "label"])
    config = tiny(".", data_loader={"args": {"pair_column": "second", "max_length": 32}})
    folder = project.train(config, "--data", file).folder
    loader = loader_of(last(folder)["config"])
    (data, _), expected = next(iter(loader.for_inputs(["purr paw", "bark"]))), loader.tokenizer("purr paw", "bark")
    assert {key: value[0].tolist() for key, value in data.items()} == dict(expected)
    assert expected["token_type_ids"] == [0, 0, 0, 0, 1, 1]
    assert [row["pair"] for row in project.run("predict", "-r", folder, "a", "b", "c", "d").rows] == ["b", "d"]
    assert "two texts" in project.refused("-r", folder, "a", script="predict")


def on_every_row(file):
    """With so few different texts, none can be spared for validation."""
    return (
        "--data",
        file,
        "--set",
        f"data_loader.data_files.valid={file}",
        "--set=data_loader.args.score_trained_rows=true",
    )


def test_multi_label(project):
    texts = {"purr": "cats", "bark": '["dogs"]', "purr bark": "cats, dogs", "bark purr": "['dogs', 'cats']", "the": ""}
    file = write_csv(project.root / "tags.csv", list(texts.items()) * 12)
    config = tiny(
        ".", data_loader={"type": "MultiLabelLoader"}, trainer=LONG | {"epochs": 25, "monitor": "min val_loss"}
    )
    assert "binary_cross_entropy" in project.refused(config, "--data", file)
    folder = project.train(config | {"loss": "binary_cross_entropy"}, *on_every_row(file)).folder
    predictions = [row["prediction"] for row in project.run("predict", "-r", folder, *texts).rows]
    assert predictions == [["cats"], ["dogs"], ["cats", "dogs"], ["cats", "dogs"], []]


REGRESSION = {"data_loader": {"type": "TextRegressionLoader"}, "loss": "mse_loss", "metrics": ["pearson", "spearman"]}


def test_regression_with_decimal_commas(project):
    file = write_csv(project.root / "n.csv", [["purr", "3,5"], ["bark", "-1"], ["fin", "1,250"]] * 20, delimiter=";")
    config = tiny(".", **REGRESSION, trainer={"epochs": 25, "early_stop": None, "monitor": "min val_loss"})
    rows = project.run("predict", "-r", project.train(config, *on_every_row(file)).folder, "purr", "bark", "fin").rows
    assert [row["prediction"] for row in rows] == pytest.approx([3.5, -1, 1.25], abs=0.2)


@pytest.mark.parametrize(
    "value, words", [("1,250", "thousands"), ("nan", "number"), ("high", "number"), ("1_0", "number")]
)
def test_a_target_that_is_no_clear_number(project, value, words):
    file = write_csv(project.root / "n.csv", [["purr", "1.5"], ["bark", value]])
    assert words in project.refused(tiny(".", **REGRESSION), "--data", file).partition("line 3: ")[2]


LOADERS = ["TextClassificationLoader", "MultiLabelLoader", "TextRegressionLoader"]
EXTRA = {"extra_inputs": ["price"], "extra_targets": ["weight"]}
PRICED_ROWS = [["purr", 0, 0.25, 2], ["bark fin", 1, -0.9, 0.5], ["paw", 1, 1.7, 1]]


def priced(folder, rows=PRICED_ROWS, kind=LOADERS[0], **args):
    """A config for `rows`, which serve for every split."""
    write_csv(folder / "priced.csv", rows, ["text", "label", "Price", "weight"])
    files = dict.fromkeys(["train", "valid", "test"], "priced.csv")
    config = tiny(folder, data_loader={"args": args | {"score_trained_rows": True}, "data_files": files})
    config["data_loader"]["type"] = kind
    return config


@pytest.mark.parametrize(
    "kind, labels", [(LOADERS[0], [0, 1, 1]), (LOADERS[1], [[1.0, 0], [0, 1], [0, 1]]), (LOADERS[2], [0.0, 1, 1])]
)
def test_extra_columns_arrive_as_floats(tmp_path, kind, labels):
    data, target = loader_of(priced(tmp_path, kind=kind, **EXTRA)).load(np.arange(3), epoch=1)
    torch.testing.assert_close(data["price"], torch.tensor([0.25, -0.9, 1.7]))
    torch.testing.assert_close(target, {"labels": torch.tensor(labels), "weight": torch.tensor([2, 0.5, 1])})
    assert "weight" not in data
    assert data["input_ids"].dtype == torch.int64


@pytest.mark.parametrize("setting", EXTRA)
def test_an_extra_value_that_is_no_number_is_named(tmp_path, setting):
    config = priced(tmp_path, [*PRICED_ROWS, ["fin", 0, "cheap", 1]], **{setting: ["price"]})
    with pytest.raises(DataError, match="line 5: 'price' should be a number"):
        loader_of(config)


def test_collate_pads_rows_and_stacks_single_values(tmp_path):
    loader = loader_of(priced(tmp_path, pad_multiple=4))
    first = {"input_ids": np.array([5, 6]), "idf": np.array([0.25, 0.9]), "age": 1.7, "shop": np.int32(3)}
    second = {"input_ids": np.array([7]), "idf": np.array([1.5]), "age": 2, "shop": np.int32(4)}
    data, _ = loader.collate([(first, 0), (second, 1)])
    torch.testing.assert_close(data["idf"], torch.tensor([[0.25, 0.9, 0, 0], [1.5, 0, 0, 0]]))
    torch.testing.assert_close(data["age"], torch.tensor([1.7, 2]))
    torch.testing.assert_close(data["shop"], torch.tensor([3, 4]))


@pytest.mark.parametrize(
    "kind, logits, predictions",
    [
        (LOADERS[0], [[1.0, 2], [3, -1]], ["1", "0"]),
        (LOADERS[1], [[1.0, 2], [-3, -1]], [["0", "1"], []]),
        (LOADERS[2], [[1.5], [-3]], [1.5, -3]),
    ],
)
def test_predictions_are_read_from_a_dict_output(tmp_path, kind, logits, predictions):
    loader = loader_of(priced(tmp_path, kind=kind, extra_targets=["weight"]))
    output = {"hidden": torch.ones(2, 5), "logits": torch.tensor(logits)}
    rows = loader.readable(output, loader.load(np.arange(2), epoch=1))
    assert [row["prediction"] for row in rows] == predictions


def test_the_stock_model_and_loss_refuse_extra_columns(project):
    message = project.refused(priced(project.root, extra_inputs=["price"]))
    assert "does not use the input 'price'. Subclass" in message
    assert "write a loss" in project.refused(priced(project.root, extra_targets=["weight"]))


def test_keywords_of_the_transformer_still_reach_it():
    model = TextClassifier(["a", "b"], architecture=TINY_BERT | {"vocab_size": 9}).eval()
    inputs = {"input_ids": torch.tensor([[1, 2]]), "position_ids": torch.tensor([[7, 3]]), "output_attentions": False}
    torch.testing.assert_close(model(**inputs), model.transformer(**inputs).logits)
    with pytest.raises(ConfigError, match="'kwargs'"):
        model(**inputs, kwargs=torch.ones(1))


def test_the_documented_model_and_loss_learn_from_extra_columns(project, monkeypatch):
    headings = ["An extra input column", "Weights for examples or classes"]
    code = "".join(edits.sections()[heading][0][1] for heading in headings)
    exec(code, defined := {"__name__": "model"})
    for name in ("PricedClassifier", "WeightedRows"):
        monkeypatch.setattr(module_model, name, defined[name], raising=False)

    # Only the price tells the label. Most rows say the opposite, and have no weight.
    rows = [["purr", "dear", 9, 1], ["purr", "cheap", -9, 1]] * 8
    rows += [["purr", "cheap", 9, 0], ["purr", "dear", -9, 0]] * 12
    config = priced(project.root, rows, **EXTRA)
    own = {"model": {"type": "PricedClassifier"}, "loss": "WeightedRows"}
    folder = project.train(merge(config, own | {"trainer": LONG | {"monitor": "min val_loss"}}), "--lr", 0.05).folder
    assert json.loads(project.run("test", "-r", folder).out)["accuracy"] == 16 / 40

    file = write_csv(project.root / "new.csv", [["purr", -9], ["purr", 9]], ["text", "price"])
    assert [row["prediction"] for row in project.run("predict", "-r", folder, "--data", file).rows] == ["cheap", "dear"]
    assert "Give a file" in project.refused("-r", folder, "purr", script="predict")
    write_csv(file, [["purr", 1], ["purr", ""]], ["text", "price"])
    assert "line 3: 'price' should be a number" in project.refused("-r", folder, "--data", file, script="predict")


def test_numeric_labels_are_one_class_however_written_and_keep_their_order(tmp_path):
    values = [10, "10", 2.0, "2.0", 1, -1, "007", "NA", "null", True, "a b", "a\xa0 b"]
    (tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"text": 12, "label": value}) for value in values))
    every_label = {"args": {"ignore_labels": []}, "data_files": {"train": "train.jsonl", "valid": None}}
    loader = loader_of(tiny(tmp_path, data_loader=every_label))
    assert loader.label_names == ["-1", "1", "2", "007", "10", "NA", "a b", "null", "true"]
    assert loader.label_counts == [1, 1, 2, 1, 2, 1, 2, 1, 1]


def test_balanced_sampling_evens_out_training_only(tmp_path):
    write_csv(tmp_path / "train.csv", [[f"w{n} w{n}", "cats" if n < 950 else "dogs"] for n in range(1000)])
    args = {"balanced": True, "validation_split": 0.2}
    loader = loader_of(tiny(tmp_path, data_loader={"args": args, "data_files": {"valid": None}}))
    drawn = [index for batch in loader.plan(1) for index in batch]
    assert len(drawn) == 800
    assert 350 < sum(index >= 950 for index in drawn) < 450
    assert not set(drawn) & set(loader.held_out)
    assert sum(target.sum() for _, target in loader.split_validation()) == 10


def test_empty_values_are_an_error_or_are_counted(project, topics):
    write_csv(topics / "train.csv", [*topic_rows(9, 0), [" ", "cats"], ["purr", ""]])
    assert "train.csv, line 11: 'text' is empty" in (message := project.refused(tiny(topics)))
    assert "skip_empty" in message
    assert "Skipped 2 rows" in project.train(tiny(topics), "--set", "data_loader.args.skip_empty=true").err


def test_truncated_texts_are_counted(project, topics):
    write_csv(topics / "train.csv", [*topic_rows(45, 0), ["paw " * 22, "cats"], ["paw " * 23, "cats"]])
    err = project.train(tiny(topics)).err
    assert "train: 1 of 47 texts are truncated" in err and "warning: " not in err


def test_data_that_moved_resumes_quietly_and_data_that_changed_is_named(project, topics):
    reference = project.train(tiny(topics)).folder
    first, second = (project.train_until(2, tiny(topics)).folder for _ in range(2))
    moved = ["--set", f"data_loader.args.data_dir={topics.rename(project.root / 'moved')}"]
    assert "warning: " not in project.train("-r", first, *moved).err
    assert_same_run(first, reference)
    write_csv(project.root / "moved/train.csv", topic_rows(7, 5))
    assert (
        f"data has changed since the checkpoint: {project.root}/moved/train.csv"
        in project.train("-r", second, *moved).err
    )


def test_a_head_for_other_labels_is_replaced(project, trained, topics):
    file = write_csv(project.root / "two.csv", [row for row in topic_rows(45, 8) if row[1] != "cats"])
    before = load(trained / "model_best.pth")
    pretrained = as_pretrained(trained / "model_best.pth", project.root / "plain")
    other = tiny(topics, model={"args": {"architecture": {"hidden_size": 64}}}, tokenizer={"type": "bpe"})
    for args in ([tiny(topics, **pretrained)], [other, "--init", trained]):
        result = project.train(*args, "--data", file, "--lr", 0)
        assert "classifier.weight" in result.err.partition("Newly initialised")[2]
        after = last(result.folder)
        assert after["state_dict"]["transformer.classifier.weight"].shape == (2, 16)
        assert tokenizer_from_data(after["tokenizer"]).vocab == tokenizer_from_data(before["tokenizer"]).vocab
        for key, value in before["state_dict"].items():
            assert "classifier" in key or torch.equal(value, after["state_dict"][key])


def test_testing_a_config_keeps_the_meaning_of_a_pretrained_head(project, trained, topics):
    names = dict(enumerate(["Dogs", "Fish", "Cats"]))  # the outputs for cats, dogs and fish, renamed
    pretrained = as_pretrained(trained / "model_best.pth", project.root / "plain", id2label=names, label2id=None)
    renamed = dict(zip(WORDS, map(str.lower, names.values()), strict=True))
    write_csv(topics / "test.csv", [(text, renamed[label]) for text, label in topic_rows(18, 2)])
    assert json.loads(project.run("test", tiny(topics, **pretrained)).out)["accuracy"] > 0.9


def test_init_keeps_the_meaning_of_the_head_or_says_that_it_cannot(project, trained, topics):
    reordered = tiny(topics, data_loader={"args": {"label_names": ["fish", "cats", "dogs"]}})
    folder = project.train(reordered, "--init", trained, "--lr", 0).folder
    expected = load(trained / "model_best.pth")["scores"]["val_loss"]
    assert last(folder)["scores"]["val_loss"] == pytest.approx(expected, rel=1e-5)
    file = write_csv(
        project.root / "new.csv", [(text, label.replace("cats", "zebras")) for text, label in topic_rows(30, 0)]
    )
    assert (
        "trained for cats, dogs, fish, not dogs, fish, zebras"
        in project.train(tiny(topics), "--init", trained, "--data", file).err
    )


def test_a_faulty_model_folder_is_named(project, trained, topics):
    config = tiny(topics, **as_pretrained(trained / "model_best.pth", folder := project.root / "plain"))
    assert "do_lower_cse" in project.refused(
        config | {"tokenizer": {"type": str(folder), "args": {"do_lower_cse": True}}}
    )
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert f"cannot load {folder}" in project.refused(config)
    (folder / "model.safetensors").unlink()
    torch.save(load(trained / "model_best.pth")["state_dict"], folder / "pytorch_model.bin")
    assert "lacks most" in project.refused(config)


def test_a_tokenizer_that_pads_on_the_left_does_not_shift_positions(project, trained, topics):
    config = tiny(topics, **as_pretrained(trained / "model_best.pth", folder := project.root / "plain"))
    left = config | {"tokenizer": {"type": str(folder), "args": {"padding_side": "left"}}}
    assert project.run("test", left).out == project.run("test", config).out


def test_settings_for_the_training_file_do_not_drop_rows_of_another(project, topics):
    (file := project.root / "titled.csv").write_text("A title\n\n" + (topics / "train.csv").read_text())
    folder = project.train(tiny(topics, data_loader={"args": {"skip_rows": 2}}), "--data", file).folder
    (project.root / "new.csv").write_text('text\npurr\n""\n\nfin\n')
    rows = project.run("predict", "-r", folder, "--data", project.root / "new.csv").rows
    assert [row["text"] for row in rows] == ["purr", "", "fin"]
    scores = project.run("test", "-r", folder).out
    file.write_text(file.read_text() + "bark,dogs\n")
    changed = project.run("test", "-r", folder)
    assert "The data has changed" in changed.err and changed.out == scores  # on the same held-out rows


def test_a_checksum_under_a_wrong_name_is_refused(project, topics):
    assert "'train.csv'" in project.refused(tiny(topics, data_loader={"args": {"sha256": {"trian.csv": "0"}}}))


SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
ARCHITECTURES = {
    "roberta": {"intermediate_size": 16, "type_vocab_size": 1},
    "distilbert": {"hidden_dim": 16},
    "modernbert": {"intermediate_size": 16},
    "gpt2": {},
    "llama": {"intermediate_size": 16},
    "t5": {"d_ff": 16, "d_kv": 8},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_other_architectures_ignore_padding(project, topics, kind):
    model = {"type": "TextClassifier", "args": {"architecture": {"model_type": kind, **SMALL, **ARCHITECTURES[kind]}}}
    folder = project.train(tiny(topics) | {"model": model}).folder
    alone, beside = (project.run("predict", "-r", folder, "purr", *more).rows[0] for more in ([], ["bark " * 15]))
    assert alone["probabilities"] == pytest.approx(beside["probabilities"], abs=1e-5)


def test_gradient_checkpointing_changes_nothing(project, topics, monkeypatch):
    config = tiny(topics, model={"args": {"architecture": {"hidden_dropout_prob": 0.1}}})
    layer, calls = transformers.models.bert.modeling_bert.BertIntermediate, []
    forward = layer.forward

    def counted(self, *args, **kwargs):
        calls.append(self.training and torch.is_grad_enabled())  # the check of the loss has no backward pass
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(layer, "forward", counted)
    monkeypatch.setattr("trainer.trainer.dry_run", lambda *_: None)  # and neither has this
    reference, plain = project.train(config).folder, sum(calls)
    assert_same_run(project.train(config, "--set", "trainer.gradient_checkpointing=true").folder, reference)
    assert sum(calls) == 3 * plain  # each layer ran twice


@pytest.mark.parametrize(
    "change, words",
    [
        ("model.args.architecture.num_hiden_layers=1", "'num_hidden_layers'"),
        ("model.args.architecture.model_type=brt", "'bert'"),
        ("model.args.architecture.hidden_size=wide", "architecture.hidden_size: expected"),
        ("model.args.architecture.hidden_size=15", "multiple of"),
        ("model.args.architecture.vocab_size=8", "room for 8"),
        ("model.args.trust_remote_code=true", "unknown key"),
        ("tokenizer.type=./nowhere/at/all", "no folder"),
        ("data_loader.args.max_length=33", "at most 32"),
        ("data_loader.args.max_length=2", "no room"),
        ("data_loader.args.max_lenght=9", "'max_length'"),
        ("data_loader.args.encodng=x", "'encoding'"),
        ("data_loader.args.colour=x", "data_loader.args.colour: unknown key"),
        ("data_loader.args.num_workers=many", "num_workers: expected"),
        ("data_loader.args.label_column=class", "no column 'class'"),
        ('data_loader.args.extra_inputs=["Label"]', "extra_inputs: 'Label' is"),
        ('data_loader.args.extra_targets=["text"]', "extra_targets: 'text' is"),
        ('data_loader.args.extra_inputs=["input_ids"]', "extra_inputs: 'input_ids' is"),
        ('data_loader.args.extra_targets=["labels"]', "extra_targets: 'labels' is"),
        ('data_loader.args.extra_inputs=["price"]', "no column 'price'"),
        ("data_loader.args.extra_inputs=price", "extra_inputs: expected"),
        ("data_loader.data_files.train=null", "data_files.train is missing"),
        ("tokenizer.args.vocabsize=9", "'vocab_size'"),
        ("tokenizer.type=wordpeice", "'wordpiece'"),
        ("model.args.name=some/model", "newly trained"),
        ("model.args.architecture.hidden_act=gleu", "gleu"),
        ("loss=accuracy", "Is it a metric"),
        ("tokenizer=null", "tokenizer.type is missing"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(project, topics, change, words):
    assert words in project.refused(tiny(topics), "--set", change)


def test_a_checkpoint_cannot_turn_on_remote_code(project, trained):
    (code := project.root / "code").mkdir()
    (code / "evil.py").write_text(f"open({str(code / 'ran')!r}, 'w')")
    saved, target = load(trained / "model_best.pth"), f"{code}--evil.Evil"
    remote = {"trust_remote_code": True, "auto_map": {"AutoTokenizer": [target, target], "AutoConfig": target}}
    remote["auto_map"]["AutoModelForSequenceClassification"] = target
    saved["model"]["stored_config"] |= remote | {"_attn_implementation_internal": "not-a-kernel"}
    settings = json.loads(saved["tokenizer"]["tokenizer_config.json"])
    saved["tokenizer"]["tokenizer_config.json"] = json.dumps(settings | remote)
    torch.save(saved, project.root / "theirs.pth")
    rows = project.run("predict", "-r", project.root / "theirs.pth", "purr").rows
    assert rows == project.run("predict", "-r", trained, "purr").rows
    assert not (code / "ran").exists()
    saved["tokenizer"]["../outside"] = ""
    torch.save(saved, project.root / "theirs.pth")
    assert "bad name" in project.refused("-r", project.root / "theirs.pth", "purr", script="predict")


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", pytest.param("distilbert/distilgpt2", marks=pytest.mark.exhaustive)],
)
def test_the_default_config_with_a_real_model(project, name):
    small = {"model": {"args": {"name": name}}, "data_loader": {"args": {"batch_size": 2}}}
    folder = project.train(merge(read_config(ROOT / "config.json"), small), "--debug").folder
    text = "Opens a café's 한글 socket."
    assert tokenizer_from_data(last(folder)["tokenizer"])(text) == transformers.AutoTokenizer.from_pretrained(name)(
        text
    )
    assert sum(project.run("predict", "-r", folder, text).rows[0]["probabilities"].values()) == pytest.approx(
        1, abs=1e-4
    )
    shutil.rmtree(project.saved)  # gigabytes


@pytest.mark.parametrize(
    "name, folder, sizes",
    [("banking77", "banking77", (9503, 500, 77)), ("korean_hate_speech", "korean-hate-speech", (7896, 471, 3))],
)
def test_the_configs_for_public_data_read_it(public_data, name, folder, sizes):
    here = {"data_loader": {"args": {"data_dir": str(public_data / folder)}}, "tokenizer": {"type": "word"}}
    here["model"] = {"args": {"name": None}}
    loader = loader_of(merge(read_config(ROOT / f"configs/{name}.json"), here))
    assert (loader.n_samples, loader.split_validation().n_samples, len(loader.label_names)) == sizes
