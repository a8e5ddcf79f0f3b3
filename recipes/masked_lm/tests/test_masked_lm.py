"""The masked-LM recipe, against transformers' own forward pass and pipeline."""

import gzip
import json
import math

import pytest
import tiny_classifier
import torch
import transformers
from support import ROOT, assert_same_run, finish, last, logged, records, shapes_from, write_csv

import data_loader as module_data
import model as module_model
from options.fast_paths import speed_up
from options.tokens.scores import TokenCrossEntropy
from parse_config import ConfigParser
from recipes.masked_lm.model import MaskedLM
from recipes.masked_lm.tests.tiny import tiny, write_corpus
from utils.config.read import merge, read_config

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
ARCHITECTURES = {
    "bert": {"intermediate_size": 32},
    "roberta": {"intermediate_size": 32},
    "distilbert": {"hidden_dim": 32},
    "modernbert": {"intermediate_size": 32},
    "albert": {"intermediate_size": 32, "embedding_size": 8},
    "electra": {"intermediate_size": 32, "embedding_size": 8},
}
ONE_FILE = {"valid": None, "test": None}


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus")


def loader_of(config):
    return ConfigParser(config, training=False).init_obj("data_loader", module_data)


def unmasked(loader):
    """Each example's original ids."""
    return [
        [int(y if y >= 0 else x) for x, y in zip(*example, strict=True)]
        for example in map(loader.dataset.__getitem__, range(len(loader.dataset)))
    ]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loss_and_gradients_equal_the_full_forward_pass(corpus, kind):
    loader = loader_of(tiny(corpus, data_loader={"args": {"pack": False, "mask_rate": 0.3}}))
    model = MaskedLM(loader.tokenizer, architecture={"model_type": kind, **SMALL, **ARCHITECTURES[kind]}).eval()
    speed_up(model)  # as ConfigParser does
    stock = transformers.AutoModelForMaskedLM.from_config(model.transformer.config).eval()
    stock.load_state_dict(model.transformer.state_dict())
    data, target = next(iter(loader))
    assert not data["attention_mask"].all()

    criterion = TokenCrossEntropy()
    with shapes_from(model.transformer.get_output_embeddings()) as projected:
        ours = criterion(model(**data), target)["tokens"] / criterion.count(target)["tokens"]
    theirs = stock(input_ids=data["input_ids"], attention_mask=data["attention_mask"], labels=target).loss
    ours.backward(), theirs.backward()
    torch.testing.assert_close(ours, theirs)
    gradients = [{name: p.grad for name, p in one.named_parameters()} for one in (model.transformer, stock)]
    torch.testing.assert_close(*gradients)
    assert [shape[:2].numel() for shape in projected] == [(target >= 0).sum()]
    if kind in ("bert", "roberta", "electra"):
        with shapes_from(model.transformer.base_model.encoder.layer[-1].intermediate) as widened:
            model(**data)
        assert [shape[:2].numel() for shape in widened] == [(target >= 0).sum()]


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert"])
@pytest.mark.quick_cases(2)
def test_pretrain_export_adapt_and_predict(project, corpus, kind):
    architecture = {"model_type": kind, **SMALL, **ARCHITECTURES[kind]}
    config = tiny(corpus, tokenizer={"type": "bpe" if kind == "roberta" else "wordpiece", "args": {"vocab_size": 330}})
    pretrained = project.train(config | {"model": {"type": "MaskedLM", "args": {"architecture": architecture}}}).folder
    saved = torch.load(pretrained / "model_best.pth")

    folder, predict = project.export(pretrained)
    expected = predict(text := "my old [MASK] is near the [MASK]")
    row = project.run("predict", "-r", pretrained, text, "a [MASK]").rows[0]
    for ours, theirs in zip(row["candidates"], expected, strict=True):
        assert [c["token"] for c in ours] == [c["token_str"].strip() for c in theirs]
        assert [c["probability"] for c in ours] == pytest.approx([c["score"] for c in theirs], rel=1e-3)
    assert row["prediction"].startswith("my old")
    assert row["prediction"].endswith(row["candidates"][1][0]["token"].removeprefix("##"))
    named = config | {"model": {"type": "MaskedLM", "args": {"name": str(folder)}}, "tokenizer": None}
    adapted = project.train(named, "--lr", 0).folder
    assert last(adapted)["scores"]["val_loss"] == pytest.approx(saved["scores"]["val_loss"])
    assert project.report(pretrained).sections["Examples"][0] == ["text", "label", "prediction"]


def test_scores_are_those_of_the_whole_set_under_fixed_masks(project, corpus):
    config = tiny(corpus, data_loader={"args": {"eval_batch_size": 3}, "data_files": {"test": "valid.txt"}})
    folder = project.train(config, "--lr", 0).folder
    assert len(set(logged(folder, "val_loss").values())) == 1
    scores = json.loads(project.run("test", "-r", folder).out)

    parser = ConfigParser(merge(config, {"data_loader": {"args": {"eval_batch_size": 99}}}), training=False)
    ((data, target),) = parser.init_obj("data_loader", module_data).split_validation()
    stock = parser.init_obj("model", module_model).transformer.eval()
    output = stock(input_ids=data["input_ids"], attention_mask=data["attention_mask"], labels=target)
    right = (output.logits.argmax(-1) == target).sum() / (target >= 0).sum()
    expected = {"loss": output.loss.item(), "perplexity": math.exp(output.loss.item()), "masked_accuracy": right.item()}
    assert scores == pytest.approx(expected, rel=1e-5)
    rows = records(folder / "test/predictions.jsonl")
    assert sum(len(row["candidates"]) for row in rows) == (target >= 0).sum()
    assert "[MASK]" in "".join(row["text"] for row in rows)
    assert "[MASK]" not in "".join(row["label"] for row in rows)


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
def test_a_model_may_return_more_than_its_logits(project, corpus, monkeypatch, label_smoothing):
    loss = {"type": "TokenCrossEntropy", "args": {"label_smoothing": label_smoothing}}
    config = tiny(corpus, trainer={"epochs": 1}) | {"loss": loss}

    def train_test_and_predict():
        folder = project.train(config).folder
        scores = json.loads(project.run("test", "-r", folder).out)
        assert scores.keys() == {"loss", "perplexity", "masked_accuracy"}
        filled = project.run("predict", "-r", folder, "my old [MASK]").rows
        return folder, [scores, records(folder / "test/predictions.jsonl"), filled]

    plain_run, expected = train_test_and_predict()
    plain_forward = MaskedLM.forward

    def forward(self, positions, **inputs):
        logits = plain_forward(self, positions, **inputs)
        return {"z_loss": logits.logsumexp(-1).square().sum(), "logits": logits}

    monkeypatch.setattr(MaskedLM, "forward", forward)
    run, results = train_test_and_predict()
    assert_same_run(run, plain_run)
    assert results == expected


def test_nothing_masked_gives_a_finite_loss(project, corpus):
    assert "mask_rate" in project.refused(tiny(corpus, data_loader={"args": {"mask_rate": 0}}))
    result = project.train(tiny(corpus, data_loader={"args": {"mask_rate": 1e-12}}))
    assert "skipped" not in result.err
    assert {*logged(result.folder, "loss").values(), *logged(result.folder, "val_loss").values()} == {0}


def test_packing_fills_blocks_and_loses_nothing(corpus):
    packed, rows = (
        loader_of(tiny(corpus, data_loader={"args": {"pack": on, "max_length": 9}})) for on in (True, False)
    )
    tokenizer, texts = packed.tokenizer, (corpus / "train.txt").read_text().splitlines()
    blocks = unmasked(packed)
    assert {(block[0], block[-1]) for block in blocks} == {(tokenizer.cls_token_id, tokenizer.sep_token_id)}
    assert {len(block) for block in blocks[:-1]} == {9}
    assert [i for block in blocks for i in block[1:-1]] == tokenizer(" [SEP] ".join(texts))["input_ids"][1:-1]
    assert unmasked(rows) == tokenizer(texts, truncation=True, max_length=9)["input_ids"]
    for loader in (packed, rows):
        assert loader.lengths.tolist() == [len(ids) for ids in unmasked(loader)]


def test_every_kind_of_input_gives_the_same_blocks(corpus, tmp_path):
    datasets = pytest.importorskip("datasets")
    reference, texts = loader_of(tiny(corpus)), (corpus / "train.txt").read_text().splitlines()
    for shard in range(12):
        (corpus / f"part-{shard}.txt.gz").write_bytes(gzip.compress("\n \n".join(texts[5 * shard :][:5]).encode()))
    write_csv(corpus / "table.csv", enumerate(texts), ["id", "Body"])
    (corpus / "table.csv").write_text("A title\n" + (corpus / "table.csv").read_text())
    for pattern, column in [("part-*", "text"), ("table.csv", "body")]:
        data = {"args": {"text_column": column}, "data_files": ONE_FILE | {"train": pattern}}
        assert unmasked(loader_of(tiny(corpus, data_loader=data))) == unmasked(reference)

    reference.tokenizer.save_pretrained(tmp_path / "tokenizer")
    splits = {"train": texts, "val": (corpus / "valid.txt").read_text().splitlines()}
    encoded = {k: datasets.Dataset.from_dict(dict(reference.tokenizer(v, padding=True))) for k, v in splits.items()}
    datasets.DatasetDict(encoded).save_to_disk(corpus / "ids")
    config = tiny(corpus, data_loader={"data_files": ONE_FILE | {"train": "ids"}})
    loader = loader_of(config | {"tokenizer": str(tmp_path / "tokenizer")})
    assert unmasked(loader) == unmasked(reference)
    assert unmasked(loader.split_validation()) == unmasked(reference.split_validation())


def test_ids_need_their_own_tokenizer(project, corpus):
    (file := corpus / "ids.jsonl").write_text('{"input_ids": [7, 8]}\n{"input_ids": [7, 5000]}\n')
    assert "already tokenized" in project.refused(tiny(corpus), "--data", file)
    loader_of(tiny(corpus)).tokenizer.save_pretrained(corpus / "tokenizer")
    assert "line 2" in project.refused(tiny(corpus) | {"tokenizer": str(corpus / "tokenizer")}, "--data", file)


@pytest.mark.parametrize("amount", [0.1, 3])
def test_held_out_documents_are_unseen_by_training_and_by_the_tokenizer(tmp_path, amount):
    (tmp_path / "train.txt").write_text("".join(f"word{index} shared\n" for index in range(30)))
    data = {"args": {"validation_split": amount, "pack": False}, "data_files": ONE_FILE}
    loader = loader_of(tiny(tmp_path, data_loader=data, tokenizer={"type": "word", "args": {"min_frequency": 1}}))
    assert len({ids[1] for ids in unmasked(loader)} - {loader.tokenizer.unk_token_id}) == loader.n_samples == 27
    assert [ids[1] for ids in unmasked(loader.split_validation())] == [loader.tokenizer.unk_token_id] * 3


def test_one_file_is_enough_and_overlap_and_cuts_are_counted(project, corpus):
    folder = project.train(tiny("nowhere"), "--data", corpus / "train.txt").folder
    assert json.loads(project.run("test", "-r", folder).out)["loss"] == min(logged(folder, "val_loss").values())
    lines = (corpus / "train.txt").read_text().splitlines()
    (corpus / "valid.txt").write_text("\n".join([lines[3], lines[3], lines[9], "paw " * 30]))
    err = project.train(tiny(corpus, data_loader={"args": {"pack": False}})).err
    assert "3 validation rows are not scored" in err
    assert "valid: 1 of 4 texts are truncated" in err


@pytest.mark.exhaustive
def test_spawned_workers_and_gradient_checkpointing_change_nothing(project, corpus):
    config = tiny(corpus, trainer={"epochs": 1})
    flags = ["--set", "data_loader.args.num_workers=1", "--set", "trainer.gradient_checkpointing=true"]
    finish(project.launch(["train", config, "--run-id", "a", *flags], env={"START_METHOD": "spawn"}))
    assert_same_run(project.saved / config["name"] / "a", project.train(config).folder)


@pytest.mark.parametrize(("pack", "expected"), [(True, 128), (False, 200)])
def test_a_length_that_is_not_set_comes_from_the_model(corpus, pack, expected):
    config = tiny(corpus, data_loader={"args": {"pack": pack, "max_length": None}})
    assert loader_of(config).max_length == 64
    config["model"]["args"]["architecture"]["max_position_embeddings"] = 200
    assert loader_of(config).max_length == expected


@pytest.mark.parametrize("kind", ["bert", "albert"])
@pytest.mark.quick_cases(1)
def test_a_classifier_gets_the_pooler_of_the_base(project, corpus, topics, kind):
    tokenizer, base = loader_of(tiny(corpus)).tokenizer, project.root / "base"
    fields = {"vocab_size": len(tokenizer), **SMALL, **ARCHITECTURES[kind]}
    whole = transformers.AutoModelForPreTraining.from_config(transformers.AutoConfig.for_model(kind, **fields))
    whole.save_pretrained(base), tokenizer.save_pretrained(base)
    config = tiny(corpus, trainer={"epochs": 1}, data_loader={"args": {"mask_rate": 0.005}})  # some batches have none
    config |= {"model": {"type": "MaskedLM", "args": {"name": str(base)}}, "tokenizer": None}

    run = project.train_until(2, config).folder
    project.train("-r", run)
    classifier = project.train(tiny_classifier.tiny(topics, trainer={"max_steps": 1}), "--init", run, "--lr", 0).folder
    exported = transformers.AutoModel.from_pretrained(project.export(run)[0])
    for name, weight in whole.base_model.pooler.named_parameters():
        assert torch.equal(last(classifier)["state_dict"][f"transformer.{kind}.pooler.{name}"], weight)
        assert torch.equal(exported.pooler.get_parameter(name), weight)


def test_mistakes_are_named(project, corpus):
    assert "'num_hidden_layers'" in project.refused(tiny(corpus), "--set", "model.args.architecture.num_layers=1")
    assert "add up to 1" in project.refused(tiny(corpus), "--set", "data_loader.args.mask_split=[1,1,0]")
    assert "does not support gpt2" in project.refused(
        tiny(corpus), "--set", 'model.args.architecture={"model_type":"gpt2"}'
    )
    folder = project.train(tiny(corpus)).folder
    assert "no [MASK]" in project.refused("-r", folder, "plain text", script="predict")
    assert "max_length" in project.refused("-r", folder, "paw " * 30 + "[MASK]", script="predict")


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_a_real_model_fills_a_mask_after_adapting(project, corpus):
    real = {"model": {"type": "MaskedLM", "args": {"name": "distilbert/distilbert-base-uncased"}}, "tokenizer": None}
    config = tiny(corpus, trainer={"max_steps": 1}, optimizer={"type": "SGD", "args": {"lr": 1e-5}}) | real
    (row,) = project.run("predict", "-r", project.train(config).folder, "Paris is the [MASK] of France.").rows
    assert row["prediction"] == "Paris is the capital of France."


@pytest.mark.exhaustive
def test_the_bert_base_config_runs(project):
    folder = project.train(read_config(ROOT / "configs/masked_lm_bert_base.json"), "--debug", "--bs", 1).folder
    assert list(logged(folder, "val_perplexity")) == [2, 4]
