"""A checkpoint from someone else reaches nothing outside itself, and an odd one gets one line."""

import contextlib
import copy
import io
import pickle
import random
import shutil
import zipfile

import pytest
import torch
import trials
from support import last, toy_config

import export
import train
from options.trackers import trackers
from utils.config.read import merge
from utils.text import downloads

TEXTS = ["my [MASK] ___ kitten", "the [MASK] ___ puppy"]


def saved_as(project, checkpoint, name="theirs.pth"):
    (project.root / name).parent.mkdir(exist_ok=True, parents=True)
    torch.save(checkpoint, project.root / name)
    return project.root / name


@pytest.mark.parametrize("name", ["theirs.pth", "ckpt.pth", "saved/ckpt.pth", "folder/checkpoint-step3.pth"])
def test_pushes_trackers_and_save_dir_apply_only_if_given_again(project, monkeypatch, name):
    asked = []
    monkeypatch.setattr("options.hub.check_can_push", lambda *_: None)
    monkeypatch.setattr("options.hub.upload.check_can_push", lambda *_: None)
    monkeypatch.setattr("options.hub.upload.push", lambda path, repo, *_: asked.append(repo))
    monkeypatch.setattr(trackers._Wandb, "__init__", lambda *_: asked.append("wandb"))
    monkeypatch.setattr(trackers, "require", lambda *_: None)
    checkpoint = last(folder := project.train_until(3, toy_config()).folder)
    outward = {"push_to_hub": {"repo": "them/x", "public": True}, "wandb": True, "save_dir": str(project.root / "no")}
    checkpoint["config"]["trainer"] |= outward
    path = saved_as(project, checkpoint, f"mine/{name}")
    source = path.parent if "folder" in name else path
    with contextlib.chdir(project.root / "mine"):
        err = project.train("-r", source).err
        assert all(f"trainer.{key} applies only" in err for key in outward)
        assert asked == [] and not (project.root / "no").exists()
        project.train("-r", saved_as(project, checkpoint), "--set", "trainer.push_to_hub=me/y")
        assert asked == ["me/y"]

    torch.save(checkpoint, folder / "checkpoint-step3.pth")  # in its own folder, and so saved/ckpt.pth too
    project.train("-r", project.saved / "ckpt.pth")
    assert asked == ["me/y", "wandb", "them/x"]


@pytest.mark.parametrize("recipe", trials.NAMES)
@pytest.mark.quick_cases(2)
def test_predicting_and_exporting_read_and_fetch_nothing_that_it_names(project, monkeypatch, recipe):
    config = [*trials.configs_of(recipe, project.root).values()][-1]
    folder = project.train(merge(config, {"trainer": {"max_steps": 1}})).folder
    good, exported = last(folder), str(project.export(folder)[0])
    monkeypatch.setattr(downloads, "from_web", lambda *_: pytest.fail("it fetched an address"))
    if "LBLM" not in str(config["model"]):
        project.run("predict", "-r", saved_as(project, good), *TEXTS)

    address = {"data_loader": {"args": {"data_dir": "http://127.0.0.1:9/"}}}
    by_name = {"model": {"args": {"name": exported}}, "tokenizer": None}
    for change, entries in [
        ({}, {"data_loader": {}, "known_files": [], "data_files": {}}),
        (address, {"data_loader": {}}),
        (by_name, {"model": {}}),
        ({"tokenizer": {"type": exported, "args": {}}}, {"tokenizer": None}),
    ]:
        path = saved_as(project, good | entries | {"config": merge(good["config"], change)})
        assert "If you trust it" in project.refused("-r", path, *TEXTS, script="predict")
        assert "If you trust it" in project.refused("-r", path, "-o", project.root / "out", script="export")
    assert not (project.root / "out").exists()


@pytest.mark.parametrize("recipe", trials.NAMES)
def test_its_settings_cannot_claim_more_memory_than_its_weights(project, recipe):
    config = next(iter(trials.configs_of(recipe, project.root).values()))
    checkpoint = last(project.train(merge(config, {"trainer": {"max_steps": 1}})).folder)
    if "stored_config" in checkpoint["model"]:
        checkpoint["model"]["stored_config"]["vocab_size"] = 10**11
    elif "inner_width" in checkpoint["model"].get("architecture", {}):
        checkpoint["model"]["architecture"]["inner_width"] = 10**11
    else:
        pytest.skip("the test does not know which of this model's settings is a size")
    assert "far larger" in project.refused("-r", saved_as(project, checkpoint), *TEXTS, script="predict")


class Claim:
    def __reduce__(self):
        return bytearray, (10**12,)


def test_a_small_file_cannot_unpack_into_a_large_one(project):
    good = last(project.train(toy_config()).folder)
    nested = ["x"]
    for _ in range(40):
        nested = [nested, nested]
    repeated = good["state_dict"] | {"layers.0.weight": torch.zeros(1).expand(10**6, 10**6)}
    for entries in ({"config": good["config"] | {"notes": nested}}, {"state_dict": repeated}):
        assert "unpacks to far more" in project.refused("-r", saved_as(project, good | entries))
    assert "unsafe" in project.refused("-r", saved_as(project, good | {"notes": Claim()}))

    path = saved_as(project, good)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("theirs/data/99", bytes(2**25))
    assert "unpacks to far more" in project.refused("-r", path)


ODD = [None, -1, 1.5, True, "x", [], ["x"], {}, {"x": None}, {1: 2}, torch.ones(2)]


def places_in(value, depth):
    if isinstance(value, dict) and depth:
        for key in value:
            yield [key]
            yield from ([key, *rest] for rest in places_in(value[key], depth - 1))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 9))])
def test_an_odd_entry_gives_one_error_or_does_no_harm(project, seed):
    good = last(project.train_until(13, toy_config()).folder)
    rng, places = random.Random(seed), list(places_in(good, 2))
    with contextlib.chdir(project.root):
        for place in places:
            odd = owner = copy.deepcopy(good)
            for key in place[:-1]:
                owner = owner[key]
            owner[place[-1]] = rng.choice(ODD)
            if rng.random() < 0.2:
                del owner[place[-1]]
            path = saved_as(project, odd)
            shutil.rmtree("out", ignore_errors=True)
            for script, args in [(train, []), (export, ["-o", "out"])]:
                with contextlib.redirect_stderr(io.StringIO()):
                    assert train.run_script(lambda: script.main(["-r", str(path), *args])) in (0, 2), place  # noqa: B023


def test_a_damaged_pickle_gets_one_line(project):
    with zipfile.ZipFile(path := project.root / "theirs.pth", "w") as archive:
        archive.writestr("theirs/data.pkl", pickle.dumps({"a": [1, 2]}, 2)[:-4] + b"R.")
        archive.writestr("theirs/version", "3\n")
    assert project.refused("-r", path).count("\n") == 1
