import json
import signal

import pytest
import torch
import transformers
from support import assert_same_run, finish, last, logged, records, saved_steps, write_csv

import data_loader as module_data
import train
from base import BaseTrainer
from parse_config import ConfigParser
from recipes.generation.tests.tiny import tiny_chat, write_base, write_chats
from recipes.grpo.grpo import GRPOTrainer
from recipes.grpo.tests.tiny import REWARDS, STOPS, tiny
from utils.config.read import merge
from utils.errors import DataError, RunError


def watch_replies(monkeypatch):
    """Return a list that gets the replies of each batch."""
    batches = []
    new_replies = GRPOTrainer.new_replies

    def watched(self, micro_batches):
        batches.append(new_replies(self, micro_batches))
        return batches[-1]

    monkeypatch.setattr(GRPOTrainer, "new_replies", watched)
    return batches


def test_it_learns_from_rewards_and_says_what_happens(project):
    config = tiny(
        project.root, trainer={"epochs": 2}, loss={"args": {"group_size": 64}}, model={"args": {"lora": None}}
    )
    result = project.train(config)
    rewards = list(logged(result.folder, "letters").values())
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.15

    samples = records(result.folder / "predictions/train-step1.jsonl")
    line = next(line for line in records(result.folder) if "reward" in line)
    assert len(samples) == 3 * 64 and "A sample at step 11" in result.err
    assert line["reward"] == pytest.approx(line["letters"] + 0.3 * line["long"])
    assert line["long"] == pytest.approx(sum(len(row["reply"]) >= 3 and not row["unfinished"] for row in samples) / 192)
    assert 0 < line["unfinished"] == sum(row["unfinished"] for row in samples) / 192
    assert 1 < line["reply_length"] < 5 and 0 < line["entropy"] < 6 and line["no_signal"] == 0


@pytest.mark.parametrize(
    "part",
    [
        {"lora": {"r": 4}, "freeze": ["q_proj"]},
        {"lora": {"r": 2}},
        {"lora": None, "freeze": ["q_proj"]},
        {"lora": {"r": 4}, "dtype": "bfloat16"},
    ],
)
@pytest.mark.quick_cases(1)
def test_the_reference_is_the_model_that_the_run_started_from(project, monkeypatch, part):
    write_base(project.root / "base", eos_token_id=STOPS, tie_word_embeddings=True)
    config = tiny(project.root, loss={"args": {"kl_weight": 0.1}}, model={"args": part}, trainer={"max_steps": 3})
    same = {key: part[key] for key in part.keys() & {"freeze", "dtype"}}
    chat = tiny_chat(write_chats(project.root / "chats"), project.root / "base", model={"args": same})
    chat["tokenizer"] = {"args": {"add_tokens": ["kitten"]}}  # whose row is trained, in the embeddings and the head
    first = project.train(merge(chat, {"trainer": {"max_steps": 2, "eval_at_start": False}})).folder
    start = transformers.AutoModelForCausalLM.from_pretrained(project.export(first)[0])

    batches = watch_replies(monkeypatch)
    folder = project.train_until(1, config, "--init", first).folder
    after_one = last(folder)
    project.train("-r", folder)
    assert len(batches) == 3
    for reply in (reply for batch in batches for reply in batch):
        log_probs = start(torch.tensor([reply.prompt + reply.tokens[:-1]])).logits[0].log_softmax(1)
        expected = log_probs[range(-len(reply.tokens), 0), reply.tokens]
        assert reply.reference_log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    kl = logged(folder, "kl_loss")
    assert abs(kl[1]) < 1e-7 and kl[3] > 1e-5

    # What is frozen stays so.
    end = last(folder)
    changed = {
        name for name, value in end["state_dict"].items() if not torch.equal(value, after_one["state_dict"][name])
    }
    assert changed and end["parameters"]["requires_grad"] == {}
    assert any("q_proj" in name for name in changed) == ("freeze" not in part)


def test_a_reward_that_raises_stops_the_run_saved_and_names_the_row(project):
    broken = set()

    def checked(reply, row):
        if (row["id"], row["answer"]) in broken:
            raise KeyError("no such table")
        return len(reply)

    config = tiny(project.root, loss={"args": {"rewards": ["checked"]}}, data_loader={"args": {"shuffle": False}})
    changes = {"trainer.save_dir": project.saved, "trainer.max_steps": 5}
    reference = train.train(config, changes, extra=[checked]).folder
    broken.add((12, "cats"))
    with pytest.raises(RunError, match=r"train\.jsonl, line 13: the reward checked .* KeyError"):
        train.train(config, changes, extra=[checked], run_id="job")
    assert saved_steps(project.saved / "grpo/job")[-1] == 4
    broken.clear()
    assert_same_run(train.train(resume=project.saved / "grpo/job", extra=[checked]).folder, reference)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_reward_that_raises_in_one_process_saves_the_run(project, strategy):
    """The last row has no answer. With this seed, it is not among those that are tried before step 1."""
    loader = {"args": {"shuffle": False, "target_column": None}}
    config = tiny(project.root, loss={"args": {"rewards": [*REWARDS, "exact_reward"]}}, data_loader=loader, metrics=[])
    config["seed"] = 1
    with (project.root / "train.jsonl").open("a") as file:
        file.write('{"prompt": "a"}\n')
    process = project.launch(["train", config, "--run-id", "a", f"--set=trainer.strategy={strategy}"], processes=2)
    assert "train.jsonl, line 18" in finish(process, 1)
    assert saved_steps(project.saved / "grpo/a")[-1] == 5


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({}, "loss.args.rewards"),
        ({"loss": {"args": {"temperature": 1e-4, "rewards": REWARDS}}}, "loss.args.temperature"),
        ({"model": {"args": {"generation": {"max_new_tokens": 1}}}}, "max_new_tokens"),
        ({"loss": {"args": {"rewards": ["number_reward"], "unfinished_reward": None}}}, "returns None"),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_run_with_no_signal_stops_and_says_why(project, changes, named):
    config = tiny(project.root, loss={"args": {"rewards": ["exact_reward"]}}, trainer={"signal_patience": 3})
    result = project.train(merge(config, changes), status=1)
    assert named in result.err.partition("error: ")[2]
    assert logged(result.folder, "no_signal") == {1: 1, 2: 1} and saved_steps(result.folder)[-1] == 2
    project.train("-r", result.folder, status=1)
    assert "learnt nothing" in project.train("-r", result.folder, "--set", "trainer.signal_patience=null").err


def test_a_short_run_with_no_signal_fails_too(project):
    config = tiny(project.root, loss={"args": {"rewards": ["exact_reward"]}}, trainer={"max_steps": 2})
    assert "loss.args.rewards" in project.train(config, status=1).err.partition("error: ")[2]


@pytest.mark.exhaustive
def test_a_run_whose_signal_runs_out_is_validated_and_finishes(project):
    def early(reply, row):
        return len(reply) if row["id"] < 6 else 0

    config = tiny(project.root, loss={"args": {"rewards": ["early"]}}, data_loader={"args": {"shuffle": False}})
    folder = train.train(
        config, {"trainer.save_dir": project.saved, "trainer.signal_patience": 2}, extra=[early]
    ).folder
    assert list(logged(folder, "val_loss")) == [0, 4] and saved_steps(folder)[-1] == 4
    assert "signal_patience" in (folder / "train.log").read_text()
    train.train(resume=folder, extra=[early])
    assert saved_steps(folder)[-1] == 4
    train.train(None, {"trainer.signal_patience": None}, resume=folder, extra=[early])
    assert saved_steps(folder)[-1] == 6


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", [{}, {"kl_weight": 0.1, "updates_per_batch": 3}])
def test_ctrl_c_at_every_step_changes_nothing(project, monkeypatch, settings):
    config = tiny(project.root, loss={"args": settings}, data_loader={"args": {"batch_size": 9}}, trainer={"epochs": 2})
    reference = project.train(config).folder
    sample = GRPOTrainer.train_step

    def interrupted(self, micro_batches):
        signal.raise_signal(signal.SIGINT)
        return sample(self, micro_batches)

    with monkeypatch.context() as patch:
        patch.setattr(GRPOTrainer, "train_step", interrupted)
        for _ in range(saved_steps(reference)[-1]):
            folder = project.train(config, "--run-id", "job", status=130).folder or project.saved / "grpo/job"
    project.train("-r", folder)
    assert_same_run(folder, reference)


@pytest.mark.exhaustive
def test_a_process_with_no_prompt_changes_nothing_even_at_a_low_temperature(project):
    settings = {"kl_weight": 0.1, "temperature": 0.01}
    config = tiny(project.root, loss={"args": settings}, optimizer={"type": "SGD", "args": {"lr": 1e-5}})
    config = merge(config, {"data_loader": {"args": {"batch_size": 1}}, "trainer": {"max_steps": 6}})
    assert "skipped" not in finish(project.launch(["train", config, "--run-id", "two"], processes=2))
    assert_same_run(project.saved / "grpo/two", project.train(config).folder, 1e-3)


@pytest.mark.exhaustive
def test_gradient_checkpointing_and_the_fast_paths_change_nothing(project):
    config = tiny(project.root, optimizer={"type": "SGD", "args": {"lr": 0.05}}, loss={"args": {"kl_weight": 0.1}})
    reference = project.train(config).folder
    for setting in ("trainer.gradient_checkpointing=false", "trainer.fast_paths=false"):
        assert_same_run(project.train(config, "--set", setting).folder, reference, 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("setting", ["model.args.quantize=nf4", "trainer.precision=bf16", "trainer.precision=fp16"])
def test_lower_precisions_start_at_the_reference_and_resume(project, setting):
    if "nf4" in setting:
        pytest.importorskip("bitsandbytes")
    config = tiny(project.root, loss={"args": {"kl_weight": 1}}, trainer={"max_steps": 4})
    folder = project.train_until(2, config, "--set", setting).folder
    project.train("-r", folder)
    assert_same_run(folder, project.train(config, "--set", setting).folder)
    assert logged(folder, "kl_loss")[1] < 1e-5 < logged(folder, "kl_loss")[4]


def test_one_file_is_trained_on_tested_and_exported(project):
    rows = [(f"the {number} old cats", number, "x") for number in range(20)]
    file = write_csv(project.root / "mine.csv", rows, ["Prompt", "Answer", "note"])
    folder = project.train(tiny(project.root, trainer={"max_steps": 2}), "--data", file).folder
    scores = json.loads(project.run("test", "-r", folder, "--data", file, "--resamples", 0).out)
    assert scores["trained_rows_left_out"] == 18

    predictions = records(folder / "test/predictions.jsonl")
    predict = project.export(folder)[1]
    assert [predict(row["text"]) for row in predictions[:3]] == [row["prediction"] for row in predictions[:3]]
    assert predictions[7]["Answer"] == "7" and predictions[7]["note"] == "x"


def loader_of(project, rows, **args):
    file = project.root / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    loader = {"args": args, "data_files": {"train": str(file), "valid": None, "test": None}}
    return ConfigParser(tiny(project.root, data_loader=loader), training=False).init_obj("data_loader", module_data)


def test_a_prompt_may_be_a_text_or_turns_and_an_answer_any_value(project):
    turns = [{"role": "user", "content": "a"}]
    rows = [{"prompt": "a", "gold": {"truth": " 5\r\n6"}, "tests": [" x"]}, {"prompt": turns, "gold": {"truth": 5}}]
    rows += [{"messages": turns, "gold": {"truth": ["5", "five"]}}, {"prompt": "a", "gold": {"truth": ""}}]
    loader = loader_of(project, rows, target_column="gold.truth", skip_empty=True, shuffle=False)
    ((data, target),) = loader
    assert [loader.tokenizer.decode(ids, skip_special_tokens=True) for ids in data["input_ids"]] == [
        "User:\na\nAssistant:\n"
    ] * 3
    assert target["references"] == [["5\n6"], ["5"], ["5", "five"]]
    assert target["rows"][0].columns["tests"] == [" x"]


def test_prompts_that_open_with_one_worked_example_are_held_out_one_by_one(project):
    example = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"prompt": [*example, {"role": "user", "content": f"{number}"}], "answer": 1} for number in range(10)]
    loader = loader_of(project, rows, validation_split=0.3, generate_limit=2)
    assert (loader.n_samples, loader.split_validation().n_samples) == (7, 2)


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([{"prompt": "a", "label": "b"}], "target_column"),
        ([{"prompt": "a", "answer": "b"}, {"prompt": "a"}], "line 2"),
        ([{"prompt": "a", "answer": "b"}, {"prompt": " ", "answer": "b"}], "line 2"),
        ([{"prompt": "a", "answer": []}], "line 1"),
        (
            [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], "answer": 1}],
            "line 1",
        ),
    ],
)
def test_a_row_that_cannot_be_rewarded_is_refused(project, rows, named):
    with pytest.raises(DataError, match=named):
        loader_of(project, rows)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("trainer.type=null", "trainer.type"),
        ("model.type=ChatModel", "GRPOModel"),
        ("loss=TokenCrossEntropy", "GRPOLoss"),
        ("loss.args.group_size=1", "loss.args.group_size"),
        ("data_loader.args.target_column=null", "exact_match"),
        ('loss.args.rewards=["exact_rewrad"]', "loss.args.rewards.0"),
    ],
)
@pytest.mark.quick_cases(1)
def test_parts_that_do_not_go_together_are_refused_before_training(project, monkeypatch, setting, named):
    monkeypatch.setattr(BaseTrainer, "start_step", lambda self: pytest.fail("it began to train"))
    assert named in project.refused(tiny(project.root), "--set", setting)
