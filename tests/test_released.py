"""The runs that earlier releases wrote, and the methods that they had."""

import contextlib
import json
import zipfile

import pytest
import torch
import trials
from support import ROOT, last, load, records, toy_config

import train
from trainer import Trainer

ARCHIVES = sorted((ROOT / "tests/fixtures").glob("format1_*.zip"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_a_format_1_run_predicts_and_resumes_as_it_did(project, archive):
    """Each holds a stopped run, and what its own release went on to give. Never make them again."""
    with zipfile.ZipFile(archive) as files:
        files.extractall(project.root)
    expected = json.loads((project.root / "expected.json").read_text())
    assert last(project.root / "run")["format_version"] == 1
    with contextlib.chdir(project.root):
        trials.configs_of(archive.stem.removeprefix("format1_"), project.root / "data")
        assert_close(project.run("predict", "-r", "run", *expected["texts"]).rows, expected["predictions"])
        project.run("test", "-r", "run")
        project.export(project.root / "run")
        assert "Continuing in its folder" in project.train("-r", "run").err
    assert_close(records(project.root / "run"), expected["records"])
    assert load(project.saved / "ckpt.pth")["format_version"] == 2


def assert_close(found, expected):
    """Another processor rounds differently."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
    else:
        assert found == expected


FORMAT_2 = sorted(path for path in (ROOT / "tests/fixtures").glob("format2_*.zip") if path.stem != "format2_sweep")


@pytest.mark.parametrize("archive", FORMAT_2, ids=lambda path: path.stem)
def test_a_format_2_run_predicts_scores_and_resumes_as_it_did(project, archive):
    """Each holds a stopped run, and the weights with which its own release ended that run. Never make them again."""
    with zipfile.ZipFile(archive) as files:
        files.extractall(project.root)
    expected = json.loads((project.root / "expected.json").read_text())
    run = project.root / "saved/pinned/run"
    with contextlib.chdir(project.root):
        assert_close(project.run("predict", "-r", run, *expected["texts"]).rows, expected["predictions"])
        assert_close(json.loads(project.run("test", "-r", run, "--resamples", "0").out), expected["scores"])
        project.run("export", "-r", run, "-o", "exported")
        assert project.train("-r", run).folder == run
        # These rankers were validated on the queries that they trained on.
        flags = ["--set", "data_loader.args.score_trained_rows=true"] if "ranking" in archive.stem else []
        afresh = project.train("-c", "config.json", *flags).folder.absolute()

    for folder in (run, afresh):
        assert_close(records(folder), expected["records"])
        assert_close_weights(last(folder)["state_dict"], load(project.root / "weights.pt"))


def assert_close_weights(found, expected):
    """On another processor, Adam turns the rounding of a gradient that should be 0 into whole steps for a few."""
    assert found.keys() == expected.keys()
    gaps = torch.cat([(found[name].float() - expected[name].float()).abs().flatten() for name in expected])
    assert gaps.quantile(0.95) < 1e-4


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("_train_step", "train_step"),
        ("_evaluate", "score"),
        ("_train_epoch", "run_epochs"),
        ("_save_checkpoint", "save_checkpoint"),
    ],
)
def test_a_subclass_that_overrides_a_method_that_is_never_called_is_refused(project, monkeypatch, old, new):
    monkeypatch.setattr(train, "Trainer", type("Old", (Trainer,), {old: lambda self, *args: None}))
    assert f"Old.{old} would never be called. Use {new} " in project.refused(toy_config())
