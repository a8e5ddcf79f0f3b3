"""Which checkpoint is the best, and that the user ends up with it."""

import json
import shutil

import pytest
import torch
import toys
from support import ROOT, assert_same_run, last, load, logged, toy_config

import train
from parse_config import ConfigParser
from utils.config.read import merge, read_config

SCRIPTED = toy_config(metrics=["toy_scripted"], trainer={"monitor": "max val_toy_scripted"})


def test_best_pth_is_the_best_of_the_latest_run_or_else_its_last(project):
    toys.SCORES[:] = [0.1, 0.9, 0.2, 0.9]
    folder = project.train(SCRIPTED).folder
    assert (project.saved / "best.pth").samefile(folder / "model_best.pth")
    assert [load(project.saved / name)["step"] for name in ("best.pth", "ckpt.pth")] == [10, 15]
    project.run("test", "-r", project.saved / "best.pth")
    assert json.loads((folder / "test/tested.json").read_text())["step"] == 10

    project.train(toy_config(), "--debug")
    assert load(project.saved / "best.pth")["step"] == 10
    project.train_until(2, toy_config())  # which has no best yet
    assert load(project.saved / "best.pth")["step"] == 2
    project.train(toy_config(trainer={"monitor": "off"}))
    assert (project.saved / "best.pth").samefile(project.saved / "ckpt.pth")


def test_a_checkpoint_with_a_better_sibling_says_so(project):
    toys.SCORES[:] = [0.1, 0.9, 0.2, *[0] * 9]
    folder = project.train(SCRIPTED, "--set", "trainer.keep_checkpoints=3").folder
    lone = shutil.copy(project.saved / "ckpt.pth", project.root / "lone.pth")
    for path in (project.saved / "ckpt.pth", folder / "checkpoint-step5.pth", lone):
        assert "best of its run is step 10" in project.run("predict", "-r", path, "[1, 2, 3, 4]").err
    assert "model_best.pth" in project.run("test", "-r", project.saved / "ckpt.pth").err
    assert "step 10" in project.run("export", "-r", project.saved / "ckpt.pth", "-o", project.root / "out").err
    for path in (project.saved / "best.pth", folder, folder / "checkpoint-step10.pth"):
        assert "best of its run" not in project.run("predict", "-r", path, "[1, 2, 3, 4]").err


def test_a_trained_model_that_training_only_harms_stays_the_best(project):
    start = project.train(toy_config(trainer={"epochs": 9})).folder
    result = project.train(toy_config(), "--init", start, "--lr", 5)
    assert "did not beat" in result.out
    assert list(logged(result.folder, "val_loss")) == [0, 5, 10, 15]
    best = load(project.saved / "best.pth")
    assert best["scores"]["val_loss"] == load(start / "model_best.pth")["scores"]["val_loss"]
    torch.testing.assert_close(best["state_dict"], load(start / "model_best.pth")["state_dict"], rtol=0, atol=0)
    assert "| validation | loss |" in (project.export(result.folder)[0] / "README.md").read_text()


def test_step_0_is_validated_only_with_no_new_part_and_changes_no_weight(project):
    start = project.train(toy_config(seed=1)).folder
    wider = project.train(toy_config(model={"args": {"width": 9}}), "--init", start).folder
    assert 0 not in logged(wider, "val_loss") and 0 not in logged(start, "val_loss")
    with_it, without = (
        project.train(toy_config(trainer={"eval_at_start": value}), "--init", start).folder for value in ("auto", False)
    )
    assert (0 in logged(with_it, "val_loss"), 0 in logged(without, "val_loss")) == (True, False)
    torch.testing.assert_close(last(with_it)["state_dict"], last(without)["state_dict"], rtol=0, atol=0)
    stopped = project.train_until(2, toy_config(), "--init", start).folder
    (stopped / "checkpoint-step2.pth").unlink()
    assert "step 0. Continuing" in project.train("-r", stopped).err
    assert_same_run(stopped, with_it)


def test_step_0_counts_towards_neither_early_stop_nor_a_plateau(project):
    toys.SCORES[:] = [0.9, 0.1, 0.2, 0.3, 0.25, 0.28]
    plateau = {"type": "ReduceLROnPlateau", "args": {"patience": 0, "factor": 0.5}}
    trainer = {"eval_at_start": True, "eval_every": 2, "early_stop": 2, "log_every": 1}
    folder = project.train(merge(SCRIPTED, {"lr_scheduler": plateau, "trainer": trainer})).folder
    assert (last(folder)["step"], load(folder / "model_best.pth")["step"]) == (10, 0)
    assert list(logged(folder, "lr").values()) == [0.02] * 8 + [0.01] * 2


def test_a_hand_built_loader_keeps_the_rows_that_its_run_held_out(project):
    def trainer(resume, split_seed):
        config = ConfigParser({"trainer": {"epochs": 2 if resume else 1, "save_dir": project.saved}}, resume)
        loader = toys.BaseDataLoader(toys.Points(40, 0, 0), 8, validation_split=10, split_seed=split_seed)
        model = toys.ToyModel()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return train.Trainer(model, toys.toy_steep, [], optimizer, config, "cpu", loader, loader.split_validation())

    (first := trainer(None, 1)).train()
    resumed = trainer(first.config.save_dir, 2)
    assert list(resumed.eval_loaders["val"].sampler) == list(first.eval_loaders["val"].sampler)
    assert list(resumed.data_loader.sampler) == list(first.data_loader.sampler)


SAMPLE = {"args": {"data_dir": "sample://topics"}, "data_files": {s: f"{s}.csv" for s in ("train", "valid", "test")}}


@pytest.mark.parametrize(
    "own, splits, held_out",
    [
        ({"data_files": {"train": "/data/mine.csv"}}, ["train"], 0.1),
        ({"data_files": {"train": "https://example.invalid/mine.csv"}}, ["train"], 0.1),
        ({"data_files": {"train": "mine.csv"}}, ["train"], 0.1),
        ({"data_files": {"train": "mine.csv"}, "args": {"validation_split": 0.3}}, ["train"], 0.3),
        ({"data_files": {"train": "mine.csv", "valid": "/data/dev.csv"}}, ["train", "valid"], None),
        ({"data_files": {"train": "mine.csv", "test": "test.csv"}}, ["train", "test"], 0.1),
        ({"data_files": {"train": "mine.csv"}, "args": {"data_dir": "data/"}}, ["train", "valid"], None),
        ({"data_files": {"train": "mine.csv"}, "args": {"data_dir": "."}}, ["train"], 0.1),
        ({"data_files": {"train": "test.csv"}}, ["train", "valid", "test"], None),
        ({"args": {"batch_size": 2}}, ["train", "valid", "test"], None),
    ],
)
def test_a_config_with_its_own_training_file_leaves_the_sample_s_splits(tmp_path, monkeypatch, own, splits, held_out):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").touch()
    (tmp_path / "data").mkdir()
    (tmp_path / "data/valid.csv").touch()
    (tmp_path / "a.json").write_text(json.dumps({"data_loader": {"type": "L", **SAMPLE}}))
    (tmp_path / "b.json").write_text(json.dumps({"extends": "a.json", "data_loader": own}))
    changes = {f"data_loader.{part}.{key}": value for part in own for key, value in own[part].items()}
    for loader in (read_config("b.json"), ConfigParser(read_config("a.json"), None, changes, training=False)):
        assert list(loader["data_loader"]["data_files"]) == splits
        assert loader["data_loader"]["args"].get("validation_split") == held_out


def test_inherited_files_that_are_not_the_sample_s_stay(tmp_path):
    parent = {"extends": str(ROOT / "config.json"), "data_loader": {"data_files": {"valid": "/data/dev.csv"}}}
    (tmp_path / "a.json").write_text(json.dumps(parent))
    config = ConfigParser(
        {"extends": tmp_path / "a.json", "data_loader": {"data_files": {"train": "/data/x.csv"}}}, training=False
    )
    assert config["data_loader"]["data_files"] == {"train": "/data/x.csv", "valid": "/data/dev.csv"}


def test_the_two_links_alone_keep_the_best(project):
    project.train(toy_config(metrics=["toy_surprise"], trainer={"monitor": "max val_toy_surprise"}))
    best = load(project.saved / "best.pth")["step"]
    assert best < 15
    shutil.rmtree(project.saved / "toy")
    result = project.train("-r", project.saved / "ckpt.pth", "--set", "trainer.epochs=4")
    assert load(project.saved / "best.pth")["step"] == load(result.folder / "model_best.pth")["step"] == best


def test_a_folder_that_only_holds_a_copy_is_not_trained_in(project):
    folder = project.train(toy_config()).folder
    (mine := project.root / "mine").mkdir()
    shutil.copy(folder / "checkpoint-step15.pth", mine)
    (mine / "config.json").write_text("mine")
    changes = ["--set", "trainer.epochs=4", "--set", f"trainer.save_dir={project.saved}"]
    assert project.train("-r", mine, *changes).folder != mine
    assert (mine / "config.json").read_text() == "mine"


def test_a_run_resumed_through_a_link_stays_one_s_own(project):
    folder = project.train(toy_config()).folder
    (project.root / "latest").symlink_to(folder)
    project.train("-r", project.root / "latest", "--set", "trainer.epochs=4")
    assert project.train("-r", project.saved / "ckpt.pth", "--set", "trainer.epochs=5").folder == folder
