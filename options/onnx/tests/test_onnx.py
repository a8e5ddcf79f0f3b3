"""Each recipe's ONNX export, against its checkpoint."""

import json

import pytest
import torch
import trials
from support import ROOT, topic_rows
from tiny_classifier import pretrained

from options.onnx import graph
from predict import load
from utils.options import has_option


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = ([row[key] for key in expected] for row in (found, expected))
    if not isinstance(expected, list):
        assert found == pytest.approx(expected, abs=1e-3)
        return
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other)


@pytest.mark.exhaustive
def test_a_classifier_in_int8_is_scored_itself_and_runs_from_its_card(project, monkeypatch):
    run = project.train(pretrained(project.root)).folder
    project.run("export", "-r", run, "-o", folder := project.root / "shipped", "--onnx", "--int8")
    for file in (folder / "onnx").iterdir():
        assert not any(str(path).encode() in file.read_bytes() for path in (project.root, ROOT, "site-packages"))

    texts = [text for text, _ in topic_rows(9, 7)] + ["purr " * 100]
    assert_close(load(folder / "onnx/model.onnx").predict(texts), load(run).predict(texts))
    card = (folder / "README.md").read_text().partition("## ONNX")[2]
    scoring = "-r", folder, "--data", project.root / "topics/valid.csv"
    assert "score_trained_rows" in project.refused(*scoring, script="test")
    scores = json.loads(project.run("test", *scoring, "--set", "data_loader.args.score_trained_rows=true").out)
    assert f"| {scores['macro_f1']:.4g} |\n" in card

    monkeypatch.chdir(project.root)
    exec(card.partition("```python")[2].partition("```")[0], names := {})
    for text in texts:
        (row,) = project.run("predict", "-r", folder, text).rows if text is texts[0] else load(folder).predict(text)
        probabilities = torch.tensor(names["logits"](text)).softmax(0).tolist()
        assert probabilities == pytest.approx(
            [row["probabilities"][name] for name in ("cats", "dogs", "fish")], abs=1e-4
        )


@pytest.mark.exhaustive
def test_two_batches_at_a_time_share_the_threads_and_give_the_same_rows(project, request):
    run = project.train(pretrained(project.root)).folder
    project.run("export", "-r", run, "-o", folder := project.root / "shipped", "--onnx")
    texts = [text for text, _ in topic_rows(90, 7)]
    expected = load(run).predict(texts)

    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    predictor = load(folder)
    shares = has_option("fast_paths")
    for count, threads in [(90, 1 if shares else 2), (1, 2)]:
        assert_close(predictor.predict(texts[:count]), expected[:count])
        assert predictor.model.passes.session.session.get_session_options().intra_op_num_threads == threads


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["tagging", "ranking", "embedding", "question_answering"])
def test_a_recipe_predicts_the_same_from_its_graph(project, recipe):
    config = next(iter(trials.configs_of(recipe, project.root).values()))
    run = project.train(config).folder
    project.run("export", "-r", run, "-o", folder := project.root / "shipped", "--onnx", "--int8")
    data = f"{config['data_loader']['args']['data_dir']}/{config['data_loader']['data_files']['test']}"
    expected = project.run("predict", "-r", run, "--data", data).rows
    assert_close(project.run("predict", "-r", folder / "onnx/model.onnx", "--data", data).rows, expected)
    assert len(project.run("predict", "-r", folder, "--data", data).rows) == len(expected)


@pytest.mark.exhaustive
def test_a_graph_that_is_right_only_at_its_traced_length_fails_the_export(project, monkeypatch):
    forward = graph.Graph.forward

    def by_length(self, inputs):
        return [
            output + (0 if torch.compiler.is_exporting() else inputs[0].shape[1] - 7)
            for output in forward(self, inputs)
        ]

    monkeypatch.setattr(graph.Graph, "forward", by_length)
    run = project.train(pretrained(project.root)).folder
    assert "differs" in project.run("export", "-r", run, "-o", project.root / "shipped", "--onnx", status=1).err
    assert not list((project.root / "shipped").glob("*"))


def test_a_generator_is_refused(project):
    run = project.train(trials.configs_of("generation", project.root)["seq2seq"], "--set", "trainer.max_steps=1").folder
    assert "--onnx is for" in project.refused("-r", run, "-o", project.root / "shipped", "--onnx", script="export")
