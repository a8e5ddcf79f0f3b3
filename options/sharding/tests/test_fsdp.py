"""FSDP on two and three real processes, against one plain process."""

import json
import os
import random
import signal
import time

import pytest
import torch
from support import assert_same_run, descendants, finish, last, records, saved_steps, wait_for
from tiny_classifier import pretrained

from recipes.generation.tests.tiny import tiny, tiny_chat, write_base, write_chats, write_pairs
from utils.config.read import merge

SGD = {"optimizer": {"type": "SGD", "args": {"lr": 0.05, "momentum": 0.5}}}
FSDP = ["--set", "trainer.strategy=fsdp"]
LLAMA = {"num_hidden_layers": 3, "intermediate_size": 33, "tie_word_embeddings": False}  # which divides unevenly


def chat(project, name, dtype=torch.float32, **args):
    """Seven conversations in batches of three, so the processes have unequal numbers of them to reply to."""
    base = write_base(project.root / f"base_{name}", dtype=dtype, **LLAMA)
    changes = {"name": name, "metrics": ["perplexity", "chrf"], "data_loader": {"args": {"eval_batch_size": 3}}}
    changes |= {"model": {"args": args | {"generation": {"max_new_tokens": 6}}}, "trainer": {"max_steps": 4}}
    return tiny_chat(write_chats(project.root / "chats"), base, **SGD, **changes)


def generations(folder):
    return [records(path) for path in sorted(folder.glob("**/val*.jsonl"))]


def test_losses_scores_and_generations_are_those_of_one_process(project):
    configs = [
        chat(project, "lora"),
        chat(project, "whole", torch.bfloat16, lora=None),
        tiny(write_pairs(project.root / "pairs"), "t5", name="random", **SGD),
    ]
    jobs = [job for config in configs for job in [["stop-at", 2, config], ["train", config]]]
    finish(project.launch(*([*job, *FSDP, "--run-id", "sharded"] for job in jobs), processes=2))
    for config in configs:
        reference, sharded = project.train(config).folder, project.saved / config["name"] / "sharded"
        assert_same_run(sharded, reference, 1e-5)
        assert generations(sharded) == generations(reference) != []
        assert last(sharded)["model"] == last(reference)["model"]


@pytest.mark.exhaustive
def test_a_run_resumes_on_another_number_of_processes(project):
    for config in (chat(project, "lora", torch.bfloat16), chat(project, "whole", lora=None)):
        run = project.saved / config["name"] / "moved"
        finish(project.launch(["stop-at", 1, config, *FSDP, "--run-id", "moved"], processes=2))
        finish(project.launch(["stop-at", 3, "-r", run], processes=3))
        project.train("-r", run)
        assert_same_run(run, project.train(config).folder, 1e-5)


@pytest.mark.exhaustive
def test_init_a_new_head_and_a_teacher(project):
    classifier = merge(pretrained(project.root, "llama", name="head", trainer={"fit_head": False}), SGD)
    student = chat(project, "student")
    parent = project.train(chat(project, "parent", lora=None)).folder
    cases = {
        "head": [classifier],
        "student": [student, "--set", f"trainer.teacher.checkpoint={parent}"],
        "named": [student | {"name": "named"}, "--set", f"trainer.teacher.name={project.root / 'base_parent'}"],
        "child": [chat(project, "child", lora=None), "--init", parent],
        "adapted": [chat(project, "adapted"), "--init", parent],
        "continued": [chat(project, "continued"), "--init", project.train(chat(project, "first")).folder],
    }
    finish(project.launch(*(["train", *case, *FSDP, "--run-id", "sharded"] for case in cases.values()), processes=2))
    for name, case in cases.items():
        assert_same_run(project.saved / name / "sharded", project.train(*case).folder, 1e-5)


@pytest.mark.exhaustive
def test_bf16_stays_near_one_process(project):
    configs = [chat(project, "lora", torch.bfloat16), chat(project, "whole", lora=None)]
    configs = [merge(config, {"trainer": {"precision": "bf16"}, "metrics": []}) for config in configs]
    checkpointing = ["--set", "trainer.gradient_checkpointing=true"]
    finish(project.launch(*(["train", each, *FSDP, *checkpointing, "--run-id", "x"] for each in configs), processes=2))
    for config in configs:
        assert_same_run(project.saved / config["name"] / "x", project.train(config).folder, 5e-3)


@pytest.mark.exhaustive
def test_kills_at_random_moments_all_resume_exactly(project):
    """A step saves in about the time that it trains, so the kills fall in both."""
    config = chat(project, "killed", lora=None)
    config = merge(config, {"metrics": [], "trainer": {"max_steps": 60, "epochs": 10, "save_every": 1}})
    config["optimizer"] = {"type": "AdamW", "args": {"lr": 0.001}}
    finish(project.launch(["train", config, *FSDP, "--run-id", "whole"], processes=2))

    run, rng = project.saved / "killed/run", random.Random(0)
    job = ["train", config, *FSDP, "--run-id", "run"]
    for _ in range(8):
        before = saved_steps(run)
        process = project.launch(job, processes=2)
        wait_for(lambda: saved_steps(run) != before, process)  # noqa: B023
        time.sleep(rng.uniform(0, 0.3))
        for pid in [*descendants(process.pid), process.pid]:
            os.kill(pid, signal.SIGKILL)
        process.wait()
    assert saved_steps(run)[-1] < 60
    finish(project.launch(job, processes=2))
    assert_same_run(run, project.saved / "killed/whole")
    assert len(json.loads((run / "run.json").read_text())["resumes"]) == 8
