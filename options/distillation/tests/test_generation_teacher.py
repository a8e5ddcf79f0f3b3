"""Distilling a generator: token by token, from pseudo-targets, and by joint teaching."""

import collections
import json

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import transformers
from support import assert_same_run, logged, topic_rows
from torch.distributions import Categorical, kl_divergence

import predict
from base.batching import Unlabelled
from options.distillation import outputs
from options.distillation.tests.teachers import (
    assert_resumes_and_cuts,
    assert_same_gradients,
    assert_same_in_two_processes,
    built,
    taught,
)
from recipes.generation.generator import TextGenerator
from recipes.generation.sampling import SeededSampler
from recipes.generation.tests.tiny import tiny, tiny_chat, write_base, write_chats, write_pairs
from utils.config.read import merge
from utils.types import Unfinished

SHORT = {"args": {"max_target_length": 10}}
SAMPLES = {"do_sample": True, "num_return_sequences": 2, "temperature": 2}


@pytest.fixture(autouse=True)
def own_cache(project, monkeypatch):
    monkeypatch.setenv("FIRELIGHTER_CACHE", str(project.root / "cache"))


@pytest.fixture
def unlabelled(project):
    path = project.root / "more.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text, _ in topic_rows(12, 9)))
    return path


def config_of(project, kind):
    if kind == "chat":
        return tiny_chat(write_chats(project.root / "chats"), write_base(project.root / "base"))
    return tiny(write_pairs(project.root / "pairs"), kind, data_loader=SHORT) | {"metrics": [], "test_metrics": []}


@pytest.mark.parametrize("kind", ["t5", "gpt2", "chat"])
def test_the_loss_and_gradients_are_those_of_the_formula(project, kind):
    config = config_of(project, kind)
    exported = project.export(project.train(config).folder)[0]
    auto_class = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    teacher = auto_class.from_pretrained(exported)
    config["trainer"]["micro_batch_size"] = 2
    with built(project, taught(config, name=exported, weight=0.25)) as trainer:
        data, target = trainer.data_loader.load(np.arange(5), 1)
        labels = target["labels"]
        inputs = {"input_ids": data["input_ids"], "attention_mask": data["attention_mask"]}
        if kind == "t5":
            inputs["labels"] = labels
        logits = trainer.model.transformer(**inputs).logits[labels != -100]
        by_teacher = teacher(**inputs).logits[labels != -100].detach()
        soft = kl_divergence(Categorical(logits=by_teacher / 2), Categorical(logits=logits / 2)).mean()
        expected = 0.75 * F.cross_entropy(logits, labels[labels != -100]) + 0.25 * 4 * soft
        assert_same_gradients(trainer, trainer.data_loader.micro_batches(np.arange(5), 1, 0, 1), expected)


@pytest.mark.parametrize(
    ("kind", "strategies"), [("t5", ["ddp"]), ("chat", []), ("gpt2", ["fsdp"]), ("chat", ["ddp", "fsdp"])]
)
@pytest.mark.quick_cases(2)
def test_joint_teaching_resumes_and_does_not_depend_on_the_hardware(project, unlabelled, kind, strategies):
    config = config_of(project, kind)
    teacher = project.train(config).folder
    config["trainer"] |= {"max_steps": 6, "log_every": 1}
    config = taught(config, unlabelled, checkpoint=teacher, pseudo_targets=SAMPLES, joint=True)
    reference = assert_resumes_and_cuts(project, config)
    assert list(logged(reference, "tokens_loss"))[:3] == [1, 3, 5]
    if strategies:
        assert_same_in_two_processes(project, config, reference, strategies)


def targets_of(trainer, epoch):
    """By input, the texts that the epoch trains on."""
    found = collections.defaultdict(list)
    tokenizer = trainer.data_loader.tokenizer
    for data, target in (batch for step in trainer.data_loader.steps(epoch) for batch in step):
        for ids, labels in zip(data["input_ids"], target["labels"], strict=True):
            text = tokenizer.decode(ids, skip_special_tokens=True).partition(": ")[2]
            found[text].append(tokenizer.decode(labels[labels != -100], skip_special_tokens=True))
    return found


def test_each_epoch_takes_the_teachers_next_text(project, unlabelled):
    config = config_of(project, "t5")
    teacher = project.train(config).folder
    beams = {"num_beams": 3, "num_return_sequences": 2}
    rows = predict.load(teacher, {"model.args.generation": beams}).predict_file(unlabelled)
    assert all(row["predictions"][0] == row["prediction"] != row["predictions"][1] for row in rows)

    with built(project, taught(config, unlabelled, checkpoint=teacher, pseudo_targets=beams)) as trainer:
        for epoch, version in [(1, 0), (2, 1), (3, 0)]:
            found = targets_of(trainer, epoch)
            assert [found[row["text"]] for row in rows] == [[row["predictions"][version]] for row in rows]
            assert sum(map(len, found.values())) == 45 + 45 + 12
    with built(project, taught(config, unlabelled, checkpoint=teacher)) as trainer:  # only where there is no target
        assert sum(map(len, targets_of(trainer, 1).values())) == 45 + 12


def test_writing_can_be_stopped_and_taken_up_again(project, monkeypatch):
    config = config_of(project, "t5")
    config = taught(config, checkpoint=project.train(config).folder, pseudo_targets=SAMPLES)
    config["trainer"]["max_steps"] = 3
    monkeypatch.setattr(outputs, "BATCH_SIZE", 10)
    original, calls = TextGenerator.predict, []

    def interrupted_once(self, data):
        calls.append(len(data["input_ids"]))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(self, data)

    monkeypatch.setattr(TextGenerator, "predict", interrupted_once)
    project.train(config, status=130)
    result = project.train(config)
    assert calls == [10, 10, 10, 10, 10, 5]
    assert "of which 20 are done" in result.err
    project.train(config)
    assert len(calls) == 6
    monkeypatch.setenv("FIRELIGHTER_CACHE", str(project.root / "empty"))
    assert_same_run(project.train(config).folder, result.folder)


def test_another_vocabulary_needs_pseudo_targets_and_a_last_stage_needs_no_teacher(project):
    config = config_of(project, "gpt2")
    teacher = project.train(merge(config, {"tokenizer": {"type": "bpe", "args": {"vocab_size": 300}}})).folder
    assert "weight to 0 and pseudo_targets to true" in project.refused(taught(config, checkpoint=teacher))
    config = taught(config, checkpoint=teacher, weight=0, pseudo_targets=True)
    student = project.train(config).folder
    assert list(logged(student, "val_loss")) == [12]
    last_stage = project.train(config, "--init", student, "--set", "trainer.teacher=null").folder
    assert logged(last_stage, "val_loss")[0] == pytest.approx(logged(student, "val_loss")[12])
    assert list(logged(last_stage, "val_loss")) == [0, 6]


def test_a_joint_step_trains_on_what_the_student_wrote(project, monkeypatch):
    config = config_of(project, "t5")
    with built(project, taught(config, checkpoint=project.train(config).folder, joint=True)) as trainer:
        monkeypatch.setattr(trainer.model, "sample", lambda data, seeds: ["bark and purr"] * len(seeds))
        batches = next(trainer.data_loader.steps(1))
        assert trainer.distillation.for_step(batches, 0) is batches
        (sampled,) = trainer.distillation.for_step(batches, 1)
        assert isinstance(sampled.target, Unlabelled)
        assert torch.equal(sampled.data["input_ids"], batches[0].data["input_ids"])
        texts = trainer.data_loader.tokenizer.batch_decode(sampled.data["targets"], skip_special_tokens=True)
        assert set(texts) == {"bark and purr"}


def test_seeded_samples_follow_the_distribution():
    probabilities = torch.tensor([0.0, 0.5, 0.2, 0.0, 0.3, 0.0])
    tokens = SeededSampler(list(range(3000)))(None, probabilities.log().expand(3000, -1)).argmax(1)
    counts = tokens.bincount(minlength=6)
    assert not counts[probabilities == 0].any()
    assert scipy.stats.chisquare(counts[probabilities > 0], [1500, 600, 900]).pvalue > 0.01


def test_predict_gives_several_sequences(project):
    folder = project.train(config_of(project, "gpt2") | {"metrics": ["chrf"]}).folder
    assert "num_beams to be at least as many" in project.refused(
        "-r", folder, "a", "--num-return-sequences=3", script="predict"
    )
    beams = ["--set", "model.args.generation.num_beams=3"]
    rows = project.run("predict", "-r", folder, "purr", "the old tank", *beams, "--num-return-sequences=3").rows
    best = project.run("predict", "-r", folder, "purr", "the old tank", *beams).rows
    assert [row["predictions"][0] for row in rows] == [row["prediction"] for row in best]
    assert [len(row["predictions"]) for row in rows] == [3, 3]
    several = ["--set", "model.args.generation.num_return_sequences=3"]
    assert project.run("test", "-r", folder, *beams, *several).out == project.run("test", "-r", folder, *beams).out


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_keep_layers_takes_the_encoder_and_the_decoder_apart(project, kind):
    config = config_of(project, kind)
    counts = ("num_layers", "num_decoder_layers") if kind == "t5" else ("encoder_layers", "decoder_layers")
    config["model"]["args"]["architecture"] |= dict.fromkeys(counts, 3)
    exported = project.export(project.train(config).folder)[0]
    config = merge(config, {"tokenizer": None, "optimizer": {"args": {"lr": 0.0}}})
    config["model"]["args"] = {"name": str(exported), "keep_layers": {"decoder": [2]}}
    folder = project.train(config).folder
    whole, kept = map(transformers.AutoModelForSeq2SeqLM.from_pretrained, (exported, project.export(folder)[0]))
    assert [getattr(kept.config, count) for count in counts] == [3, 1]
    for name, tensor in kept.state_dict().items():
        if "relative_attention_bias" not in name:
            name = name.replace("decoder.block.0.", "decoder.block.2.").replace(
                "decoder.layers.0.", "decoder.layers.2."
            )
        assert torch.equal(tensor, whole.state_dict()[name]), name
    assert "prediction" in project.run("predict", "-r", folder, "purr").rows[0]


def test_a_plain_language_model_learns_unlabelled_text_from_the_teacher(project, unlabelled):
    config = config_of(project, "gpt2")
    config["data_loader"]["args"] |= {"input_column": None, "target_column": "text", "task_prompt": None}
    teacher = project.train(config).folder
    assert list(logged(project.train(taught(config, unlabelled, checkpoint=teacher)).folder, "val_loss")) == [8]
    assert "from an input" in project.refused(taught(config, checkpoint=teacher, pseudo_targets=True))


def test_a_teacher_with_another_prompt_is_refused(project):
    config = config_of(project, "t5")
    config["trainer"]["max_steps"] = 1
    teacher = project.train(config).folder
    flags = ["--init", teacher, "--set", "data_loader.args.task_prompt=bark: "]
    assert "another prompt" in project.refused(taught(config, checkpoint=teacher), *flags)


@pytest.mark.parametrize("kind", ["t5", "gpt2", "chat"])
def test_a_text_that_the_teacher_did_not_finish_gets_no_end_token(project, kind):
    config = config_of(project, kind)
    config["trainer"]["max_steps"] = 1
    cut_short = {"min_new_tokens": 4, "max_new_tokens": 4}
    with built(project, taught(config, checkpoint=project.train(config).folder, pseudo_targets=cut_short)) as trainer:
        loader = trainer.data_loader
        ends = torch.tensor(trainer.model.transformer.generation_config.eos_token_id)
        inputs = trainer.distillation.added_inputs
        for text, has_end in [("bark and purr", True), (Unfinished("bark and purr"), False)]:
            labels = loader.own.with_targets(inputs[:1], [text], "test").load(np.array([0]), 1).target["labels"]
            assert torch.isin(labels, ends).any() == has_end
        (version,) = loader.versions
        written = version.load(np.arange(version.n_samples), 1).target["references"]
        assert all(isinstance(text, Unfinished) for (text,) in written)


def test_a_conversation_that_opens_like_a_held_out_one_is_left_out(project):
    config = config_of(project, "chat")
    config["trainer"]["max_steps"] = 1
    rows = map(json.loads, (project.root / "chats/valid.jsonl").read_text().splitlines())
    openings = [row["messages"][: [turn["role"] for turn in row["messages"]].index("user") + 1] for row in rows]
    path = project.root / "openings.jsonl"
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in openings))
    assert "every row is" in project.refused(taught(config, path, checkpoint=project.train(config).folder))


def test_a_teacher_with_too_few_positions_is_refused_before_training(project):
    config = config_of(project, "gpt2")
    config["trainer"]["max_steps"] = 1
    short = {"max_input_length": 4, "max_target_length": 4}
    changes = {"model": {"args": {"architecture": {"n_positions": 8}}}, "data_loader": {"args": short}}
    teacher = project.train(merge(config, changes)).folder
    assert "enough positions" in project.refused(taught(config, checkpoint=teacher))
