"""A classifier's export, against transformers' pipeline, and its model card."""

import contextlib
import shutil

import pytest
from huggingface_hub import ModelCard
from support import last, topic_rows, write_csv
from tiny_classifier import tiny

KINDS = {
    "TextClassificationLoader": ("cross_entropy", lambda label: label),
    "MultiLabelLoader": ("binary_cross_entropy", lambda label: f"{label},pets" if label != "fish" else label),
    "TextRegressionLoader": ("mse_loss", len),
}


@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_cases(3)
def test_the_export_gives_the_outputs_of_predict(project, kind, pair):
    loss, target = KINDS[kind]
    rows = [(text, text[::-1], target(label)) for text, label in topic_rows(30, 0)]
    data = write_csv(project.root / "rows.csv", rows, ("text", "other", "label"))
    config = tiny(project.root, loss=loss, metrics=[], trainer={"monitor": "auto"})
    config["data_loader"]["type"], config["data_loader"]["args"]["pair_column"] = kind, "other" if pair else None
    run = project.train(config, "--data", data).folder
    folder, predict = project.export(run)
    for text in ("my old puppy", "bark and purr " * 20):
        texts = [text, "a fin"][: 1 + pair]
        (ours,) = project.run("predict", "-r", run, *texts).rows
        expected = ours.get("probabilities", {"label": ours["prediction"]})
        assert {found["label"]: found["score"] for found in predict(*texts)} == pytest.approx(expected, abs=1e-5)

    again = config | {"model": {"type": "TextClassifier", "args": {"name": str(folder)}}, "tokenizer": None}
    same = project.train(again, "--data", data, "--lr", 0).folder
    rounding = 1e-5 if kind == "TextRegressionLoader" else 1e-6  # whose weights are multiplied by the targets' scale
    assert last(same)["scores"]["val_loss"] == pytest.approx(last(run)["scores"]["val_loss"], rel=rounding)
    assert {"Largest errors", "Scores by class"} & project.report(run).sections.keys()


@pytest.mark.parametrize("architecture", [{"model_type": "gpt2"}, {"model_type": "roberta", "type_vocab_size": 1}])
def test_a_model_with_no_segments_is_exported_with_a_tokenizer_that_gives_none(project, architecture):
    data = write_csv(
        project.root / "rows.csv", [(t, t, label) for t, label in topic_rows(30, 0)], ("text", "b", "label")
    )
    config = tiny(project.root, tokenizer={"type": "wordpiece"}, data_loader={"args": {"pair_column": "b"}})
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.2}
    config["model"]["args"]["architecture"] = architecture | sizes
    run = project.train(config, "--data", data).folder
    (ours,) = project.run("predict", "-r", run, "a puppy", "my fin").rows
    theirs = {found["label"]: found["score"] for found in project.export(run)[1]("a puppy", "my fin")}
    assert theirs == pytest.approx(ours["probabilities"], abs=1e-5)


def test_the_card_names_the_files_scored_and_only_a_true_base_model(project, topics):
    def card(run):
        return ModelCard.load(project.export(run)[0] / "README.md")

    first = project.train(tiny(topics)).folder
    project.run("test", "-r", first, "--set", "data_loader.data_files.test=valid.csv")
    assert "| valid.csv | accuracy |" in card(first).text
    named = tiny(topics, tokenizer=None, model={"args": {"name": "acme/secret", "architecture": None}})
    assert "acme" not in card(project.train(named, "--init", first).folder).content
    with contextlib.chdir(project.root):
        project.run("export", "-r", first, "-o", "acme/secret")
        from_folder = project.train(named).folder
    shutil.rmtree(project.root / "acme")
    assert "acme" not in card(project.train("-r", from_folder, "--set", "trainer.epochs=2").folder).content


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_the_card_of_a_fine_tuned_model_names_its_base(project, topics):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    config = tiny(topics, tokenizer=None, model={"args": {"name": name, "architecture": None}})
    run = project.train(config, "--lr", 1e-4).folder
    folder, predict = project.export(run)
    assert ModelCard.load(folder / "README.md").data.base_model == name
    theirs = {found["label"]: found["score"] for found in predict("a puppy")}
    assert theirs == pytest.approx(project.run("predict", "-r", run, "a puppy").rows[0]["probabilities"], abs=1e-5)
