"""The same losses, gradients and vectors as sentence-transformers gives."""

import numpy as np
import pytest
import torch

import predict
import train
from parse_config import ConfigParser
from recipes.embedding.settings import EmbeddingSettings, read_settings
from recipes.embedding.tests.tiny import BERT, SIZES, WORDS, texts, tiny, write_data, write_rows
from utils.config.read import merge
from utils.errors import ConfigError
from utils.pretrained import UntrainedTokenizer
from utils.text.tokenizers import fit_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ARCHITECTURES = {
    "bert": BERT,
    "mpnet": BERT | {"model_type": "mpnet"},
    "convbert": BERT | {"model_type": "convbert", "embedding_size": 16},
    "llama": SIZES | {"model_type": "llama"},
    "t5": {"model_type": "t5", "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
}


@pytest.fixture
def library():
    return pytest.importorskip("sentence_transformers.sentence_transformer")


def write_base(library, folder, kind="bert", pooling="mean", after=(), lowercase=False, **settings):
    """A tiny model, as the library itself saves it."""
    from transformers import AutoConfig, AutoModel

    tokenizer = fit_tokenizer(UntrainedTokenizer("word", {"min_frequency": 1}), lambda: WORDS)
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder / "plain")
    config = AutoConfig.for_model(**ARCHITECTURES[kind], vocab_size=len(tokenizer), pad_token_id=0)
    AutoModel.from_config(config).save_pretrained(folder / "plain")
    body = library.modules.Transformer(str(folder / "plain"), max_seq_length=8, do_lower_case=lowercase)
    modules = [body, library.modules.Pooling(16, pooling), *after]
    library.SentenceTransformer(modules=modules, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def on_base(base, data_dir, **arguments):
    changes = {"model": {"args": {"name": str(base), "architecture": None}}, "tokenizer": None}
    return merge(tiny(data_dir, **arguments), changes | {"trainer": {"max_steps": 1, "save_dir": str(data_dir)}})


def vectors_of(rows):
    return np.array([row["prediction"] for row in rows])


@pytest.mark.parametrize("kind", ["pairs", "negatives", "matryoshka", "scored"])
@pytest.mark.quick_cases(1)
def test_the_loss_and_its_gradient(library, tmp_path, kind):
    base = write_base(library, tmp_path / "base")
    names = ["query", "positive", "negative"][: 3 if kind == "negatives" else 2]
    columns = np.array(texts(7 * len(names), 0)).reshape(len(names), 7).tolist()
    scores = [number % 4 / 2 for number in range(7)]
    rows = [dict(zip([*names, "grade"], row, strict=True)) for row in zip(*columns, scores, strict=True)]
    config = on_base(base, tmp_path, score_column="grade" if kind == "scored" else None, max_length=20)
    config["data_loader"]["data_files"] = {"train": write_rows(tmp_path / "train.jsonl", rows).name}
    config["loss"]["args"] = {"dimensions": [4, 8] if kind == "matryoshka" else None}
    config["trainer"] |= {"monitor": "off", "micro_batch_size": 3}
    with ConfigParser(config) as parser:
        trainer = train.build_trainer(parser)
        ours = float(trainer.backward(next(trainer.data_loader.steps(1))))

    model = library.SentenceTransformer(str(base), device="cpu")
    model.max_seq_length = 20
    loss = library.losses.CoSENTLoss(model) if kind == "scored" else library.losses.MultipleNegativesRankingLoss(model)
    if kind == "matryoshka":
        loss = library.losses.MatryoshkaLoss(model, loss, [16, 8, 4])
    theirs = loss([model.preprocess(column) for column in columns], torch.tensor(scores))
    theirs.backward()
    assert ours == pytest.approx(theirs.item(), rel=1e-5)
    gradients = [
        {name: parameter.grad for name, parameter in transformer.named_parameters()}
        for transformer in (trainer.model.transformer, model[0].auto_model)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "pooling", "settings"),
    [
        ("bert", "cls", {"prompts": {"query": "red hat ", "document": "old "}}),
        ("bert", "max", {"truncate_dim": 5}),
        ("mpnet", "mean", {"prompts": {"any": "blue "}, "default_prompt_name": "any"}),
        ("llama", "lasttoken", {"lowercase": True}),
        ("t5", "mean", {}),
        ("convbert", "mean", {}),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_base_and_an_export_give_our_vectors(library, project, kind, pooling, settings):
    after = [library.modules.Normalize()] if pooling != "mean" else []
    base = write_base(library, project.root / "base", kind, pooling, after, **settings)
    data = write_data(project.root / "data")
    run = project.train(on_base(base, data), "--lr", 0).folder
    card = project.from_card(run)

    inputs = [*texts(60, 3), "RED", "hat " * 30]
    model = predict.load(run)
    queries = vectors_of(model.predict(inputs))
    documents = vectors_of(model.predict_file(write_rows(data / "c.jsonl", [{"text": text} for text in inputs])))
    for theirs in (library.SentenceTransformer(str(base), device="cpu"), card["model"]):
        # One at a time, which also shows that a text's vector does not depend on those beside it.
        np.testing.assert_allclose(queries, theirs.encode_query(inputs, batch_size=1), atol=1e-5)
        np.testing.assert_allclose(documents, theirs.encode_document(inputs, batch_size=1), atol=1e-5)
    np.testing.assert_allclose(queries[:1], card["predict"](inputs[:1]), atol=1e-5)
    assert read_settings(str(card["folder"])).pooling == pooling


@pytest.mark.exhaustive
def test_a_base_with_another_module_is_refused(library, project):
    base = write_base(library, project.root / "base", after=[library.modules.Dense(16, 4)])
    config = on_base(base, write_data(project.root / "data"))
    assert "Dense" in project.refused(config)
    project.train(config, "--set", "model.args.pooling=mean")


@pytest.mark.exhaustive
def test_lora_keeps_the_settings_in_both_of_its_exports(library, project):
    base = write_base(library, project.root / "base", pooling="max", prompts={"query": "red "})
    data = write_data(project.root / "data")
    lora = {"model": {"args": {"lora": {}}}, "trainer": {"max_steps": 3, "eval_at_start": False}}
    run = project.train(merge(on_base(base, data), lora)).folder
    ours = vectors_of(project.run("predict", "-r", run, "silk hat").rows)
    assert not np.allclose(ours, library.SentenceTransformer(str(base)).encode_query(["silk hat"]), atol=1e-4)
    np.testing.assert_allclose(ours, project.export(run)[1](["silk hat"]), atol=1e-5)
    again = project.train(on_base(project.export(run, "--adapter")[0], data), "--lr", 0).folder
    np.testing.assert_allclose(ours, vectors_of(project.run("predict", "-r", again, "silk hat").rows), atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.pretrained
def test_settings_are_read_from_the_hub_and_then_from_its_cache(monkeypatch):
    assert read_settings("distilbert/distilbert-base-uncased") is None
    for is_offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        assert read_settings(MINILM) == EmbeddingSettings("mean", normalize=True, max_length=256)


@pytest.mark.exhaustive
def test_with_no_network_a_file_that_is_not_cached_is_not_taken_to_be_missing(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConfigError, match=r"model\.args\.name"):
        read_settings(MINILM)
