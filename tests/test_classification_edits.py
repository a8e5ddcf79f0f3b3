"""Each edit in docs/editing.md, applied as printed, against the same thing written out by hand."""

import copy
import json
from unittest.mock import patch

import edits
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_run, finish, last, logged, topic_rows, write_csv
from tiny_classifier import tiny

import data_loader as module_data
import model as module_model
from parse_config import ConfigParser
from predict import load
from utils.config.read import merge

EMA, SECOND, UNFREEZE, ROWS, WEIGHTS, RDROP, FGM, COLUMN, TEMPERATURE, LOGGING = edits.sections()
LR, STEPS_PER_EPOCH, STEPS = 0.2, 4, 8


def config_for(project, heading):
    for seed, split in enumerate(("train", "valid", "test")):
        rows = [(*row, 0.25 + 0.65 * (n % 3), 1 + n % 4 * 1.5) for n, row in enumerate(topic_rows(29, seed))]
        write_csv(project.root / f"data/{split}.csv", rows, ("text", "label", "price", "weight"))
    config = tiny(
        project.root / "data",
        optimizer={"type": "SGD", "args": {"lr": LR, "momentum": 0.5}, "weight_decay": None},
        lr_scheduler={"type": "WarmupLinear", "args": {"warmup": 0}},
        trainer={"epochs": 2, "log_every": 1, "max_grad_norm": 1.0, "monitor": "min val_loss"},
    )
    if heading == RDROP:
        config["model"] = {"type": "ToyTwoViews"}
    return merge(config, edits.settings(heading))


def by_hand(config, heading):
    """The final weights, and what should be logged at each step."""
    parser = ConfigParser(config, training=False)
    loader, model = parser.init_obj("data_loader", module_data), parser.init_obj("model", module_model)
    model.train()
    log_temperature = torch.zeros((), requires_grad=True)
    everything = [*model.parameters(), log_temperature]
    optimizers = [torch.optim.SGD(everything, LR, momentum=0.5)]
    if heading == SECOND:
        head = model.transformer.classifier
        groups = [{"params": [head.weight], "weight_decay": 0.05}, {"params": [head.bias]}]
        body = model.transformer.bert.parameters()
        optimizers = [torch.optim.SGD(body, LR, momentum=0.5), torch.optim.SGD(groups, 0.1, momentum=0.9)]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: 1 - step / STEPS)

    def terms(data, target):
        logits = model(**data)
        if heading == ROWS:
            scores = []
            for label in range(3):
                predicted, actual = logits.softmax(1)[:, label], target == label
                scores.append(2 * predicted[actual].sum() / (predicted.sum() + actual.sum()))
            return {"loss": 1 - sum(scores) / 3}
        if heading == WEIGHTS:
            losses = F.cross_entropy(logits, target["labels"], reduction="none")
            return {"loss": losses @ target["weight"] / target["weight"].sum()}
        loss = F.cross_entropy(logits / log_temperature.exp() if heading == TEMPERATURE else logits, target)
        if heading == RDROP:
            p, q = (torch.distributions.Categorical(logits=x) for x in (logits, model(**data)))
            rdrop = (torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)).mean() / 2
            return {"loss": loss + rdrop, "main_loss": loss, "rdrop_loss": rdrop}
        return {"loss": loss}

    average, records = None, []
    for epoch in (1, 2):
        for data, target in loader:
            values = terms(data, target)
            values["loss"].backward()
            if heading == FGM:
                moved = copy.deepcopy(model)
                table = model.transformer.get_input_embeddings().weight
                moved.transformer.get_input_embeddings().weight.data += 0.1 * table.grad / table.grad.norm()
                extra = torch.autograd.grad(F.cross_entropy(moved(**data), target), list(moved.parameters()))
                for parameter, gradient in zip(model.parameters(), extra, strict=True):
                    parameter.grad += gradient
            if heading == UNFREEZE and epoch == 1:
                model.transformer.bert.zero_grad()
            torch.nn.utils.clip_grad_norm_(everything, 1.0)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            now = copy.deepcopy(model.state_dict())
            average = {name: 0.9 * (average or now)[name] + 0.1 * now[name] for name in now}
            if heading == LOGGING:
                values["head_norm"] = model.transformer.classifier.weight.square().sum().sqrt()
            records.append({name: value.item() for name, value in values.items()})
    return average if heading == EMA else model.state_dict(), records


def assert_as_by_hand(folder, expected):
    weights, records = expected
    torch.testing.assert_close(last(folder)["state_dict"], weights, rtol=1e-4, atol=1e-5)
    for name in records[0]:
        assert list(logged(folder, name).values()) == pytest.approx([r[name] for r in records], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("heading", edits.sections())
@pytest.mark.quick_cases(3)
def test_an_edit_is_right_whole_and_cut_and_across_a_resume(project, heading):
    config, cut = config_for(project, heading), ["--set", "trainer.micro_batch_size=3"]
    with edits.applied(heading):
        expected = by_hand(config, heading)
        whole = project.train(config, "--set", "trainer.micro_batch_padding=null")
        pieces = project.train(config, *cut).folder
        stopped = project.train_until(3, config, *cut).folder
        for step in (STEPS_PER_EPOCH, 6):
            project.train_until(step, "-r", stopped)
        project.train("-r", stopped)
        scores = json.loads(
            project.run("test", "-r", stopped / "checkpoint-step8.pth", "--data", project.root / "data/valid.csv").out
        )
    assert [line for line in whole.err.splitlines() if "warning" in line] == []
    assert_as_by_hand(whole.folder, expected)
    assert_as_by_hand(pieces, expected)
    assert_same_run(pieces, whole.folder, 1e-5)
    assert_same_run(stopped, pieces)
    assert scores["loss"] == pytest.approx(logged(pieces, "val_loss")[STEPS], rel=1e-5)


@pytest.mark.parametrize("strategies", [["ddp"], pytest.param(["zero", "fsdp"], marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_each_edit_is_right_in_two_processes_and_across_a_resume(project, strategies):
    """One launch for all, as starting it costs more than the runs."""
    jobs, expected = [], {}
    for number, heading in enumerate(edits.sections()):
        config = merge(config_for(project, heading), {"trainer": {"micro_batch_size": 3}})
        with edits.applied(heading):
            weights_and_records = by_hand(config, heading)
        jobs.append(["with", heading])
        for strategy in strategies:
            if strategy == "fsdp" and heading in (EMA, SECOND, LOGGING):  # they need whole weights, not shards
                continue
            run = [config, "--run-id", f"{number}{strategy}", "--set", f"trainer.strategy={strategy}"]
            jobs += [["stop-at", 6, *run], ["train", *run]]
            expected[project.saved / config["name"] / f"{number}{strategy}"] = weights_and_records
    assert "warning: The " not in finish(project.launch(*jobs, processes=2))
    for folder, weights_and_records in expected.items():
        assert_as_by_hand(folder, weights_and_records)


@pytest.mark.parametrize("pair", [(FGM, ROWS), (RDROP, ROWS), (FGM, TEMPERATURE), (SECOND, UNFREEZE)])
@pytest.mark.quick_cases(1)
def test_edits_go_together(project, pair):
    config = merge(config_for(project, pair[0]), edits.settings(pair[1]))
    with edits.applied(*pair):
        whole, cut = (project.train(config, "--set", f"trainer.micro_batch_size={n}").folder for n in (8, 3))
    assert_same_run(cut, whole, 1e-5)


def test_the_second_optimizer_is_unscaled_in_fp16(project):
    config = config_for(project, SECOND)
    with edits.applied(SECOND), patch("torch.autocast.__enter__", lambda self: self):  # so only the scaling differs
        with patch("torch.autocast.__exit__", lambda *_: None):
            folder = project.train(config, "--set", "trainer.precision=fp16").folder
        assert last(folder)["scaler"]["scale"] == 2**16
        assert_as_by_hand(folder, by_hand(config, SECOND))


def test_an_extra_column_reaches_predictions_and_the_export(project):
    file = write_csv(project.root / "new.csv", [("my cat", 0.25), ("my cat", 1.7)], ("text", "price"))
    with edits.applied(COLUMN):
        folder = project.train(config_for(project, COLUMN)).folder
        predictor = load(folder)
        rows = predictor.predict_file(file)
        exported = module_model.PricedClassifier.from_pretrained(project.export(folder)[0])
    inputs = predictor.tokenizer(["my cat"] * 2, return_tensors="pt")
    expected = exported(torch.tensor([0.25, 1.7]), **inputs).softmax(1)[:, 0].tolist()
    assert [row["probabilities"]["cats"] for row in rows] == pytest.approx(expected, abs=1e-5)
    assert abs(expected[0] - expected[1]) > 0.01


def test_each_edit_is_short():
    for heading, blocks in edits.sections().items():
        assert sum(bool(line.strip()) for _, text in blocks for line in text.splitlines()) <= 15, heading
