"""trainer.fit_head, mean pooling, class weights and the gentle warm-up, on tiny pretrained models."""

import json

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from support import assert_same_run, finish, last, load, logged, topic_rows, write_csv
from tiny_classifier import pretrained, tiny

import predict
from model import head_fit
from model.loss import cross_entropy
from model.lr_scheduler import WarmupLinear
from model.model import TextClassifier
from train import train
from utils.config.read import merge

STILL = {"optimizer": {"args": {"lr": 0}}}


def first(folder):
    return load(folder / "checkpoint-step0.pth")


def test_the_probe_is_scikit_learn_s_logistic_regression(project):
    model = TextClassifier(["a", "b", "c"], pretrained(project.root)["model"]["args"]["name"])
    rng = np.random.default_rng(0)
    labels = np.arange(150) % 3
    features = 5 + rng.normal(size=(150, 16)) + np.eye(3, 16)[labels]
    probe = head_fit.Probe(model, cross_entropy, torch.tensor(features), torch.tensor(labels))
    weights, penalty = probe.fit_best()
    probe.set_head(weights)
    reference = LogisticRegression(C=1 / penalty, tol=1e-8).fit(probe.inputs, labels)
    ours = probe.head(torch.tensor(features).float()).softmax(1).detach()
    np.testing.assert_allclose(ours, reference.predict_proba(probe.inputs), atol=0.01)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "modernbert"])
def test_a_base_that_averages_its_tokens_gets_a_head_that_does_and_exports_as_it_is(project, topics, kind):
    config = pretrained(project.root, kind, trainer={"max_steps": 1}, **STILL)
    run = project.train(config).folder
    predictor = predict.load(run)
    batch = predictor.tokenizer([text for text, _ in topic_rows(6, 5)], padding=True, return_tensors="pt")
    batch.pop("token_type_ids")

    exported = transformers.AutoModelForSequenceClassification.from_pretrained(project.export(run)[0])
    torch.testing.assert_close(exported(**batch).logits, predictor.model(**batch), atol=1e-3, rtol=1e-3)
    if kind == "modernbert":
        assert exported.config.classifier_pooling == "mean"
        return
    states = transformers.AutoModel.from_pretrained(config["model"]["args"]["name"])(**batch).last_hidden_state
    mean = (states * batch["attention_mask"][..., None]).sum(1)
    pooled = exported.base_model(**batch).last_hidden_state[:, 0]
    assert torch.cosine_similarity(pooled, mean - mean.mean(1, keepdim=True)).min() > 0.999


@pytest.mark.parametrize("kind", ["one", "several", "number"])
def test_step_0_is_validated_and_is_kept_if_fine_tuning_does_harm(project, kind):
    rows = topic_rows(120, 0)
    changes = {}
    if kind == "several":
        rows = [(text, f"{label},pet" if label != "fish" else label) for text, label in rows]
        changes = {"data_loader": {"type": "MultiLabelLoader"}, "loss": "binary_cross_entropy"}
    if kind == "number":
        rows = [(text, {"cats": 1000, "dogs": 2000, "fish": 4000}[label]) for text, label in rows]
        changes = {"data_loader": {"type": "TextRegressionLoader"}, "loss": "mse_loss", "metrics": ["rmse"]}
    config = merge(pretrained(project.root, sizes={"hidden_size": 32}), changes)
    config["trainer"] |= {"monitor": "min val_loss", "max_steps": 4}
    config |= {"lr_scheduler": None, "optimizer": {"type": "Adam", "args": {"lr": 0.5}}}
    data = "--data", write_csv(project.root / "rows.csv", rows)
    run = project.train(config, *data).folder
    assert load(run / "model_best.pth")["step"] == 0
    random_head = project.train(config, *data, "--set", "trainer.fit_head=false", "--set", "trainer.eval_at_start=true")
    assert logged(run, "val_loss")[0] < 0.7 * logged(random_head.folder, "val_loss")[0]


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_it_changes_only_the_head_and_resumes_exactly(project, kind):
    config = pretrained(project.root, kind, mean=False)
    reference = project.train(config, "--set", "trainer.keep_checkpoints=9").folder
    base = transformers.AutoModel.from_pretrained(config["model"]["args"]["name"])
    for name, value in base.state_dict().items():
        stored = first(reference)["state_dict"][f"transformer.{base.base_model_prefix}.{name}"]
        assert torch.equal(stored, value)
    model = predict.load(reference).model
    batch = {"input_ids": torch.tensor([[2, 7, 8, 3], [2, 9, 3, 0]])}
    batch["attention_mask"] = batch["input_ids"].sign()
    torch.testing.assert_close(model.output_layer()(model.features(batch)), model(**batch))
    folder = project.train_until(2, config).folder
    assert "Fitting" not in project.train("-r", folder).err
    assert_same_run(folder, reference)


def test_two_processes_fit_the_same_head(project):
    config = pretrained(project.root, name="both", trainer={"max_steps": 1})
    alone = project.train(config).folder
    finish(project.launch(["train", config, "--run-id", "two"], processes=2))
    torch.testing.assert_close(
        first(project.saved / "both/two")["state_dict"], first(alone)["state_dict"], atol=0, rtol=0
    )


def test_a_large_file_is_sampled_with_every_class(project, monkeypatch):
    monkeypatch.setattr(head_fit, "MOST_TOKENS", 200)
    seen = []
    monkeypatch.setattr(head_fit.Probe, "set_head", lambda probe, _: seen.extend(probe.targets.tolist()))
    rows = [*topic_rows(300, 0), ("the small old bone", "rare")]
    project.train(pretrained(project.root, trainer={"max_steps": 1}), "--data", write_csv(project.root / "a.csv", rows))
    assert set(seen) == {0, 1, 2, 3} and len(seen) < 40


def test_a_config_without_the_settings_and_a_trained_head_are_left_alone(project):
    config = pretrained(project.root, trainer={"max_steps": 1})
    tuned = project.export(project.train(config).folder)[0]
    assert "Fitting" not in project.train(config, "--set", f"model.args.name={tuned}").err
    del config["trainer"]["fit_head"], config["trainer"]["weigh_classes"]
    result = project.train(config)
    assert "Fitting" not in result.err and 0 not in logged(result.folder, "val_loss")
    assert last(result.folder)["model"]["stored_config"]["num_hidden_layers"] == 2


def test_rare_classes_weigh_more_only_when_the_monitor_counts_classes_alike(project, topics):
    rows = [row for number, row in enumerate(topic_rows(96, 0)) if row[1] != "fish" or number < 24]
    write_csv(topics / "train.csv", rows)
    run = project.train(tiny(topics)).folder
    scores = json.loads(project.run("test", "-r", run).out)
    predictions = [json.loads(line) for line in (run / "test/predictions.jsonl").read_text().splitlines()]
    labels = [row["label"] for row in predictions]
    weights = np.array([2 if label == "fish" else 1 for label in labels]) * 72 / 80  # 8 rows against 32
    probabilities = [[row["probabilities"][name] for name in ("cats", "dogs", "fish")] for row in predictions]
    expected = log_loss(labels, probabilities, sample_weight=weights, normalize=False) / len(labels)
    assert scores["loss"] == pytest.approx(expected, rel=1e-3)
    for change in ("trainer.monitor=max val_accuracy", "data_loader.args.balanced=true"):
        assert last(project.train(tiny(topics), "--set", change).folder)["data_loader"]["class_weights"] is None


def test_only_a_run_with_a_fitted_head_is_held_to_a_low_rate(project, topics):
    rates = [
        max(logged(project.train(config, "--set", "trainer.log_every=1").folder, "lr").values())
        for config in (pretrained(project.root, sizes={"hidden_size": 64, "initializer_range": 0.02}), tiny(topics))
    ]
    assert rates == pytest.approx([0.01 * 5 / 200, 0.01])


def test_a_short_run_keeps_to_a_low_rate():
    def rates(steps):
        schedule = WarmupLinear(torch.optim.SGD([torch.zeros(1)], lr=1), steps, 0.1, min_warmup=200)
        return [schedule.factor(step) for step in range(steps + 1)]

    assert max(rates(60)) == pytest.approx(0.235, abs=0.01) and rates(60)[-1] == 0
    assert rates(3000)[300] == 1 and rates(3000)[150] == 0.5


def test_features_that_say_nothing_give_the_mean(project):
    config = pretrained(project.root, mean=False, sizes={"initializer_range": 0.002}, loss="mse_loss", metrics=["rmse"])
    config["data_loader"]["type"] = "TextRegressionLoader"
    config["trainer"] |= {"monitor": "min val_rmse", "max_steps": 1}
    rows = [(text, 3.5 + number % 2) for number, (text, _) in enumerate(topic_rows(120, 0))]
    run = project.train(config, "--data", write_csv(project.root / "stars.csv", rows)).folder
    assert logged(run, "val_rmse")[0] == pytest.approx(0.5, abs=0.03)


def test_a_subclass_with_its_own_forward_is_left_alone(project):
    class Own(TextClassifier):
        def forward(self, **inputs):
            return super().forward(**inputs)

    config = pretrained(project.root, trainer={"log_every": 1, "save_dir": str(project.saved)})
    run = train(config, {"model.type": "Own"}, extra=[Own]).folder
    assert last(run)["model"]["stored_config"]["num_hidden_layers"] == 2
    assert max(logged(run, "lr").values()) == 0.01


def test_a_head_on_features_that_hardly_vary_is_only_step_0(project):
    config = pretrained(project.root, mean=False, sizes={"initializer_range": 0.02}, trainer={"log_every": 1})
    run = project.train(config).folder
    assert logged(run, "val_accuracy")[0] > 0.6  # of three classes
    assert logged(run, "loss")[1] == pytest.approx(np.log(3), abs=0.05) and max(logged(run, "lr").values()) == 0.01
    assert_same_run(project.train("-r", run / "checkpoint-step0.pth").folder, run)
