"""Distilling a classifier, against the same loss computed directly."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import ROOT, assert_same_run, finish, last, logged, topic_rows, write_csv
from tiny_classifier import TINY_BERT, tiny
from torch.distributions import Bernoulli, Categorical, kl_divergence

import predict
import train
from model.model import TextClassifier
from options.distillation import DistillationTrainer
from options.distillation.tests.teachers import (
    assert_resumes_and_cuts,
    assert_same_gradients,
    assert_same_in_two_processes,
    built,
    taught,
)
from parse_config import ConfigParser
from utils.config.read import merge
from utils.errors import ConfigError

# Another width, another tokenizer, dropout, and the labels in another order.
OTHER = {
    "model": {"args": {"architecture": TINY_BERT | {"hidden_size": 24, "hidden_dropout_prob": 0.3}}},
    "tokenizer": {"type": "bpe", "args": {"vocab_size": 300}},
    "data_loader": {"args": {"label_names": ["fish", "cats", "dogs"]}},
}


@pytest.fixture
def teacher(project, topics):
    return project.train(tiny(topics, **OTHER)).folder


@pytest.fixture
def unlabelled(topics):
    return write_csv(topics / "more.csv", [[text] for text, _ in topic_rows(30, 9)], ["text"])


def student_logits(trainer, texts):
    inputs = trainer.data_loader.tokenizer(texts, padding=True, return_tensors="pt")
    return trainer.model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])


@pytest.mark.parametrize("source", ["checkpoint", "name"])
def test_the_loss_and_gradients_are_those_of_the_formula(project, topics, teacher, unlabelled, source):
    place = teacher if source == "checkpoint" else project.export(teacher)[0]
    config = taught(tiny(topics, loss="cross_entropy"), unlabelled, weight=0.7, temperature=3, **{source: place})
    config["loss"] = "cross_entropy"
    with built(project, config) as trainer:
        rows = [*topic_rows(45, 0), *topic_rows(30, 9)]
        chosen = [0, 1, 5, 45, 50, 60, 74]
        texts = [rows[index][0] for index in chosen]
        names = ["cats", "dogs", "fish"]
        by_teacher = [[row["probabilities"][name] for name in names] for row in predict.load(teacher).predict(texts)]

        logits = student_logits(trainer, texts)
        own = F.cross_entropy(logits[:3], torch.tensor([names.index(rows[index][1]) for index in chosen[:3]]))
        soft = kl_divergence(Categorical(logits=torch.tensor(by_teacher).log() / 3), Categorical(logits=logits / 3))
        micro_batches = trainer.data_loader.micro_batches(np.array(chosen), 1, 0, 1)
        assert_same_gradients(trainer, micro_batches, 0.3 * own + 0.7 * 9 * soft.mean())


@pytest.mark.parametrize("kind", ["MultiLabelLoader", "TextRegressionLoader"])
def test_multi_label_and_regression_get_the_matching_loss(project, kind):
    is_number = kind == "TextRegressionLoader"
    rows = [(text, len(text) * 1000 if is_number else f"{label},{text[0] < 'm'}") for text, label in topic_rows(24, 0)]
    config = tiny(project.root, loss="mse_loss" if is_number else "binary_cross_entropy")
    config |= {"metrics": [], "test_metrics": []}
    config["trainer"]["monitor"] = "off"
    config["data_loader"] |= {"type": kind, "data_files": {"train": str(write_csv(project.root / "a.csv", rows))}}
    teacher = project.train(config).folder
    with built(project, taught(config, name=project.export(teacher)[0], weight=1)) as trainer:
        texts = [text for text, _ in rows[:5]]
        predictions = predict.load(teacher).predict(texts)
        logits = student_logits(trainer, texts)
        if is_number:
            errors = logits[:, 0] - torch.tensor([row["prediction"] for row in predictions])
            expected = errors.square().mean() / np.var([number for _, number in rows])
        else:
            names = trainer.data_loader.label_names
            by_teacher = torch.tensor([[row["probabilities"][name] for name in names] for row in predictions]).logit()
            expected = 4 * kl_divergence(Bernoulli(logits=by_teacher / 2), Bernoulli(logits=logits / 2)).mean()
        assert_same_gradients(trainer, trainer.data_loader.micro_batches(np.arange(5), 1, 0, 1), expected)


@pytest.mark.parametrize("strategies", [["ddp"], pytest.param(["zero", "fsdp"], marks=pytest.mark.exhaustive)])
def test_it_resumes_and_does_not_depend_on_the_hardware(project, topics, teacher, unlabelled, strategies):
    loss = {"type": "WeightedCrossEntropy", "args": {"weights": [1, 5, 0.2]}}
    config = taught(tiny(topics, loss=loss, trainer={"log_every": 1}), unlabelled, checkpoint=teacher)
    config["data_loader"]["args"]["batch_size"] = 4  # so that some steps have rows of one kind only
    reference = assert_resumes_and_cuts(project, config)
    assert last(reference)["step"] == 19
    assert_same_in_two_processes(project, config, reference, strategies)


def test_unlabelled_rows_go_with_one_file_and_with_workers(project, topics, teacher, unlabelled):
    config = taught(tiny(topics), checkpoint=teacher)
    grown = write_csv(topics / "grown.csv", [*topic_rows(45, 0), *topic_rows(9, 5)])
    flags = ["--data", grown, "--set", f"data_loader.data_files.unlabelled={unlabelled}"]
    result = project.train(config, *flags)
    assert "unlabelled examples join" in result.err
    assert_same_run(project.train(config, *flags, "--set", "data_loader.args.num_workers=2").folder, result.folder)


def test_a_script_that_leaves_out_the_teacher_is_told(project, topics, teacher, monkeypatch):
    config = taught(tiny(topics), checkpoint=teacher)
    monkeypatch.setattr(DistillationTrainer, "prepare_loader", lambda config, loader, device: loader)
    assert "prepare_loader" in project.refused(config)
    monkeypatch.setattr(ConfigParser, "trainer_class", lambda self, default: default)
    assert "config.trainer_class" in project.refused(config)


def test_the_loader_that_is_sent_to_workers_has_no_teacher(project, topics, teacher, unlabelled):
    with built(project, taught(tiny(topics), unlabelled, checkpoint=teacher)) as trainer:
        loader = trainer.data_loader
        pickled = pickle.dumps(loader)
        assert b"options.distillation.distillation" not in pickled
        assert b"TextClassifier" not in pickled
        assert loader.distillation is trainer.distillation
        added = loader.sampler[-3:]
        torch.testing.assert_close(pickle.loads(pickled).load(added, 1).data, loader.load(added, 1).data)


# Each is a line of trainer/trainer.py, and one to add after it.
EDITS = {
    '        self.stateful["loss"] = self.loss_fn\n': '        self.stateful["mine"] = {"steps": 0}\n',
    "        loss = self.backward(micro_batches)\n": '        self.stateful["mine"]["steps"] += 1\n',
    "        losses = self.loss_fn(output, batch.target)": '; losses["mine"] = output.square().mean()',
}


def test_edits_to_the_trainer_apply_with_a_teacher_too(project, topics, teacher):
    edited = shutil.copytree(ROOT / "trainer", project.root / "edited/trainer")
    source = (edited / "trainer.py").read_text(encoding="utf-8")
    for line, addition in EDITS.items():
        assert source.count(line) == 1
        source = source.replace(line, line + addition)
    (edited / "trainer.py").write_text(source, encoding="utf-8")

    script = f"import sys; sys.path.insert(0, {str(edited.parent)!r}); import train; train.main()"
    finish(project.start("-c", script, taught(tiny(topics), checkpoint=teacher), "--run-id", "edited"))
    folder = project.saved / "student/edited"
    assert last(folder)["stateful"]["mine"] == {"steps": 6}
    parts = [logged(folder, f"{name}_loss")[6] for name in ("main", "mine", "teacher")]
    assert min(parts) > 0
    assert logged(folder, "loss")[6] == pytest.approx(sum(parts))


def test_the_student_stands_alone(project, topics, teacher):
    folder = project.train(taught(tiny(topics), checkpoint=teacher)).folder
    loss, own, soft = (logged(folder, name)[6] for name in ("loss", "main_loss", "teacher_loss"))
    assert loss == pytest.approx(own + soft)
    assert min(own, soft) > 0
    assert set(last(folder)["stateful"]["teacher"]) == {"source", "checksum"}

    shutil.rmtree(teacher)
    scores = json.loads(project.run("test", "-r", folder, "--data", topics / "valid.csv").out)
    assert scores["loss"] == pytest.approx(logged(folder, "val_loss")[6])
    assert project.run("predict", "-r", folder, "purr").rows[0]["prediction"]
    assert project.export(folder)[1]("purr")


def test_the_teacher_runs_once_and_draws_no_random_numbers(project, topics, teacher, monkeypatch):
    monkeypatch.setenv("FIRELIGHTER_CACHE", str(project.root / "cache"))
    forward, seen = TextClassifier.forward, []

    def counted(self, **inputs):
        if self.transformer.config.hidden_size == 24:
            seen.append(len(inputs["input_ids"]))
        return forward(self, **inputs)

    monkeypatch.setattr(TextClassifier, "forward", counted)
    with_dropout = {"args": {"architecture": {"hidden_dropout_prob": 0.2}}}
    config = taught(tiny(topics, model=with_dropout, trainer={"epochs": 3}), checkpoint=teacher, weight=1e-9)
    folder = project.train(config).folder
    assert sum(seen) == 45
    alone = project.train(config, "--set", "trainer.teacher=null").folder
    torch.testing.assert_close(last(folder)["state_dict"], last(alone)["state_dict"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
@pytest.mark.quick_cases(1)
def test_damaged_logits_are_computed_again(project, topics, teacher, monkeypatch, byte):
    monkeypatch.setenv("FIRELIGHTER_CACHE", str(project.root / "cache"))
    config = taught(tiny(topics), checkpoint=teacher)
    reference = project.train(config).folder
    file, _ = (project.root / "cache").rglob("*.pt")
    logits = torch.load(file).numpy().tobytes()
    assert logits in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(logits, byte * len(logits)))
    assert_same_run(project.train(config).folder, reference)


def test_a_changed_teacher_is_refused_and_a_moved_one_is_not(project, topics, teacher):
    file = shutil.copy(teacher / "model_best.pth", project.root / "teacher.pth")
    config = taught(tiny(topics), checkpoint=file)
    reference = project.train(config).folder
    folder = project.train_until(2, config).folder

    other = project.train(tiny(topics, seed=1, **OTHER)).folder
    shutil.copy(other / "model_best.pth", file)
    assert "not those of the teacher that this run began with" in project.refused("-r", folder)
    assert "trainer.teacher cannot change" in project.refused("-r", folder, "--set", "trainer.teacher=null")
    project.train("-r", folder, "--set", f"trainer.teacher.checkpoint={teacher}")
    assert_same_run(folder, reference)


def test_an_untrusted_checkpoint_loads_no_teacher_unasked(project, topics, teacher):
    folder = project.train_until(2, taught(tiny(topics), checkpoint=teacher)).folder
    copy = shutil.copy(project.saved / "ckpt.pth", project.root / "copy.pth")
    shutil.rmtree(folder)
    assert "trainer.teacher.checkpoint: the checkpoint asks for" in project.refused("-r", copy)


def test_unlabelled_rows_that_are_scored_are_left_out(project, topics, teacher):
    rows = [*topic_rows(10, 9), *topic_rows(21, 1), *topic_rows(18, 2)]
    result = project.train(taught(tiny(topics), write_csv(topics / "all.csv", rows), checkpoint=teacher))
    assert "39 unlabelled rows are validation or test inputs" in result.err
    assert "10 unlabelled examples join the 45" in result.err


def test_labels_are_matched_by_name_or_refused(project, topics, teacher):
    exported = project.export(teacher)[0]
    config = taught(tiny(topics), name=exported)
    reference = project.train(config).folder
    unnamed = transformers.AutoConfig.from_pretrained(exported)
    unnamed.id2label = {number: f"LABEL_{number}" for number in range(3)}
    unnamed.save_pretrained(exported)
    assert "no output for cats, dogs" in project.refused(config)
    config["trainer"]["teacher"]["label_names"] = ["fish", "cats", "dogs"]
    assert_same_run(project.train(config).folder, reference)

    transformers.AutoModel.from_pretrained(exported).save_pretrained(exported)
    assert "no trained head" in project.refused(config)


@pytest.mark.parametrize(
    ("teacher_settings", "message"),
    [
        ({}, "needs either a checkpoint"),
        ({"checkpoint": "a", "name": "b"}, "needs either a checkpoint"),
        ({"checkpoint": "a", "wieght": 1}, "Did you mean 'weight'"),
        ({"checkpoint": "a", "weight": 2}, "trainer.teacher.weight"),
        ({"checkpoint": "a", "temperature": 0}, "trainer.teacher.temperature"),
        ({"checkpoint": "a", "joint": True}, "for models that generate"),
        ({"checkpoint": "nothing.pth"}, "trainer.teacher.checkpoint: "),
        ({"name": "./nothing"}, "trainer.teacher.name: there is no folder"),
    ],
)
def test_mistakes_are_named(project, topics, teacher_settings, message):
    assert message in project.refused(taught(tiny(topics), **teacher_settings))


def test_keep_layers_takes_those_layers_of_a_named_model_or_of_init(project, topics):
    deep = project.train(tiny(topics, model={"args": {"architecture": {"num_hidden_layers": 4}}})).folder
    exported = project.export(deep)[0]
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(exported)
    expected.bert.encoder.layer = torch.nn.ModuleList([expected.bert.encoder.layer[number] for number in (1, 3)])

    config = tiny(topics, optimizer={"args": {"lr": 0.0}, "groups": None}) | {"tokenizer": None}
    config["model"]["args"] = {"name": str(exported), "keep_layers": [1, 3]}
    by_name = project.train(config).folder
    with_lora = project.train(config, "--set", "model.args.lora={}").folder
    for folder in (by_name, with_lora, *(project.train(config, "--init", run).folder for run in (deep, by_name))):
        student = transformers.AutoModelForSequenceClassification.from_pretrained(project.export(folder)[0])
        torch.testing.assert_close(student.state_dict(), expected.state_dict(), atol=0, rtol=0)

    for wrong in ("[4]", "[]", "[1,1]", '{"encoder":[0]}', "2"):
        assert "model.args.keep_layers" in project.refused(config, "--set", f"model.args.keep_layers={wrong}")
    config["model"]["args"] = {"name": str(exported), "architecture": {"num_hidden_layers": 1}}
    query = "transformer.bert.encoder.layer.0.attention.self.query.weight"
    first_layer = torch.load(deep / "model_best.pth")["state_dict"][query]
    assert torch.equal(last(project.train(config).folder)["state_dict"][query], first_layer)


def test_what_would_go_wrong_in_silence_is_refused(project, topics, teacher, unlabelled):
    config = taught(tiny(topics), unlabelled, checkpoint=teacher)
    assert "missing.csv" in project.refused(config, "--set", "data_loader.data_files.test=missing.csv")
    assert "teacher.weight" in project.refused(taught(tiny(topics), checkpoint=teacher, weight=0))

    def weighted(output, target):
        return F.cross_entropy(output, target, weight=torch.tensor([1.0, 5.0, 9.0]))

    with pytest.raises(ConfigError, match="not a mean over rows, cannot go with"):
        train.train(
            merge(config, {"trainer": {"save_dir": str(project.saved)}}) | {"loss": "weighted"}, extra=[weighted]
        )

    exported = project.export(teacher)[0]
    config = taught(tiny(topics), name=exported)
    folder = project.train_until(2, config).folder
    described = json.loads((exported / "config.json").read_text())
    reordered = {"id2label": dict(zip("012", reversed(described["id2label"].values()), strict=True))}
    (exported / "config.json").write_text(json.dumps(described | reordered))
    assert "weights or labels" in project.refused("-r", folder)
    (exported / "config.json").write_text(json.dumps(described | {"problem_type": "multi_label_classification"}))
    assert "not the student's task" in project.refused(config)
