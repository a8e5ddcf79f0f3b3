"""What needs several recipes at once."""

import re
import sys

import pytest
import tiny_classifier as classification
import torch
import trials
from support import ROOT, assert_same_run, finish, last
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.gpu_check import workloads as gpu_check
from options.distillation.tests.teachers import SGD, built, taught
from recipes.masked_lm.tests import tiny as masked_lm
from recipes.masked_lm.tests.test_masked_lm import ARCHITECTURES, SMALL
from utils.config.read import merge, read_config
from utils.stored_tokenizer import tokenizer_from_data


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert"])
@pytest.mark.quick_cases(1)
def test_a_classifier_starts_from_a_pretrained_encoder(project, topics, kind):
    config = masked_lm.tiny(
        masked_lm.write_corpus(project.root / "corpus"),
        tokenizer={"type": "bpe" if kind == "roberta" else "wordpiece", "args": {"vocab_size": 330}},
    )
    config["model"]["args"] = {"architecture": {"model_type": kind, **SMALL, **ARCHITECTURES[kind]}}
    pretrained = project.train(config).folder
    saved = torch.load(pretrained / "model_best.pth")

    default = merge(read_config(ROOT / "config.json"), {"data_loader": {"args": {"data_dir": str(topics)}}})
    tuned = project.train(default, "--init", pretrained, "--lr", 0).folder
    body = "model" if kind == "modernbert" else kind
    encoder = [key for key in saved["state_dict"] if key.startswith(f"transformer.{body}.")]
    assert len(encoder) > 10
    assert all(torch.equal(last(tuned)["state_dict"][key], saved["state_dict"][key]) for key in encoder)
    assert tokenizer_from_data(last(tuned)["tokenizer"]).vocab == tokenizer_from_data(saved["tokenizer"]).vocab
    assert project.run("predict", "-r", tuned, "bark").rows[0]["prediction"] in ("cats", "dogs", "fish")


def test_pretraining_from_a_classifier_reports_the_new_head(project, topics):
    classifier = project.train(classification.tiny(topics)).folder
    config = masked_lm.tiny(masked_lm.write_corpus(project.root / "corpus"))
    assert "cls.predictions" in project.train(config, "--init", classifier).err


@pytest.mark.parametrize("change", ['metrics=["rougeL"]', "model.type=BLM", 'model={"type": "BLM"}', "loss=ClickLoss"])
def test_another_recipe_s_part_is_refused_before_step_1(project, topics, change):
    with register_optimizer_step_pre_hook(lambda *_: pytest.fail("it took a step")):
        message = project.refused(classification.tiny(topics), "--set", change)
    assert message and not list(project.saved.glob("*/*"))


def test_a_missing_tokenizer_for_bleu_is_refused_before_step_1(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "MeCab", None)
    config = trials.configs_of("generation", project.root)["seq2seq"]
    config["metrics"] = [{"type": "bleu", "args": {"tokenize": "ja-mecab"}}]
    with register_optimizer_step_pre_hook(lambda *_: pytest.fail("it took a step")):
        assert "bleu" in project.refused(config)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["classification", "masked_lm", "seq2seq", "causal_lm"])
def test_the_benchmark_runs_every_trainer(project, name):
    kind = {"seq2seq": "generation", "causal_lm": "generation"}.get(name, name)
    config = project.write_config(trials.configs_of(kind, project.root)[name])
    output = finish(project.start("-m", "benchmarks.speed", config, "--steps", 2, "--repeats", 1, "--cpu"))
    assert {"firelighter", "trainer", "lightning"} <= set(
        re.findall(r"^\| \S+ \| (\w+) \| [1-9]", output, re.MULTILINE)
    )


def test_another_recipe_s_metric_or_loss_gets_one_line_before_any_work(project, topics):
    assert "metrics: rougeL failed" in project.refused(classification.tiny(topics, test_metrics=["rougeL"]))
    result = project.train(classification.tiny(topics))
    assert "metrics: rougeL failed" in project.refused(
        "-r", result.folder, "--set", 'metrics=["rougeL"]', script="test"
    )
    assert "loss failed" in project.refused("-r", result.folder, "--set", "loss=InfillingLoss", script="test")
    no_validation = {"data_loader": {"data_files": {"valid": None}}, "trainer": {"monitor": "off", "test_period": 1}}
    assert "rougeL" in project.refused(classification.tiny(topics, metrics=["rougeL"], **no_validation))


@pytest.mark.exhaustive
def test_the_gpu_check_passes_on_the_cpu(project):
    report = project.root / "report.md"
    assert "Everything passed" in finish(project.start("-m", "benchmarks.gpu_check", "--cpu", "-o", report))
    rows = [line for line in report.read_text().splitlines() if "| passed" in line]
    assert len(rows) == len(gpu_check.RECIPES) + len(gpu_check.ADAPTERS) + 5  # 3 precisions, processes and speed
    assert sum("resume is exact" in row for row in rows) == len(gpu_check.RECIPES) + len(gpu_check.ADAPTERS)
    if not torch.cuda.is_available() and not torch.backends.mps.is_available():
        assert "There is no GPU" in finish(project.start("-m", "benchmarks.gpu_check"))


@pytest.mark.parametrize("recipe", ["ranking", "infilling"])
def test_a_recipe_with_no_logits_to_compare_refuses_a_teacher(project, recipe):
    config = next(iter(trials.configs_of(recipe, project.root).values()))
    config["trainer"]["max_steps"] = 1
    assert "trainer.teacher cannot teach" in project.refused(taught(config, checkpoint=project.train(config).folder))


@pytest.mark.parametrize("recipe", trials.NAMES)
@pytest.mark.quick_cases(2)
def test_a_run_is_the_same_without_the_fast_paths(project, recipe):
    for config in trials.configs_of(recipe, project.root).values():
        config = merge(config, SGD | {"trainer": {"max_steps": 3, "monitor": "min val_loss"}})
        plain = project.train(config, "--set", "trainer.fast_paths=false").folder
        assert_same_run(project.train(config).folder, plain, 1e-5)


def test_auto_micro_batches_follow_the_device(project):
    config = trials.configs_of("classification", project.root)["classification"]
    with built(project, merge(config, {"trainer": {"micro_batch_tokens": "auto"}})) as trainer:
        assert trainer.data_loader.micro_limits == (None, 192)
        assert trainer.config.micro_limits_on("cuda") == (None, 2048)
