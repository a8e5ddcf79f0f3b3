"""Packing, bits per byte, samples and the export, against plain transformers on one document at a time."""

import json
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import ROOT, last, logged, records, topic_rows

import data_loader as module_data
import model as module_model
from base.seen_rows import LEFT_OUT
from options.tokens import TokenCrossEntropy
from parse_config import ConfigParser
from recipes.decoder_pretraining import head
from recipes.decoder_pretraining.tests.tiny import LLAMA, tiny, write
from utils.config.read import merge, read_config
from utils.tensors import IGNORE

SMALL = {"num_hidden_layers": 2, "hidden_size": 16}
GROUPED = LLAMA | SMALL | {"num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mamba": SMALL | {"state_size": 4},
    "gpt2": {"n_layer": 2, "n_embd": 16, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "mistral": GROUPED | {"sliding_window": 4},
    "granite": LLAMA | {"logits_scaling": 3.0},
    "phi": LLAMA,  # whose head has a bias
    "bloom": SMALL | {"n_head": 2},
}
NOT_PACKED = ("mamba", "bloom")


def texts_of(count, seed):
    return [text for text, _ in topic_rows(count, seed)]


def build(config):
    parser = ConfigParser(config, training=False)
    return parser.init_obj("data_loader", module_data), parser.init_obj("model", module_model)


def windows_of(text, tokenizer, length):
    """Return a document's (inputs, labels), in parts that the model has room for."""
    end = tokenizer.eos_token_id
    ids = [end, *tokenizer.encode(text, add_special_tokens=False), end]
    parts = [ids[start : start + length + 1] for start in range(0, len(ids) - 1, length)]
    return [(part[:-1], part[1:]) for part in parts]


def nats_alone(transformer, windows):
    losses = (
        F.cross_entropy(
            transformer(torch.tensor([ids]), use_cache=False).logits[0], torch.tensor(labels), reduction="sum"
        )
        for ids, labels in windows
    )
    return sum(losses)


def rows_in(data, target):
    for ids, labels in zip(data["input_ids"], target["labels"], strict=True):
        yield ids[labels != IGNORE].tolist(), labels[labels != IGNORE].tolist()


def documents_in(loader):
    rows = loader.dataset.rows
    return [loader.tokenizer.decode(ids[:-1]) for ids in rows]


@pytest.mark.parametrize(("length", "pack"), [(2, True), (7, True), (16, True), (1000, True), (16, False)])
def test_an_epoch_has_each_token_once_and_splits_only_what_does_not_fit(tmp_path, length, pack):
    config = tiny(tmp_path, data_loader={"args": {"max_length": length, "max_new_tokens": 1, "pack": pack}})
    rng = random.Random(length)
    texts = [" ".join(texts_of(rng.choice([1, 1, 5]), seed)) for seed in range(30)] + ["é", "a"]
    write(tmp_path / "train.txt", texts)
    loader, _ = build(config)
    expected = [window for text in texts for window in windows_of(text, loader.tokenizer, length)]
    batches = list(loader)
    assert sorted(row for batch in batches for row in rows_in(*batch)) == sorted(expected)
    tokens = sum(len(labels) for _, labels in expected)
    assert loader.lengths.sum() == tokens
    blocks = math.ceil(tokens / length)
    assert loader.n_samples in ((blocks - 1, blocks) if pack else (len(expected),))
    total = sum(float(target["bytes"].sum()) for _, target in batches)
    assert total == pytest.approx((tmp_path / "train.txt").stat().st_size)


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize("fast_paths", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.quick_cases(2)
def test_logits_and_gradients_are_those_of_each_document_alone(tmp_path, monkeypatch, kind, fast_paths):
    monkeypatch.setattr(head, "CPU_ROWS", 10)
    config = tiny(tmp_path, data_loader={"args": {"max_length": 16}}, trainer={"fast_paths": fast_paths})
    config["model"]["args"]["architecture"] = {"model_type": kind} | ARCHITECTURES[kind]
    loader, model = build(config)
    _, plain = build(merge(config, {"trainer": {"fast_paths": False}}))
    assert loader.pack == (kind not in NOT_PACKED) and model.skips_padding == (loader.pack and fast_paths)

    data, target = loader.load(np.arange(5), epoch=1)
    windows = list(rows_in(data, target))
    assert (len(windows) > 5) == loader.pack
    loss, expected = TokenCrossEntropy()(model(**data), target)["tokens"], nats_alone(plain.transformer, windows)
    torch.testing.assert_close(loss, expected)
    (loss / 7).backward()
    (expected / 7).backward()
    gradients = [[parameter.grad for parameter in each.parameters()] for each in (model, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    model.return_logits = True
    alone = [plain.transformer(torch.tensor([ids]), use_cache=False).logits[0] for ids, _ in windows]
    torch.testing.assert_close(model(**data), torch.cat(alone))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_head_gives_autograd_s_gradient_for_any_loss(monkeypatch, is_weighted):
    monkeypatch.setattr(head, "CPU_ROWS", 4)
    torch.manual_seed(0)
    layer, hidden, labels = torch.nn.Linear(3, 5), (torch.randn(10, 3) * 200).requires_grad_(), torch.randint(5, (10,))
    calls = []
    layer.register_forward_hook(lambda *_: calls.append(1))
    weights = torch.rand(10)

    def results(log_probs):
        loss = (log_probs * weights).sum() if is_weighted else -log_probs.sum() / 7
        return log_probs, torch.autograd.grad(loss, [hidden, *layer.parameters()])

    found = results(head.log_probs_with_gradient(layer, list(layer.parameters()), hidden, labels))
    assert len(calls) == (6 if is_weighted else 3)
    torch.testing.assert_close(found, results(-F.cross_entropy(layer(hidden), labels, reduction="none")))


def test_scores_samples_and_the_export(project):
    config = tiny(project.root, data_loader={"args": {"sample_prompts": ["my kitten", ""]}})
    trained = project.train(config)
    run = trained.folder
    for step in logged(run, "val_bits_per_byte"):
        samples = records(run / f"predictions/samples-step{step}.jsonl")
        assert [row["text"] for row in samples] == ["my kitten", ""]
        assert repr("my kitten" + samples[0]["prediction"]) in trained.err

    card = project.from_card(run)
    tokenizer, transformer = card["tokenizer"], card["model"]
    prompts = ["my old", " the café ", "", "the small kitten is very old and " * 4]
    predictions = [row["prediction"] for row in project.run("predict", "-r", run, *prompts).rows]
    assert any(predictions) and predictions == list(map(card["predict"], prompts))
    assert tokenizer("my old")["input_ids"] == windows_of("my old", tokenizer, 16)[0][0]

    # The trained document counts towards neither the bits nor the bytes.
    unseen = [*texts_of(5, 1), "el niño 猫 " * 5]
    file = write(project.root / "mixed.txt", [*unseen[:2], texts_of(24, 20)[3], *unseen[2:]])
    scores = json.loads(project.run("test", "-r", run, "--data", file).out)
    with torch.no_grad():
        nats = nats_alone(transformer, [part for text in unseen for part in windows_of(text.strip(), tokenizer, 16)])
    text_bytes = sum(len(text.strip().encode()) + 1 for text in unseen)
    assert scores["bits_per_byte"] == pytest.approx(float(nats) / math.log(2) / text_bytes, rel=1e-5)
    assert scores[LEFT_OUT] == 1
    assert "bits_per_byte" in (run / "test/intervals.json").read_text()
    for row in records(run / "test/predictions.jsonl"):
        assert "\ufffd" in row["text"] + row["label"] or any(row["text"] + row["label"] in text for text in unseen)


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("line", ["if a:", "b", "c", "d", "e"]),
        ("paragraph", ["if a:\n    b", "c\nd", "e"]),
        ("file", ["if a:\n    b\n\n\nc\nd", "e"]),
    ],
)
def test_a_document_is_a_line_a_paragraph_or_a_file(tmp_path, document, expected):
    files = {"train": "part*.txt"}
    config = tiny(tmp_path, data_loader={"args": {"document": document}, "data_files": files})
    (tmp_path / "part1.txt").write_bytes(b"\r\nif a: \r\n    b\r\n\r\n \r\nc\r\nd\r\n")
    write(tmp_path / "part2.txt", [""] * 7 + ["e"])
    assert documents_in(build(config)[0]) == expected


def test_trained_lines_are_not_scored_again_as_paragraphs(project):
    config = tiny(project.root, trainer={"max_steps": 1}, data_loader={"args": {"sample_prompts": []}})
    book, other = (
        write(project.root / f"{seed}.txt", [text + "\n" * (n % 2) for n, text in enumerate(texts_of(20, seed))])
        for seed in (1, 2)
    )
    run = project.train(config, "--data", book).folder
    change = "--set=data_loader.args.document=paragraph"
    for data in ([], ["--data", book]):
        assert "args.document" in project.refused("-r", run, *data, change, script="test")
    assert "args.document" in project.refused(config, "--init", run, "--data", book, change)
    project.train(config, "--init", run, "--data", other, change)


def test_end_tokens_in_the_data_are_not_doubled_and_one_that_pads_is_learnt(tmp_path):
    config = tiny(tmp_path)
    tokenizer = build(config)[0].tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    config["tokenizer"] = str(tmp_path / "tokenizer")
    config["model"]["args"]["architecture"]["tie_word_embeddings"] = False
    end = tokenizer.eos_token_id

    write(tmp_path / "ends.txt", ["my kitten[SEP]", "[SEP]", "[SEP]a puppy[SEP][SEP]"])
    ids = [[*tokenizer.encode(text), end] for text in ("my kitten", "a puppy")]
    write(tmp_path / "ids.jsonl", [json.dumps({"input_ids": row}) for row in ids])
    for file in ("ends.txt", "ids.jsonl"):
        loader, model = build(merge(config, {"data_loader": {"data_files": {"train": file}}}))
        data, target = next(iter(loader))
        assert list(rows_in(data, target)) == [(row[:-1], row[1:]) for row in ids]
    assert target["bytes"].tolist() == [10, 8]

    TokenCrossEntropy()(model(**data), target)["tokens"].backward()
    embeddings = model.transformer.get_input_embeddings().weight
    assert embeddings[end].all() and embeddings.grad[end].all()


def test_mistakes_are_named(project):
    config = tiny(project.root)
    assert "max_new_tokens" in project.refused(config, "--set", "data_loader.args.max_new_tokens=16")
    table = write(project.root / "rows.csv", ["text", *texts_of(20, 0)])
    assert "args.document" in project.refused(config, "--data", table, "--set", "data_loader.args.document=paragraph")
    config["model"]["args"]["architecture"] = {"model_type": "gpt2", "n_positions": 8} | ARCHITECTURES["gpt2"]
    assert "max_length" in project.refused(config, "--set", "data_loader.args.max_length=16")
    config["model"]["args"]["architecture"] = {"model_type": "bert"} | LLAMA
    assert "encoder" in project.refused(config)


@pytest.mark.exhaustive
def test_a_run_is_continued_whole_with_lora_as_a_student_and_as_a_generator(project):
    config = tiny(project.root)
    first = project.train(config).folder
    exported, _ = project.export(first)
    more = write(project.root / "more.txt", texts_of(30, 3))
    named = config | {"model": {"type": "DecoderLM", "args": {"name": str(exported)}}, "tokenizer": None}
    starts = [project.train(*args, "--data", more).folder for args in ([named], [config, "--init", first])]
    adapted = project.train(named, "--data", more, "--set", "model.args.lora={}").folder
    for folder in [*starts, adapted]:
        bits = list(logged(folder, "val_bits_per_byte").values())
        assert bits[-1] < bits[0] == pytest.approx(logged(starts[0], "val_bits_per_byte")[0])
    assert all("lora_" in name for name in last(adapted)["state_dict"])
    assert project.export(adapted)[1]("my") == project.run("predict", "-r", adapted, "my").rows[0]["prediction"]

    student = project.train(config, "--set", "trainer.type=null", "--set", f"trainer.teacher.checkpoint={first}").folder
    assert logged(student, "val_loss") != logged(first, "val_loss")

    pairs = write(project.root / "pairs.csv", ["text,target", *map(",".join, topic_rows(20, 4))])
    generator = merge(read_config(ROOT / "configs/causal_lm.json"), {"n_gpu": 0, "trainer": {"max_steps": 2}})
    assert "Newly initialised" not in project.train(generator, "--init", first, "--data", pairs).err


@pytest.mark.exhaustive
@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_model_scores_and_writes_as_in_transformers(project, public_data, name):
    lines = (public_data / "wikitext-2/valid.txt").read_text(encoding="utf-8").splitlines()
    texts = [line.strip() for line in lines if line.strip()][:4]
    config = tiny(project.root) | {"model": {"type": "DecoderLM", "args": {"name": name}}, "tokenizer": None}
    file = write(project.root / "wiki.txt", texts)
    scores = json.loads(project.run("test", config, "--data", file, "-o", project.root / "out").out)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    transformer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        nats = nats_alone(transformer, [part for text in texts for part in windows_of(text, tokenizer, 1024)])
    assert scores["bits_per_byte"] == pytest.approx(float(nats) / math.log(2) / file.stat().st_size, rel=1e-4)
    (row,) = records(project.root / "out/predictions.jsonl")
    prompt = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(row["text"])]])
    written = transformer.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, do_sample=False)
    assert row["prediction"] == tokenizer.decode(written[0, prompt.shape[1] :], skip_special_tokens=True)
