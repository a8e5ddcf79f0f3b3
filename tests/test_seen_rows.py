"""A row that the weights have seen is never scored as held out, in any recipe."""

import json
import random

import pytest
import torch
from marked_rows import BUILT_IN, RECIPE_OF, Marked, marks_in, row
from support import load, logged, records, topic_rows, write_csv
from tiny_classifier import tiny

import train
from parse_config import ConfigParser
from utils.config.read import merge

LEFT_OUT = "trained_rows_left_out"


def marks_of(loader):
    return {mark for data, _ in loader for mark in marks_in(data)}


def disguised(entry, rng):
    """The same text, or one that the tokenizer cannot tell from it."""
    return entry | {"text": rng.choice([entry["text"], entry["text"].replace(" y", "  y")])}


@pytest.mark.parametrize("variant", RECIPE_OF)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.quick_cases(len(RECIPE_OF))
def test_planted_copies_and_groups_are_never_scored(tmp_path, variant, seed):
    rng = random.Random(seed)
    data = Marked(tmp_path, variant)
    pool = [row(mark) for mark in rng.sample(range(200), 90)]
    training = pool[:60] + [disguised(entry, rng) for entry in rng.sample(pool[:60], 15)]
    data.write(rng.sample(training, len(training)))
    for name, own in {"valid": pool[60:75], "test": pool[75:]}.items():
        planted = own + [disguised(entry, rng) for entry in rng.sample(pool[:60], 8)]
        data.write(rng.sample(planted, len(planted)), file=tmp_path / f"{name}.csv")

    groups = {} if variant == "ranking" else {"group_column": "group"}
    for files, args in [({"valid": "valid.csv"}, {}), ({}, {}), ({}, groups)]:
        loader = {"args": args | {"split_seed": seed}, "data_files": files | {"test": "test.csv"}}
        config = merge(data.config, {"data_loader": loader, "trainer": {"save_dir": str(tmp_path / "saved")}})
        with ConfigParser(config) as parser:
            trainer = train.build_trainer(parser)
        trained, valid, test = map(marks_of, [trainer.data_loader, *trainer.eval_loaders.values()])
        assert valid and not valid & trained
        assert test >= {int(entry["text"][1:4]) for entry in pool[75:]} and not test & trained
        if args:
            assert not {mark // 4 for mark in valid} & {mark // 4 for mark in trained}


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_a_test_file_is_scored_on_its_unseen_rows_with_the_training_file_gone(project, recipe):
    data = Marked(project.root, recipe)
    data.write([row(mark) for mark in range(24)])
    valid = data.write([row(mark) for mark in range(100, 108)], file=project.root / "valid.csv")
    folder = project.train(
        data.config, f"--set=data_loader.data_files.valid={valid}", "--set=trainer.max_steps=2"
    ).folder
    data.file.unlink()

    def scores(marks, *flags):
        file = data.write([row(mark) for mark in marks], file=project.root / "test.csv")
        return json.loads(project.run("test", "-r", folder, "--data", file, "--resamples", 0, *flags).out)

    unseen = scores(range(40, 48))
    mixed = scores([0, 1, *range(40, 48), 2])
    assert mixed.pop(LEFT_OUT) == 3
    if recipe != "infilling":  # whose blanks go by a row's place in the file
        assert mixed.keys() == unseen.keys()
        for name, value in unseen.items():
            assert mixed[name] == (None if value is None else pytest.approx(value, rel=1e-4))
    if recipe != "masked_lm":  # whose predictions are for blocks of tokens
        marked = [entry.get("trained_on", False) for entry in records(folder / "test/predictions.jsonl")]
        assert marked == [True, True, *[False] * 8, True]
    assert LEFT_OUT not in scores([0, 1, 40], "--set", "data_loader.args.score_trained_rows=true")

    seen = data.write([row(mark) for mark in range(8)], file=project.root / "seen.csv")
    assert "score_trained_rows" in project.refused("-r", folder, "--data", seen, script="test")


def test_the_card_gives_the_count_and_only_the_unseen_score(project, topics):
    folder = project.train(tiny(topics)).folder
    new = topic_rows(12, 77)
    mixed = write_csv(project.root / "mixed.csv", [*topic_rows(45, 0)[:12], *new])
    scores = json.loads(project.run("test", "-r", folder, "--data", mixed).out)
    rows = records(folder / "test/predictions.jsonl")
    assert scores["accuracy"] == pytest.approx(sum(entry["label"] == entry["prediction"] for entry in rows[12:]) / 12)
    exported, _ = project.export(folder)
    assert "trained_rows_left_out | 12" in (exported / "README.md").read_text()


def test_a_validation_file_given_on_resume_cannot_be_the_training_file(project, topics):
    folder = project.train_until(3, tiny(topics)).folder
    assert "score_trained_rows" in project.refused("-r", folder, "--set", "data_loader.data_files.valid=train.csv")


def test_what_the_ancestors_of_init_have_seen_is_not_held_out(project, topics):
    first = project.train(tiny(topics)).folder
    other = write_csv(project.root / "other.csv", topic_rows(30, 5))
    second = project.train(tiny(topics), "--init", first, f"--set=data_loader.data_files.train={other}").folder

    new = topic_rows(6, 9)
    grown = write_csv(project.root / "grown.csv", [*topic_rows(45, 0), *new])
    third = project.train(tiny(topics), "--init", second, "--data", grown).folder
    held_out = load(third / "model_best.pth")["held_out"]["indices"].tolist()
    assert held_out and min(held_out) >= 45
    assert not logged(third, f"val_{LEFT_OUT}")
    assert "score_trained_rows" in project.refused(tiny(topics), "--init", second, "--data", topics / "train.csv")


def test_copies_in_another_case_stay_on_one_side_of_an_uncased_tokenizer(project, topics):
    rows = topic_rows(60, 3)
    file = write_csv(project.root / "tickets.csv", [*rows, *((text.upper(), label) for text, label in rows)])
    config = tiny(topics, tokenizer={"args": {"lowercase": True}}, trainer={"max_steps": 1})
    held_out = load(project.train(config, "--data", file).folder / "model_best.pth")["held_out"]["indices"].tolist()
    assert len(held_out) == 12 and {index + 60 for index in held_out if index < 60} == set(held_out[6:])


def test_an_older_checkpoint_is_known_by_its_training_file(project, topics):
    path = project.train(tiny(topics)).folder / "model_best.pth"
    torch.save({key: value for key, value in load(path).items() if key not in ("seen", "rules_version")}, path)
    mixed = write_csv(project.root / "mixed.csv", [*topic_rows(45, 0)[:5], *topic_rows(12, 77)])
    assert json.loads(project.run("test", "-r", path, "--data", mixed).out)[LEFT_OUT] == 5


def test_what_an_older_init_has_seen_is_not_held_out(project, topics):
    other = write_csv(project.root / "other.csv", topic_rows(45, 0))
    path = project.train(tiny(topics), f"--set=data_loader.data_files.train={other}").folder / "model_best.pth"
    torch.save({key: value for key, value in load(path).items() if key not in ("seen", "rules_version")}, path)
    grown = write_csv(project.root / "grown.csv", [*topic_rows(45, 0), *topic_rows(6, 9)])
    folder = project.train(tiny(topics), "--init", path, "--data", grown).folder
    assert load(folder / "model_best.pth")["held_out"]["indices"].min() >= 45
