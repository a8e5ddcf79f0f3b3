"""The infilling recipe as it is used: the loader, filling a user's text, the metrics, the configs and the scripts."""

import json
import math
import re
from collections import Counter

import numpy as np
import pytest
import torch
from support import ROOT, last, logged, records, write_csv

import train
from parse_config import ConfigParser
from recipes.infilling import models
from recipes.infilling.loader import InfillingLoader
from recipes.infilling.scores import InfillingBLEU
from recipes.infilling.tests.tiny import KINDS, tiny
from utils.config.read import read_config
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.pretrained import UntrainedTokenizer
from utils.tensors import has_rows

LINES = ["they also have tea which is good .", "we like the cakes", "it is un@@ beat@@ able", "tea"]
SMALL = {"width": 8, "inner_width": 8, "heads": 2, "layers": 1}

every_kind = pytest.mark.parametrize("kind", KINDS)
every_tokenizer = pytest.mark.parametrize(("tokenizer", "size"), [("word", 12), ("wordpiece", 50), ("bpe", 270)])


@pytest.fixture
def make_loader(tmp_path):
    def make(lines=LINES, tokenizer="word", size=100, other_splits=None, **options):
        files = {}
        for split, rows in {"train": lines, **(other_splits or {})}.items():
            files[split] = str(tmp_path / f"{split}.txt")
            (tmp_path / f"{split}.txt").write_text("\n".join(rows), encoding="utf-8")
        if isinstance(tokenizer, str):
            tokenizer = UntrainedTokenizer(tokenizer, {"vocab_size": size, "lowercase": True, "min_frequency": 1})
        return InfillingLoader(tokenizer, data_files=files, **{"batch_size": 100, "seed": 0} | options)

    return make


def whole(loader, epoch=1):
    return loader.load(np.arange(len(loader.dataset)), epoch)


def tokens_of(loader):
    data = whole(loader).data
    rows = zip(data["tokens"].tolist(), data["lengths"], strict=True)
    return [" ".join(loader.tokenizer.convert_ids_to_tokens(row[:length])) for row, length in rows]


def make_model(kind, loader, **options):
    torch.manual_seed(0)
    return getattr(models, kind)(tokenizer=loader.tokenizer, architecture=SMALL, **loader.describe(), **options).eval()


def fill(model, loader, texts):
    loader = loader.for_inputs(texts)
    return loader.readable(model.predict(whole(loader).data), whole(loader))


def blanks_for(kind, text):
    return text.replace("___", "<blank_2>") if kind == "LBLM" else text


def never_finishing(kind, loader, **options):
    """A model that would go on for ever."""
    model = make_model(kind, loader, **options)
    with torch.no_grad():
        if kind == "InsT":
            model.stop.bias -= 50
        else:
            model.split[-1].bias += torch.tensor([0, 50, 50, 100])
    return model


# The loader


@every_tokenizer
def test_words_are_counted_whatever_the_tokenizer(make_loader, tokenizer, size):
    assert whole(make_loader(LINES, tokenizer, size)).target["words"].tolist() == [8, 4, 3, 1]
    assert whole(make_loader(LINES, tokenizer, size, add_eos=True)).target["words"].tolist() == [9, 5, 4, 2]


def test_vocabulary_length_limit_and_end_token(make_loader):
    loader = make_loader(["b a c a b a", "a"], size=7, max_length=4, add_eos=True)
    assert tokens_of(loader) == ["b a [UNK] [SEP]", "a [SEP]"]


def test_joined_sentences_make_chunks_and_lose_nothing(make_loader):
    loader = make_loader(["a b c d e", "f", "g h"], max_length=4, add_eos=True, join_sentences=True)
    assert tokens_of(loader) == ["a b c d", "e [SEP] f [SEP]", "g h [SEP]"]


def test_what_a_model_cannot_write_is_read_as_unknown(make_loader):
    loader = make_loader(["a [PAD] ___ <blank> [MASK] [SEP]"], UntrainedTokenizer("word", {"min_frequency": 1}))
    assert tokens_of(loader) == ["a [UNK] [UNK] [UNK] [UNK] [SEP]"]
    model = make_model("BLM", loader, decoding="sample")
    written = {word for row in fill(model, loader, ["___"] * 50) for word in row["prediction"].split()}
    assert written == {"a", "[UNK]", "[SEP]"}


def test_batches_keep_to_a_token_budget_and_can_be_split_by_rows(make_loader):
    batches = list(make_loader(LINES * 5, batch_size=None, max_tokens=16))
    assert max(data["tokens"].numel() for data, _ in batches) == 16
    assert sum(len(data["tokens"]) for data, _ in batches) == 20
    assert all(has_rows(data, len(data["tokens"])) and all(map(torch.is_tensor, data.values())) for data, _ in batches)


def test_draws_are_new_each_epoch_but_fixed_in_evaluation(make_loader):
    loader = make_loader()
    for key in ("order", "progress"):
        assert not torch.equal(whole(loader, 1).data[key], whole(loader, 2).data[key])
    torch.testing.assert_close(whole(loader.for_evaluation(), 1).data, whole(loader.for_evaluation(), 2).data)


@every_tokenizer
def test_a_share_of_whole_words_is_blanked(make_loader, tokenizer, size):
    words = ["alpha", "bravo", "charlie", "delta", "echo", "foxtrot", "golf", "hotel", "india", "juliet"]
    loader = make_loader([" ".join(words)] * 200, tokenizer, size, add_eos=True)
    data, target = whole(loader)
    kept = [[word for word in row if word] for row in target["given"]]
    assert {len(row) for row in kept} == {7}
    assert all(110 < count < 170 for count in Counter(word for row in kept for word in row).values())
    edges = data["hidden"][:, 1:] != data["hidden"][:, :-1]
    assert data["word_ends"][:, :-1][edges].all() and not data["hidden"][:, -1].any()


def test_overlap_is_dropped_from_training_only_or_else_not_scored(make_loader):
    others = {"valid": ["a  b", "x"], "test": ["c"]}
    loader = make_loader(["a b", "c", "d", "a b"], other_splits=others, drop_overlap=True)
    assert tokens_of(loader) == ["d"] and loader.split_validation().n_samples == 2
    assert "test" in loader.fingerprints()  # so that a resumed run notices when it changes
    loader = make_loader(["a b", "c", "d", "a b"], other_splits=others)
    assert loader.n_samples == 4 and loader.split_validation().without_seen(loader.trained_keys()).n_samples == 1
    with pytest.raises(DataError, match="leaves nothing"):
        make_loader(["c"], other_splits=others, drop_overlap=True)


@pytest.mark.parametrize("join_sentences", [False, True])
def test_a_trained_sentence_is_not_scored_in_any_case_or_at_any_place(make_loader, join_sentences):
    options = {"other_splits": {"valid": ["b", "A B c", "c a", "d e"]}, "join_sentences": join_sentences}
    loader = make_loader(["a b c", "d e"], max_length=4, **options)
    scored = loader.split_validation().without_seen(loader.trained_keys())
    assert whole(scored).target["text"] == ["b c a"] if join_sentences else list(scored.sampler) == [0, 2]
    assert scored.rows_left_out == 2
    loader = make_loader(["a b c", "d e"], score_trained_rows=True, **options)
    assert not loader.split_validation().without_seen(loader.trained_keys()).rows_left_out


@pytest.mark.parametrize("join_sentences", [False, True])
def test_copies_that_give_the_same_tokens_are_held_out_together(make_loader, join_sentences):
    lines = [case(f"word{number}") for number in range(20) for case in (str.lower, str.upper, str.title)]
    loader = make_loader(lines, validation_split=0.3, join_sentences=join_sentences)
    valid = loader.split_validation()
    kept, held_out = ({t.id for index in part.sampler for t in part.dataset.rows[index]} for part in (loader, valid))
    assert (len(kept), len(held_out)) == (14, 6)


def test_max_length_follows_the_sentences(make_loader):
    assert make_loader().max_length == 64
    assert make_loader([*LINES, "tea " * 700]).dataset.lengths.max() == 700
    assert make_loader([*LINES * 50, "tea " * 700]).max_length == 512


def test_a_vocabulary_that_lacks_most_words_is_refused(make_loader):
    with pytest.raises(DataError, match=r"tokenizer\.type"):
        make_loader([f"今天天气很好{number}" for number in range(200)], UntrainedTokenizer("word", {}))


def test_a_tokenizer_like_gpt2s(make_loader):
    """No unknown token, no space added before a word, and one token for both the end and padding."""
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(BPE({piece: n for n, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    with pytest.raises(ConfigError, match="add_eos needs"):
        make_loader(LINES, PreTrainedTokenizerFast(tokenizer_object=backend), add_eos=True)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<e>", pad_token="<e>", bos_token="<s>")
    loader = make_loader(["we go <s>"], tokenizer, add_eos=True)
    assert tokenizer.decode(whole(loader).data["tokens"][0]) == " we go ?<e>"
    assert make_model("InsT", loader).log_likelihood(whole(loader).data).isfinite().all()


# Filling


@every_kind
@every_tokenizer
@pytest.mark.parametrize("decoding", ["greedy", "sample"])
def test_the_users_words_come_back_and_every_blank_is_filled(make_loader, kind, tokenizer, size, decoding):
    loader = make_loader(LINES, tokenizer, size, max_length=24, add_eos=True)
    model = make_model(kind, loader, decoding=decoding)
    if tokenizer == "bpe":  # a random model would write spaces and halves of characters
        model.never[[n for t, n in loader.tokenizer.get_vocab().items() if not re.fullmatch("Ġ?[a-z]+", t)]] = -math.inf
    texts = ["They have ___ which ___ .", "___ Zoë 🍰 [PAD] ___", "___", "no blank here", "", "tea " * 30 + "___"]
    for text, row in zip(texts, fill(model, loader, [blanks_for(kind, text) for text in texts]), strict=True):
        assert row["text"] == blanks_for(kind, text)
        assert re.fullmatch(re.escape(text).replace("___", r"[^\s#_<][^_<]*"), row["prediction"])


@pytest.mark.parametrize(("kind", "options"), [("BLM", {}), ("InsT", {}), ("InsT", {"insert_anywhere": True})])
@pytest.mark.parametrize("decoding", ["greedy", "sample"])
def test_no_blank_is_left_at_the_length_limit(make_loader, kind, options, decoding):
    loader = make_loader(max_length=6)
    texts = ["___", "___ X ___ Y ___", "___ X Y ___ Z W ___"]
    rows = fill(never_finishing(kind, loader, decoding=decoding, **options), loader, texts)
    assert [len(row["prediction"].split()) for row in rows] == [6, 6, 7]
    for text, row in zip(texts, rows, strict=True):
        assert re.fullmatch(text.replace(" ", ".* ").replace("___", "[^_]+"), row["prediction"])


def test_inst_fills_each_blank_first_however_keen_to_stop(make_loader):
    model = make_model("InsT", loader := make_loader(), show_steps=True)
    model.stop.bias.data += 200
    assert re.fullmatch(r"[^ _]+ X [^ _]+ Y [^ _]+", fill(model, loader, ["___ X ___ Y ___"])[0]["steps"][3])


def test_inst_inserts_anywhere_only_if_asked_and_never_inside_a_word(make_loader):
    loader = make_loader(LINES, "wordpiece", 50, max_length=30)
    assert len(loader.tokenizer.tokenize("teacakes")) > 2
    texts = ["teacakes teacakes ___"] * 20
    rows = fill(never_finishing("InsT", loader, decoding="sample"), loader, texts)
    assert all(row["prediction"].startswith("teacakes teacakes ") for row in rows)
    model = never_finishing("InsT", loader, decoding="sample", insert_anywhere=True)
    data, target = whole(loader.for_inputs(texts))
    used = {gap for row in model.predict(data) for gap, text in enumerate(row["end"]) if text}
    assert used == {0, len(target["given"][0]) // 2, len(target["given"][0])}


def test_lblm_writes_the_lengths_asked_for_and_shows_each_step(make_loader):
    loader = make_loader()
    model = make_model("LBLM", loader, show_steps=True)
    (row,) = fill(model, loader, ["<blank_3> X<blank_1><blank_1>."])
    assert re.fullmatch(r"\S+ \S+ \S+ X \S+ \S+ \.", row["prediction"])
    assert row["steps"][0] == row["text"] == "<blank_3> X <blank_2> ." and row["steps"][-1] == row["prediction"]
    assert [sum(map(int, re.findall(r"<blank_(\d)>", step))) for step in row["steps"]] == [5, 4, 3, 2, 1, 0]
    for step in row["steps"]:
        pattern = re.sub(r"<blank_(\d)> ", r"(\\S+ ){\1}", step.replace("[", r"\["))
        assert re.fullmatch(pattern, row["prediction"])


def test_the_unknown_token_can_be_ruled_out(make_loader):
    loader = make_loader()
    for allowed in (True, False):
        model = make_model("BLM", loader, write_unknown=allowed)
        model.word.bias.data[loader.tokenizer.unk_token_id] += 50
        assert ("[UNK]" in fill(model, loader, ["we <blank> tea"])[0]["prediction"]) == allowed


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("LBLM", "we ___", "needs the length of every blank"),
        ("LBLM", "<blank_0>", "from 1 to 8"),
        ("LBLM", "<blank_9>", "from 1 to 8"),
        ("LBLM", "<blank_5> <blank_4>", "from 1 to 8"),
        pytest.param("LBLM", f"<blank_{'9' * 5000}>", "from 1 to 8", id="huge"),
        ("BLM", "we <blank_2>", "train an LBLM"),
        ("InsT", "we <blank_2>", "train an LBLM"),
    ],
)
def test_a_blank_that_the_model_cannot_take_is_refused(make_loader, kind, text, message):
    loader = make_loader(max_length=8)
    with pytest.raises(DataError, match=message):
        fill(make_model(kind, loader), loader, [text])


@every_kind
def test_half_precision_and_gradient_checkpointing(make_loader, kind):
    loader = make_loader()
    model, data, gradients = make_model(kind, loader).train(), whole(loader).data, []
    for checkpointing in (None, {"use_reentrant": False}):
        model.encoder.gradient_checkpointing_enable(checkpointing)
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(sum(model(**data).values()).sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)
    exact = model.eval().log_likelihood(data)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model.log_likelihood(data), exact, rtol=0.02, atol=0)
        assert "_" not in fill(model, loader, [blanks_for(kind, "we ___ tea")])[0]["prediction"]


def test_bleu_joins_subwords():
    pytest.importorskip("sacrebleu")
    metric, target = InfillingBLEU(), {"given": [["it", "is", "."]], "text": ["it is un@@ beat@@ able ."]}
    assert metric.score(np.array(metric.statistics([{"end": ["", "", "unbeat@@ able", ""]}], target))) > 99.99


# The scripts


@every_kind
@pytest.mark.quick_cases(1)
def test_it_learns_and_the_scripts_agree(project, kind):
    sacrebleu = pytest.importorskip("sacrebleu")
    sentences = ["cats purr very softly .", "dogs bark at every single car !"]
    for split, rows in {
        "train": sentences * 16,
        "valid": sentences,
        "test": [*sentences, "owls bark too !"] * 5,
    }.items():
        write_csv(project.root / f"data/{split}.csv", [[row] for row in rows], ["text"])
    changes = {
        "model": {"args": {"architecture": {"width": 32, "layers": 1}, "n_mc": 8}},
        "data_loader": {"args": {"batch_size": 32, "eval_batch_size": 4, "score_trained_rows": True}},
        "optimizer": {"args": {"lr": 0.02}},
        "test_metrics": [{"type": "InfillingBLEU", "name": "bleu"}],
        "trainer": {"epochs": 120, "eval_every": 60, "save_period": 120},
    }
    folder = project.train(tiny(project.root / "data", kind, **changes)).folder
    assert logged(folder, "val_perplexity")[120] < 2  # a unigram model's is 12
    assert {"location_loss", "word_loss", "blank_loss"} <= records(folder)[0].keys()

    scores = json.loads(project.run("test", "-r", folder, "--set", "model.args.n_mc=0").out)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]), rel=1e-5)
    rows = records(folder / "test/predictions.jsonl")
    assert [row["original"] for row in rows[:3]] == [*sentences, "owls bark too !"]
    filled, originals = ([row[key] for row in rows] for key in ("prediction", "original"))
    assert 0 < scores["bleu"] < 100
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(filled, [originals], tokenize="none").score)

    (project.root / "data").rename(project.root / "gone")
    blank = "<blank_3>" if kind == "LBLM" else "___"
    texts = [f"cats {blank} .", f"dogs bark {blank} car !"]
    assert [row["prediction"] for row in project.run("predict", "-r", folder, *texts).rows] == sentences
    (inputs := project.root / "inputs.txt").write_text(f"{texts[0]}\n\n{texts[1]}\n")
    rows = project.run("predict", "-r", folder, "--data", inputs, "--set=model.args.show_steps=true").rows
    assert [row["prediction"] for row in rows] == [sentences[0], "", sentences[1]]
    assert [len(row["steps"]) for row in rows] == [4, 1, 4]


def test_samples_follow_the_seed_and_mistakes_are_reported(project, topics):
    folder = project.train(tiny(topics)).folder
    command = ["predict", "-r", folder, "___", "___", "--set", "model.args.decoding=sample"]
    first = project.run(*command).rows
    assert first[0] != first[1]
    assert first == project.run(*command).rows != project.run(*command, "--set", "seed=1").rows
    for setting, message in {
        "decoding=beam": "model.args.decoding: expected",
        "insert_anywhere=true": "unknown key",
        "architecture.heads=1": "cannot change",
    }.items():
        assert message in project.refused("-r", folder, "___", "--set", f"model.args.{setting}", script="predict")
    assert "Did you mean 'width'" in project.refused(tiny(topics), "--set", "model.args.architecture.widht=8")


@pytest.mark.parametrize("name", ["infilling_paper", "infilling_paper_triangular", "yelp"])
def test_the_other_configs_run(project, topics, name):
    config = ROOT / f"configs/{name}.json"
    settings = {
        "data_loader.data_files": json.dumps({"train": str(topics / "train.csv"), "test": str(topics / "test.csv")}),
        "data_loader.args.sha256": "null",
        "model.args.architecture.layers": 1,
        "model.args.architecture.width": 16,
        "trainer": json.dumps({"max_steps": 2, "save_dir": str(project.saved), "tensorboard": False}),
    }
    pytest.importorskip("sacrebleu")
    folder = project.train("-c", config, *(f"--set={key}={value}" for key, value in settings.items())).folder
    assert last(folder)["step"] == 2


@pytest.mark.exhaustive
@every_kind
def test_the_config_runs_on_the_sample_data(project, kind):
    settings = [f"--set=model.type={kind}", f"--set=trainer.save_dir={project.saved}", "--debug"]
    assert logged(project.train("-c", ROOT / "configs/infilling.json", *settings).folder, "val_perplexity")


@pytest.mark.parametrize("data", ["own", pytest.param("yelp", marks=pytest.mark.exhaustive)])
def test_the_config_takes_a_file_whole(project, request, monkeypatch, data):
    if data == "own":
        file = project.root / "long.txt"
        file.write_text("\n".join(" ".join(f"w{(row + n) % 2500}" for n in range(150)) for row in range(0, 2500, 25)))
    else:
        file = request.getfixturevalue("public_data") / "yelp-shen/sentiment.dev.0"
    changes = {"trainer.save_dir": str(project.saved), "n_gpu": 0, "data_loader.args.validation_split": 0.1}
    changes["data_loader.data_files"] = {"train": str(file), "valid": None, "test": None}
    monkeypatch.setattr(log, "warning", lambda *message: pytest.fail(str(message)))
    with ConfigParser.for_training(ROOT / "configs/infilling.json", changes, None, (), None, None, False) as parser:
        trainer = train.build_trainer(parser)

    loader, lines = trainer.data_loader, file.read_text().splitlines()
    assert loader.n_samples + trainer.eval_loaders["val"].n_samples == len(lines)
    assert [[token.text for token in row] for row in loader.dataset.rows] == [line.split() for line in lines]
    counts = Counter(" ".join(lines).split())
    assert {word for word, count in counts.items() if count > 1} <= loader.tokenizer.get_vocab().keys()


@pytest.mark.exhaustive
def test_the_yelp_config_names_the_right_files_and_trains_on_no_held_out_sentence(public_data):
    spec = read_config(ROOT / "configs/yelp.json")["data_loader"]

    def local(address):
        return f"{'yelp-shen' if 'shentianxiao' in address else 'yelp-li'}/{address.rpartition('/')[2]}"

    files = {split: [*map(local, addresses)] for split, addresses in spec["data_files"].items()}
    sums = {local(address): spec["args"]["sha256"][address] for split in files for address in spec["data_files"][split]}
    options = spec["args"] | {"data_dir": str(public_data), "sha256": sums}
    loader = InfillingLoader(UntrainedTokenizer("word", {}), data_files=files, **options)
    held = {line for name in files["valid"] + files["test"] for line in (public_data / name).read_text().splitlines()}
    assert loader.n_samples > 120_000
    assert not held & {" ".join(token.text for token in row) for row in loader.dataset.rows}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick_cases(1)
def test_the_export_loads_with_its_own_class_and_as_a_name(project, topics, kind):
    run = project.train(config := tiny(topics, kind)).folder
    folder, predict = project.export(run)
    text = "my <blank_2> is near the <blank_1>" if kind == "LBLM" else "my ___ is near the ___"
    assert predict(text) == project.run("predict", "-r", run, text).rows[0]["prediction"]
    named = config | {"model": {"type": kind, "args": {"name": str(folder)}}, "tokenizer": None}
    again = project.train(named, "--lr", 0).folder
    at_start = {0: min(logged(run, "val_loss").values())}  # as it starts trained
    assert logged(again, "val_loss") == pytest.approx(at_start | logged(run, "val_loss"))
    other = {"model": {"type": "BLM" if kind == "InsT" else "InsT", "args": {"name": str(folder)}}}
    assert f"holds a {kind}" in project.refused(named | other)
    folder.rename(project.root / "gone")
    assert project.report(again).sections["Examples"][0] == ["label", "original", "text", "prediction"]
