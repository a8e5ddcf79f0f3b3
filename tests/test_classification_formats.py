"""Checkpoints of each released format, which were written by a classifier."""

import json
import shutil

import pytest
from support import ROOT, last, load


def test_format_version_1_still_resumes_tests_and_predicts(project, topics):
    """The file was written by a run stopped in the middle of an epoch. Never make it again."""
    path = shutil.copy(ROOT / "tests/fixtures/format1.pth", project.root)
    expected = json.loads((ROOT / "tests/fixtures/format1.json").read_text())
    assert load(path)["format_version"] == 1
    row = project.run("predict", "-r", path, expected["text"]).rows[0]
    assert row["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
    here = ["--set", f"data_loader.args.data_dir={topics}", "--set", f"trainer.save_dir={project.saved}"]
    assert json.loads(project.run("test", "-r", path, *here).out)["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    folder = project.train("-r", path, *here).folder
    assert last(folder)["scores"]["val_loss"] == pytest.approx(expected["final_val_loss"], abs=1e-3)
