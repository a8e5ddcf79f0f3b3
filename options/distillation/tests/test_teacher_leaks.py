"""A student is scored on no row that its teacher has seen, or that it is taught as unlabelled text."""

import pytest
import torch
from marked_rows import RECIPE_OF, Marked, marks_in, row
from support import last, topic_rows, write_csv
from tiny_classifier import tiny

from options.distillation.tests.teachers import built, taught
from utils.config.read import merge

ONE_FILE = {"valid": None, "test": None}


@pytest.mark.parametrize("is_old", [False, True])
def test_the_teachers_rows_are_not_held_out(project, is_old):
    rows = topic_rows(60, 0)
    first = write_csv(project.root / "train.csv", rows[:40])
    config = tiny(project.root, trainer={"max_steps": 1, "monitor": "off"}, data_loader={"data_files": ONE_FILE})
    run = project.train(config).folder
    if is_old:
        torch.save({key: value for key, value in last(run).items() if key != "seen"}, run / "checkpoint-step1.pth")
    config = taught(config, checkpoint=run)
    config["data_loader"]["args"]["validation_split"] = 12
    assert "score_trained_rows" in project.refused(config)

    config["data_loader"]["data_files"]["train"] = write_csv(project.root / "grown.csv", rows).name
    student = last(project.train(config).folder)
    assert len(student["held_out"]["indices"]) == 12
    assert student["held_out"]["indices"].min() >= 40

    if is_old:
        write_csv(first, rows[:9])
        assert "trainer.teacher.checkpoint" in project.refused(config)
        first.unlink()
        assert "trainer.teacher.checkpoint" in project.refused(config)
        project.train(config, "--set", "data_loader.args.score_trained_rows=true")


@pytest.mark.parametrize(
    "recipe", [name for name in ("classification", "masked_lm", "generation", "tagging") if name in RECIPE_OF]
)
@pytest.mark.quick_cases(2)
def test_unlabelled_rows_of_held_out_texts_and_groups_are_not_taught(project, recipe):
    data = Marked(project.root, recipe)
    data.write([row(mark) | {"text": f"m{mark:03} x unknown"} for mark in range(40)])
    config = merge(data.config_with(group_column="group"), {"trainer": {"max_steps": 1}})
    teacher = project.train(config).folder

    # New texts of each group, and in a new group, texts that the tokenizer cannot tell from the labelled ones.
    new = [row(100 + mark, group=mark // 4) for mark in range(40)]
    copies = [row(mark, group=99) | {"text": f"m{mark:03} x unheard"} for mark in range(40)]
    unlabelled = data.write([*new, *copies], ["text", "group"], project.root / "more.csv")
    config = taught(config, unlabelled, checkpoint=teacher)
    with built(project, config) as trainer:
        scored = {mark for batch, _ in trainer.eval_loaders["val"] for mark in marks_in(batch)}
        (added,) = trainer.data_loader.versions
        marks = {mark for batch, _ in added for mark in marks_in(batch)}
        trained = set(range(40)) - scored
        assert len(scored) in (8, 12)
        assert marks == trained | {100 + mark for mark in trained}

    # Those that are taught count as seen.
    data.write(new, file=(test := project.root / "test.csv"))
    student = project.train(config).folder
    assert f"{len(trained)} test rows are not scored" in project.run("test", "-r", student, "--data", test).err

    data.write(new, ["text", "other"], unlabelled)
    assert "group" in project.refused(config)
