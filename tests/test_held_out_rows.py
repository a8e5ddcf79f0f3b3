"""A row that a run has trained on is never scored as held out, in any recipe."""

import random

import numpy as np
import pytest
import torch
from marked_rows import BUILT_IN, COLUMNS, RECIPE_OF, TEXT_SETTING, Marked, marks_in, row, sides
from support import last, logged

import data_loader as module_data
from base import BaseDataLoader
from base.batching import hold_out
from base.holding_out import Rows, RunHistory, split_rows
from data_loader.text_loader import TextLoader
from parse_config import ConfigParser
from utils.config.read import merge
from utils.errors import ConfigError, DataError, UserError
from utils.run.migrations import note_changed_settings
from utils.seeding import generator

ROWS = [row(mark) for mark in range(40)]
FORMAT_1 = {"format_1": {"seed": 7, "amount": 0.25}}


def only(*names):
    return [name for name in names if name in RECIPE_OF]


def one_by_default(variants):
    return variants[:1] + [pytest.param(variant, marks=pytest.mark.exhaustive) for variant in variants[1:]]


def marked(root, variant, rows=ROWS):
    data = Marked(root, variant)
    data.write(rows)
    return data


def edited(rows, rng, new_rows):
    rows = [row for row in rows if rng.random() > 0.15]
    for new in new_rows:
        rows.insert(rng.randint(0, len(rows)), new)
    if rng.random() < 0.5:
        rng.shuffle(rows)
    return rows


# base/holding_out.py


def rows_of(table, has_groups, has_classes):
    keys, groups, classes = np.array(table).T
    return Rows(len(table), classes if has_classes else None, keys, groups if has_groups else None)


@pytest.mark.parametrize("format_1", [False, True])
def test_no_history_of_edits_scores_a_trained_row(format_1):
    for seed in range(150):
        rng = random.Random(seed)
        options = rng.random() < 0.5 and not format_1, rng.random() < 0.5
        pool = [(rng.randrange(400), rng.randrange(40), rng.randrange(3)) for _ in range(100)]
        first = table = pool[:60]
        rows = rows_of(table, *options)
        split = split_rows(
            rows, rng.choice([0.1, 0.3, 12]), seed, RunHistory({"held_out": FORMAT_1} if format_1 else None)
        )
        assert sorted([*split.kept, *split.held_out]) == list(range(60))
        if not format_1:
            assert not set(rows.keys[split.kept]) & set(rows.keys[split.held_out])
        if rows.groups is not None:
            assert not set(rows.groups[split.kept]) & set(rows.groups[split.held_out])
        if rows.classes is not None:
            assert set(rows.classes[split.kept]) == set(rows.classes)

        trained = set(rows.keys[split.kept])
        held_out_groups = {table[index][1] for index in split.held_out}
        for _ in range(5):
            table = edited(table, rng, rng.sample(pool, 10))
            if "digest" not in split.record and rng.random() < 0.3:  # the first file comes back
                table = first
            rows = rows_of(table, *options)
            try:
                split = split_rows(rows, 0.5, rng.randrange(9), RunHistory({"held_out": split.record}))
            except DataError:
                assert not set(rows.keys) & set(split.record["keys"].tolist())
                continue
            trained |= set(rows.keys[split.kept])
            assert not trained & set(rows.keys[split.held_out])
            if rows.groups is not None:
                assert not held_out_groups & set(rows.groups[split.kept])


def test_the_amount_is_met_as_nearly_as_groups_allow():
    rows = Rows(100, keys=np.arange(100), groups=np.arange(100) // 5)
    assert [len(split_rows(rows, amount, 0, RunHistory()).held_out) for amount in (0.2, 12, 13, 1)] == [20, 10, 15, 5]
    with pytest.raises(ConfigError, match="one group"):
        split_rows(Rows(9, keys=np.arange(9), groups=np.zeros(9, int)), 0.3, 0, RunHistory())


def test_a_class_that_is_never_first_in_its_group_keeps_a_training_row():
    classes = np.array([0, 1] + [0] * 18)
    for seed in range(30):
        assert 1 in split_rows(Rows(20, classes, np.arange(20), np.arange(20) // 2), 0.8, seed, RunHistory()).kept


@pytest.mark.parametrize(
    ("before", "change", "is_refused"),
    [
        ({"validation_split": 0.25}, {"validation_split": 0.5, "batch_size": 3, "data_dir": "moved"}, False),
        ({"validation_split": 0.25}, {"max_length": 9}, True),
        ({"validation_split": 0.25}, {"label_column": "other"}, True),
        ({"validation_split": 0.25}, {"skip_rows": 1}, True),
        ({}, {}, False),
        ({}, {"validation_split": 0.5}, True),
    ],
)
def test_a_format_1_split_needs_the_settings_that_gave_its_rows(before, change, is_refused):
    record = {"format_1": {"seed": 7, "amount": before.get("validation_split")}}
    checkpoint = {"config": {"data_loader": {"args": before}}, "held_out": record}
    now = {"data_loader": {"args": before | change}}
    note_changed_settings(checkpoint, now)
    if is_refused:
        with pytest.raises(ConfigError, match=next(iter(change))):
            split_rows(Rows(40), 0.25, 0, RunHistory(checkpoint))
    else:
        assert len(split_rows(Rows(40), 0.25, 0, RunHistory(checkpoint)).held_out) == 10


# The recipes


@pytest.mark.parametrize("variant", one_by_default(BUILT_IN))
def test_the_scripts_score_no_trained_row(project, monkeypatch, variant):
    seen = {False: set(), True: set()}  # by whether the loader was evaluating
    load = BaseDataLoader.load

    def recording_load(self, *args, **kwargs):
        batch = load(self, *args, **kwargs)
        seen[self.evaluating].update(marks_in(batch.data))
        return batch

    monkeypatch.setattr(BaseDataLoader, "load", recording_load)
    data = marked(project.root, variant)
    folder = project.train_until(2, merge(data.config, {"trainer": {"epochs": 2}})).folder
    data.write(edited(ROWS, random.Random(0), map(row, range(40, 50))))
    project.train("-r", folder)
    changes = ["seed=1", "data_loader.args.split_seed=1", "data_loader.args.validation_split=0.9"]
    project.run("test", "-r", folder, *[word for change in changes for word in ("--set", change)])
    assert last(folder)["held_out"]
    assert len(seen[True]) > 4
    assert seen[False] & set(range(40, 50))
    assert not seen[True] & seen[False]


@pytest.mark.parametrize("variant", RECIPE_OF)
def test_only_split_seed_decides_and_equal_texts_stay_together(tmp_path, variant):
    data = marked(tmp_path, variant, ROWS + ROWS[::2])
    train, valid = sides(data.loader())
    assert train == set(range(40)) - valid
    assert 6 <= len(valid) <= 15
    assert sides(data.loader(config=data.config | {"seed": 1}))[1] == valid
    assert sides(data.loader(split_seed=1))[1] != valid


@pytest.mark.parametrize("variant", RECIPE_OF)
def test_edits_to_the_file_move_no_row_to_the_other_side(tmp_path, variant):
    rng = random.Random(1)
    rows = ROWS
    data = marked(tmp_path, variant)
    loader = data.loader()
    trained, scored = sides(loader)
    for start in (40, 50, 60):
        rows = edited(rows, rng, [*map(row, range(start, start + 10)), *rng.sample(ROWS, 8)])
        checkpoint = data.checkpoint(loader)
        data.write(rows)
        loader = data.loader(checkpoint, split_seed=start, validation_split=0.6)
        train, valid = sides(loader)
        assert len(train | valid) == len({row["text"] for row in rows})
        trained |= train
        scored |= valid
        assert not trained & scored


@pytest.mark.parametrize("variant", RECIPE_OF)
def test_what_cannot_be_known_is_an_error(tmp_path, variant):
    data = marked(tmp_path, variant)
    loader = data.loader()
    checkpoint = data.checkpoint(loader)
    with pytest.raises(UserError, match=r"data_files\.valid"):
        data.loader(checkpoint, **{TEXT_SETTING.get(data.recipe, "text_column"): "other"})

    with_valid_file = merge(data.config, {"data_loader": {"data_files": {"valid": data.file.name}}})
    trained_on_all = data.checkpoint(data.loader(checkpoint, with_valid_file))
    with pytest.raises(ConfigError, match="trained on every row"):
        data.loader(trained_on_all)

    data.write([row(mark) for mark in sides(loader)[0]])
    with pytest.raises(DataError, match="that this run held out"):
        data.loader(checkpoint)
    with pytest.raises(DataError, match="too old"):
        data.loader(checkpoint | {"held_out": FORMAT_1})


@pytest.mark.parametrize("variant", BUILT_IN)
def test_a_format_1_run_keeps_its_split_and_then_remembers_it(tmp_path, variant):
    marks = [*range(30), *range(10)]
    data = marked(tmp_path, variant, [row(mark) for mark in marks])
    fresh = data.loader()
    if variant == "masked_lm":
        places = [index for index in range(40) if round((index + 1) / 4) > round(index / 4)]
    else:
        places = hold_out(40, 0.25, generator(7, "split"), getattr(fresh.dataset, "strata", None))[1]
    expected = [{marks[index] for index in range(40) if (index in places) == side} for side in (False, True)]
    assert expected[0] & expected[1]

    loader = data.loader(data.checkpoint(fresh, FORMAT_1), validation_split=0.5)
    assert sides(loader) == expected
    checkpoint = data.checkpoint(loader)
    assert sides(data.loader(checkpoint)) == expected

    data.write([row(mark) for mark in [50, *reversed(marks)]])
    assert sides(data.loader(checkpoint)) == [expected[0] | {50}, expected[1] - expected[0]]


@pytest.mark.parametrize("variant", only("infilling_joined"))
def test_a_format_1_run_of_joined_sentences_keeps_its_joined_rows(tmp_path, variant):
    data = marked(tmp_path, variant)
    loader = data.loader(data.checkpoint(data.loader(), FORMAT_1))
    checkpoint = data.checkpoint(loader)
    expected = hold_out(40 * 3 // 5, 0.25, generator(7, "split"))[1].tolist()
    assert loader.held_out.tolist() == data.loader(checkpoint).held_out.tolist() == expected
    with pytest.raises(UserError, match=r"data_files\.valid"):
        data.loader(checkpoint, join_sentences=False)
    data.write([row(50), *ROWS])
    with pytest.raises(DataError, match="joined sentences"):
        data.loader(checkpoint)


# Groups


@pytest.mark.parametrize("variant", [variant for variant in RECIPE_OF if variant != "ranking"])
def test_a_group_stays_on_one_side(tmp_path, variant):
    data = marked(tmp_path, variant)
    loader = data.loader(group_column="Group")
    train, valid = sides(loader)
    groups = {mark // 4 for mark in valid}
    assert len(valid) == 4 * len(groups) in (8, 12)
    assert len(train) == 40 - len(valid)

    checkpoint = data.checkpoint(loader)
    data.write([*ROWS, row(50, group=f"{min(groups)}.0"), row(51, group=min(train) // 4)])
    assert sides(data.loader(checkpoint, group_column="group"))[0] == train | {51}

    # Text 0 is in every other group.
    data.write(ROWS + [row(0, group) for group in range(0, 10, 2)])
    for seed in range(3):
        train, valid = sides(data.loader(group_column="group", split_seed=seed))
        assert not train & valid
        assert not {mark // 4 for mark in train - {0}} & {mark // 4 for mark in valid - {0}}


@pytest.mark.parametrize("variant", one_by_default([variant for variant in BUILT_IN if variant != "ranking"]))
def test_only_a_file_that_is_split_needs_the_group_column(project, variant):
    data = marked(project.root, variant)
    plain = data.write(ROWS[:8], [name for name in COLUMNS if name != "group"], project.root / "plain.csv")
    config = data.config_with(group_column="group")
    folder = project.train(merge(config, {"trainer": {"epochs": 1}})).folder
    project.run("test", "-r", folder, "--data", plain)
    if variant != "masked_lm":  # which would want a [MASK]
        project.run("predict", "-r", folder, "--data", plain)
    assert "there is no column 'group'" in project.refused(config, "--data", plain)

    other = data.write(ROWS[8:16], [name for name in COLUMNS if name != "group"], project.root / "other.csv")
    files = {"train": plain.name, "valid": other.name}
    assert logged(project.train(merge(config, {"data_loader": {"data_files": files}})).folder, "val_loss")


def test_a_loader_that_cannot_keep_groups_refuses_them(tmp_path):
    class Mine(TextLoader):
        def __init__(self, **options):
            super().__init__(**options)
            self.start({"train": [(torch.full([1], number), 0) for number in range(9)]}, None)

    class Forgetful(Mine):
        takes_group_column = True

    (tmp_path / "a.txt").write_text("a")
    options = {"data_files": {"train": str(tmp_path / "a.txt")}, "batch_size": 2, "validation_split": 3}
    assert len(Mine(**options).held_out) == 3
    for loader in (Mine, Forgetful):
        with pytest.raises(ConfigError, match=f"{loader.__name__} cannot keep groups"):
            loader(group_column="group", **options)
    for variant in only("ranking"):
        with pytest.raises(ConfigError, match="RankingLoader cannot keep groups"):
            marked(tmp_path, variant).loader(group_column="group")


@pytest.mark.parametrize("variant", [name for name, recipe in RECIPE_OF.items() if recipe != "ranking"])
def test_renaming_the_groups_scores_no_trained_row(tmp_path, variant):
    data = marked(tmp_path, variant)
    loader = data.loader(group_column="group")
    checkpoint = data.checkpoint(loader)
    _, scored = sides(loader)
    data.write([entry | {"group": f"G{entry['group']}"} for entry in ROWS])
    train, valid = sides(data.loader(checkpoint, group_column="group"))
    assert valid == scored
    assert not train & scored


@pytest.mark.parametrize("variant", RECIPE_OF)
def test_init_on_the_same_data_holds_out_no_row_that_its_weights_have_learnt(tmp_path, variant):
    data = marked(tmp_path, variant)
    loader = data.loader()
    trained, _ = sides(loader)
    parser = ConfigParser(data.config_with(split_seed=1), training=False)
    parser.init_checkpoint = data.checkpoint(loader)
    data.write([*map(row, range(40, 43)), *ROWS])
    _, valid = sides(parser.init_obj("data_loader", module_data))
    assert valid and not valid & trained
