"""The parts of a sweep that need no model, and a sweep of every recipe."""

import csv
import json
import socket

import pytest
import torch
import trials
from support import records

from options.sweeps import claims
from options.sweeps.claims import Claims
from options.sweeps.processes import share_machine
from options.sweeps.search import Range
from utils.errors import UserError


@pytest.mark.parametrize("recipe", trials.NAMES)
@pytest.mark.quick_cases(2)
def test_every_recipe_is_swept_with_folds_or_says_why_not(project, recipe):
    config = next(iter(trials.configs_of(recipe, project.root).values()))
    out = project.root / "sweep"
    command = [config, "-o", out, "--set", "trainer.max_steps=2", "--grid", "data_loader.args.train_size=[0.5]"]
    if recipe in ("masked_lm", "decoder_pretraining"):
        assert "held in memory" in project.refused(*command, "--folds", "2", script="sweep")
        project.run("sweep", *command)
    else:
        project.run("sweep", *command, "--folds", "2")
        predictions = records(out / "predictions.jsonl")
        assert {row["fold"] for row in predictions} == {0, 1}
        examples = [row["example"] for row in predictions if "example" in row]
        assert examples == list(range(0 if recipe == "ranking" else len(predictions)))
    with (out / "results.csv").open(newline="") as file:
        assert {row["status"] for row in csv.DictReader(file)} == {"finished"}
    assert json.loads((out / "best.json").read_text())["data_loader"]["args"]["train_size"] == 0.5


def test_a_claim_on_another_machine_is_taken_over_only_after_it_has_gone_silent(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(claims.time, "monotonic", lambda: now)
    here = Claims(tmp_path)
    neighbour = Claims(tmp_path)
    monkeypatch.setattr(socket, "gethostname", lambda: "another machine")
    far = Claims(tmp_path)

    assert here.take("run")
    for _ in range(5):
        now += claims.LEASE
        assert here.renew() == []
        assert not far.take("run")
        assert not neighbour.take("run")
    now += claims.LEASE + 1
    assert far.take("run")
    assert here.renew() == ["run"]
    here.release("run")
    assert not neighbour.take("run")
    far.release("run")
    assert neighbour.take("run")


def test_each_job_has_gpus_or_cores_of_its_own(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7,GPU-8f")
    assert [share.gpus for share in share_machine(4, n_gpu=1)] == ["4", "5", "7", "GPU-8f"]
    assert [share.gpus for share in share_machine(2, n_gpu=-1)] == ["4,5", "7,GPU-8f"]
    assert [(share.threads, share.gpus) for share in share_machine(5, n_gpu=0)] == [(3, None)] * 5
    with pytest.raises(UserError, match="needs 6 GPUs, and there are 4"):
        share_machine(3, n_gpu=2)


@pytest.mark.parametrize(
    ("text", "in_base", "expected"),
    [
        ("8:64:log", 32, Range(8, 64, True, True)),
        ("0:1", 0.1, Range(0, 1, False, False)),
        ("0:0.5", None, Range(0, 0.5, False, False)),
        ("1e-5:1e-3:log", None, Range(1e-5, 1e-3, True, False)),
    ],
)
def test_a_range_is_of_whole_numbers_only_where_it_and_the_config_say_so(text, in_base, expected):
    assert Range.parse(text, in_base) == expected
