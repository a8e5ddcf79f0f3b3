"""Intervals resample groups in every recipe that takes a group_column, or else are not given."""

import json

import pytest
from marked_rows import RECIPE_OF, Marked, row

GROUPED = ["--set", "data_loader.args.group_column=group", "--set", "trainer.max_steps=1"]
PACKED = ("masked_lm", "infilling_joined", "decoder")  # whose examples are not rows


@pytest.mark.parametrize("variant", [variant for variant in RECIPE_OF if variant != "ranking"])
@pytest.mark.quick_cases(1)
def test_held_out_rows_and_a_test_file_are_resampled_by_group(project, variant):
    marked = Marked(project.root, variant)
    marked.write(map(row, range(96)))
    run = project.train(marked.config, *GROUPED).folder
    grouped = marked.write(map(row, range(200, 232)), file=project.root / "grouped.csv")
    for data, groups in [([], 6), (["--data", grouped], 8)]:
        result = project.run("test", "-r", run, "--resamples", "100", *data)
        assert (f"resample {groups} groups" in result.err) == (variant not in PACKED)
        assert bool(json.loads((run / "test/intervals.json").read_text())["intervals"]) == (variant not in PACKED)


@pytest.mark.skipif("tagging" not in RECIPE_OF, reason="needs that recipe")
def test_the_documents_of_a_conll_file_are_groups(project):
    def write(name, marks):
        sentences = ["-DOCSTART- O\n\n" * (mark % 3 == 0) + f"m{mark:03} O\nx B-letter\ny O\n\n" for mark in marks]
        (project.root / name).write_text("".join(sentences))
        return project.root / name

    config = Marked(project.root, "tagging").config_with(span_column=None, group_column="document")
    run = project.train(config, "--data", write("a.conll", range(60)), "--set", "trainer.max_steps=1").folder
    assert "resample 7 groups" in project.run("test", "-r", run, "--data", write("b.conll", range(90, 111))).err
