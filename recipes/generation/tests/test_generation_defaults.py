"""What a generator does with no settings: its lengths, the rows that it scores, and the shipped configs."""

import json
import random

import pytest
import transformers
from support import ROOT, WORDS, last, load, logged, records, topic_rows, write_csv

import data_loader as module_data
import model as module_model
import train
from parse_config import ConfigParser
from recipes.generation.tests.tiny import tiny, write_base, write_pairs
from utils.config.read import merge
from utils.log import log

UNSET = {"max_input_length": None, "max_target_length": None}
ONE_FILE = {"train": "a.csv", "valid": None, "test": None}


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS["cats"], k=count))


def config_of(folder, kind, rows, **args):
    write_csv(folder / "a.csv", rows, ["text", "target"])
    return tiny(folder, kind, data_loader={"args": UNSET | {"task_prompt": None} | args, "data_files": ONE_FILE})


def build(config):
    parser = ConfigParser(config, training=False)
    return parser.init_obj("data_loader", module_data), parser.init_obj("model", module_model)


@pytest.mark.parametrize(
    ("kind", "input_words", "target_words", "args"),
    [
        ("t5", 200, 150, {}),
        ("gpt2", 50, 5, {}),  # it has 64 positions
        ("gpt2", 5, 50, {}),
        ("gpt2", 50, 5, {"max_target_length": 8}),
        ("gpt2", 5, 50, {"max_input_length": 8}),
        ("gpt2", 0, 60, {"input_column": None}),
    ],
)
def test_what_the_model_can_read_is_not_truncated(tmp_path, kind, input_words, target_words, args):
    text, target = words(input_words), words(target_words, 1)
    loader, model = build(config_of(tmp_path, kind, [["purr", "paw"], [text, target]], **args))
    example = loader.dataset[1]
    assert loader.tokenizer.batch_decode([example.context, example.target], skip_special_tokens=True) == [text, target]
    assert example.target[-1] == loader.tokenizer.sep_token_id
    loader.pad_multiple = 7
    model(**next(iter(loader))[0])
    if input_words:
        assert target_words < model.transformer.generation_config.max_new_tokens < 2 * target_words + 16


def test_an_input_that_does_not_fit_leaves_the_target_whole(tmp_path):
    (example,) = build(config_of(tmp_path, "gpt2", [[words(300), words(20)]]))[0].dataset
    assert len(example.target) == 21 and 40 <= len(example.context) <= 43


def test_a_checkpoint_keeps_its_lengths_and_leaves_room_for_more_output(project):
    config = config_of(project.root, "gpt2", [[words(5, seed), "paw"] for seed in range(8)])
    run = project.train(config, "--set", "trainer.monitor=off").folder
    checkpoint = last(run)
    project.run("predict", "-r", run, words(100), "--set", "model.args.generation.max_new_tokens=25")

    parser = ConfigParser(config_of(project.root, "gpt2", [[words(5), words(40)]]), training=False)
    for stored in (checkpoint["data_loader"]["lengths"], [20, 10]):  # the second is as older runs have them
        parser.checkpoint = checkpoint | {"data_loader": {"lengths": stored}}
        loader = parser.init_obj("data_loader", module_data)
        assert loader.describe()["lengths"][:2] == stored[:2] and len(loader.dataset[0].target) == stored[-1]


@pytest.mark.parametrize("plain", [False, True])
def test_trained_rows_are_predicted_and_not_scored(project, plain):
    rows = [[text, text] for text, _ in topic_rows(16, 0)]
    config = config_of(project.root, "gpt2", rows[:12], input_column=None if plain else "text")
    config["tokenizer"]["args"]["lowercase"] = True
    run = project.train(config, "--set", "trainer.monitor=off").folder
    seen = [rows[0], [rows[1][0].upper()] * 2, ["paw", rows[2][1]] if plain else [rows[2][0], "paw"]]

    def scores(tested):
        file = write_csv(project.root / "test.csv", tested, ["text", "target"])
        return json.loads(project.run("test", "-r", run, "--data", file, "--resamples", 0).out)

    assert scores(rows[12:]) | {"trained_rows_left_out": 3} == pytest.approx(scores(seen + rows[12:]))
    assert len(records(run / "test/predictions.jsonl")) == 7


@pytest.mark.parametrize("input_column", ["text", None])
def test_copies_that_give_the_same_tokens_are_held_out_together(tmp_path, input_column):
    rows = [[case(text)] * 2 for text, _ in topic_rows(20, 0) for case in (str.lower, str.upper, str.title)]
    config = config_of(tmp_path, "gpt2", rows, input_column=input_column, validation_split=0.3)
    config["tokenizer"]["args"]["lowercase"] = True
    loader, _ = build(config)
    kept, held_out = ([(*e.context, *e.target) for e in part.dataset] for part in (loader, loader.split_validation()))
    assert (len(kept), len(held_out)) == (42, 18) and not set(kept) & set(held_out)


def test_the_input_as_its_own_target_is_refused(project):
    config = tiny(write_pairs(project.root / "pairs"), "t5")
    assert "input_column" in project.refused(config, "--set", "data_loader.args.target_column=Text")


def test_a_score_that_stays_at_0_does_not_keep_the_untrained_model(project):
    rows = [[text, f"the old one is near {number}"] for number, (text, _) in enumerate(topic_rows(40, 0))]
    config = config_of(project.root, "gpt2", rows, validation_split=0.2, max_target_length=6)
    config = merge(config, {"model": {"args": {"name": str(write_base(project.root / "base")), "architecture": None}}})
    run = project.train(config | {"tokenizer": None}, "--set", "trainer.monitor=max val_exact_match").folder
    assert logged(run, "val_exact_match") == {0: 0, 4: 0}
    assert load(project.saved / "best.pth")["step"] == 4


def write_tiny_copy(folder, name):
    """A tiny random model with that model's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    real = transformers.AutoConfig.from_pretrained(name)
    if real.is_encoder_decoder:
        config = transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
        transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    else:
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.pretrained
@pytest.mark.parametrize("data", ["own", pytest.param("e2e-nlg", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", ["seq2seq", "causal_lm"])
def test_a_shipped_config_takes_a_file_whole(project, request, monkeypatch, name, data):
    changes = {"trainer.save_dir": str(project.saved), "n_gpu": 0, "data_loader.args.validation_split": 0.1}
    if data == "own":
        rows = [[f"{words(60 if n < 9 else 3, n)} {n}", words(30 if n < 9 else 1, n)] for n in range(2000)]
        file, count = write_csv(project.root / "a.csv", rows, ["text", "target"]), len(rows)
    else:
        file, count = request.getfixturevalue("public_data") / "e2e-nlg/devset.csv", 4672
        changes |= {"data_loader.args.input_column": "mr", "data_loader.args.target_column": "ref"}
    config = ROOT / f"configs/{name}.json"
    changes["model.args.name"] = write_tiny_copy(
        project.root / "base", json.loads(config.read_text())["model"]["args"]["name"]
    )
    changes["data_loader.data_files"] = {"train": str(file), "valid": None, "test": None}
    monkeypatch.setattr(log, "warning", lambda *message: pytest.fail(str(message)))
    with ConfigParser.for_training(config, changes, None, (), None, None, False) as parser:
        trainer = train.build_trainer(parser)

    loader = trainer.data_loader
    assert loader.n_samples + trainer.eval_loaders["val"].n_samples == count
    assert trainer.total_steps == 3 * len(loader) > 300
    as_written = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    for example in loader.dataset:
        texts = loader.tokenizer.batch_decode([example.context, example.target], **as_written)
        assert [text.split() for text in texts] == [example.pair.text.split(), example.pair.references[0].split()]
        assert len(example.target) < trainer.model.transformer.generation_config.max_new_tokens
