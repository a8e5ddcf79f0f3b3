"""Programs written against an earlier release, and the runs that it wrote."""

import contextlib
import json
import zipfile

import pytest
import torch
import toys
import trials
from support import ROOT, assert_same_run, last, load, records, toy_config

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


def test_renamed_members_and_arguments_still_work(tmp_path):
    from utils.batching import share_out
    from utils.losses import add, loss_sums

    from base import batching
    from base.batching import MicroBatch
    from base.step.losses import loss_counts
    from utils.files import try_lock
    from utils.run.resume import CheckpointSource
    from utils.run.state import RunState, loss_means

    state = RunState(stale=2, settled=False)
    state.stale += 1
    assert (state.bad_validations, state.validated, state.settled) == (3, False, False)
    assert CheckpointSource(None, None, home="here").run_dir == CheckpointSource(None, None, "here").home == "here"
    assert (MicroBatch, share_out) == (batching.MicroBatch, batching.shard_batch)

    output, target = torch.randn(5, 3), torch.tensor([0, 1, 2, 0, 1])
    sums = add(loss_sums(toys.toy_steep, *part) for part in zip(output.split(3), target.split(3), strict=True))
    means = loss_means(sums, loss_counts(toys.toy_steep, target))
    torch.testing.assert_close(means["loss"], toys.toy_steep(output, target))
    with (tmp_path / "lock").open("ab") as first, (tmp_path / "lock").open("ab") as second:
        assert (try_lock(first), try_lock(second)) == (True, False)


def test_a_subclass_that_overrides_the_old_methods_is_still_called(project, monkeypatch):
    calls = []

    class Old(Trainer):
        def train(self):
            super().train()

        def _save_checkpoint(self):
            calls.append("save")
            super()._save_checkpoint()

        def _train_epoch(self, epoch):
            calls.append("epoch")
            super()._train_epoch(epoch)

        def _train_step(self, micro_batches):
            super()._train_step(micro_batches)
            calls.append(self.state.step)

        def _evaluate(self, split):
            calls.append(split)
            return super()._evaluate(split)

    reference = project.train(toy_config()).folder
    monkeypatch.setattr(train, "Trainer", Old)
    folder = project.train_until(7, toy_config()).folder
    project.train("-r", folder)
    assert calls[:10] == ["epoch", 1, 2, 3, 4, "val", "save", 5, "epoch", 6]
    assert_same_run(folder, reference)
