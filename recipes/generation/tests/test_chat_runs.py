"""Training, predicting and the export agree, and a run's lengths, date and seen rows are right."""

import datetime
import json
import os
import random
from pathlib import Path

import pytest
import torch
import transformers
from support import ROOT, assert_same_run, last

import data_loader as module_data
import predict
from parse_config import ConfigParser
from recipes.generation.chat import ChatModel
from recipes.generation.chat_template import DEFAULT_TEMPLATE, MAX_CHARACTERS, ChatTemplate
from recipes.generation.decoding import OutputFormat
from recipes.generation.tests.published_templates import (
    assistant,
    call,
    learnt_texts,
    loader_of,
    result,
    tokenizer_for,
    user,
)
from recipes.generation.tests.tiny import tiny_chat, write_base, write_chats
from utils.config.read import merge, read_config
from utils.errors import DataError
from utils.log import log

EXCHANGE = [user("Tide?"), assistant("At six.")]
CALLED = [user("Tide?"), assistant("", tool_calls=[call("Oban")]), result("06:10"), assistant("At six.")]


def write_model(folder, name, stops=(), equal_rows=()):
    tokenizer = tokenizer_for(name)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        model.lm_head.weight.data.normal_(0, 0.3)
    rows = tokenizer.convert_tokens_to_ids(list(equal_rows))
    for table in (model.lm_head.weight, model.get_input_embeddings().weight):
        table.data[rows] = table.data[rows[:1]].clone()
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["</s>", *stops])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def overfitting(folder, base, messages, steps, lora=None):
    (folder / "rows.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    files = {"train": "rows.jsonl", "valid": "rows.jsonl", "test": None}
    return tiny_chat(
        folder,
        base,
        model={"args": {"lora": lora, "generation": {"max_new_tokens": 30}}},
        data_loader={"args": {"max_length": 512, "score_trained_rows": True}, "data_files": files},
        optimizer={"args": {"lr": 0.02}},
        trainer={"epochs": None, "max_steps": steps, "eval_every": steps, "save_every": steps},
    )


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3", "nemotron_3_nano", "gemma4_v10", "cohere2"])
def test_the_prompt_is_a_prefix_of_what_is_trained_and_the_rest_decodes_to_the_reply(tmp_path, name):
    loader = loader_of(name, tmp_path, [{"messages": EXCHANGE}])
    (example,) = loader.dataset
    prompt = loader.tokenizer.apply_chat_template(EXCHANGE[:1], add_generation_prompt=True)["input_ids"]
    assert example.ids[~example.is_learnt].tolist() == prompt == loader.for_inputs(["Tide?"]).dataset[0].prompt
    description = loader.describe()
    output_format = OutputFormat(**description["output_format"])
    reply = output_format.text(loader.tokenizer, example.ids[len(prompt) :].tolist(), description["stop_tokens"])
    assert reply == example.reference == "At six."


def test_a_reply_s_first_token_does_not_swallow_the_end_of_the_prompt(tmp_path):
    tokenizer = tokenizer_for("qwen3_5_think")
    tokenizer.add_tokens(["\n\n"])
    (example,) = loader_of(tokenizer, tmp_path, [{"messages": EXCHANGE}]).dataset
    prompt = tokenizer.apply_chat_template(EXCHANGE[:1], add_generation_prompt=True)["input_ids"]
    assert example.ids[~example.is_learnt].tolist() == prompt
    assert tokenizer.decode(example.ids) + "\n" == tokenizer.apply_chat_template(EXCHANGE, tokenize=False)


@pytest.mark.parametrize(
    ("name", "ends", "goes_on"),
    [
        ("glm4moe", ["<|observation|>", "<|user|>"], "</tool_call>"),
        ("gptoss", ["<|call|>", "<|return|>"], "<|end|>"),
        ("gemma4", ["<|tool_response>", "<turn|>"], "<tool_call|>"),
        ("inkling", ["<|content_model_end_sampling|>"] * 2, "<|end_message|>"),
    ],
)
def test_the_tokens_that_end_a_call_and_an_answer_are_learnt_and_stop_a_reply(tmp_path, name, ends, goes_on):
    loader = loader_of(name, tmp_path, [{"messages": CALLED}, {"messages": CALLED[:2]}])
    runs = [run for each in loader.dataset for run in learnt_texts(loader.tokenizer, each.ids, each.is_learnt)]
    assert [run.endswith(end) for run, end in zip(runs, [*ends, ends[0]], strict=True)] == [True] * 3
    stops = loader.tokenizer.convert_ids_to_tokens(loader.describe()["stop_tokens"])
    assert set(ends) <= set(stops) and goes_on not in stops


def test_the_export_keeps_every_stop_and_its_card_predicts_the_same(project):
    base = write_model(project.root / "base", "gptoss", stops=["<pad>"])
    run = project.train(overfitting(project.root, base, EXCHANGE, 40)).folder
    names = project.from_card(run)
    assert names["predict"]("Tide?") == predict.load(run).predict("Tide?")[0]["prediction"] == "At six."
    stops = names["tokenizer"].convert_ids_to_tokens(names["model"].generation_config.eos_token_id)
    assert set(stops) == {"</s>", "<pad>", "<|call|>", "<|return|>"}


def test_lora_trains_the_rows_of_turn_tokens_that_the_base_never_learnt(project):
    equal_rows = ["<pad>", "<|im_start|>", "<|im_end|>"]
    base = write_model(project.root / "base", "qwen2", equal_rows=equal_rows)
    run = project.train(overfitting(project.root, base, EXCHANGE, 40, lora={"r": 8})).folder
    names = project.from_card(run)
    tokenizer = names["tokenizer"]
    assert last(run)["model"]["trained_part"]["tokens"] == sorted(tokenizer.convert_tokens_to_ids(equal_rows[1:]))
    ids = tokenizer.apply_chat_template(EXCHANGE, return_tensors="pt")["input_ids"][:, :-1]
    assert names["model"](ids[:, :-1]).logits[0, -1].softmax(0)[ids[0, -1]] > 0.9  # equal rows would give a third

    trained = write_model(project.root / "trained", "qwen2")
    tokens = tokenizer.convert_tokens_to_ids(equal_rows)
    assert not ChatModel(
        tokenizer, name=str(trained), lengths=[8, 8], end_token=0, template_tokens=tokens
    ).untrained_tokens()


def test_a_run_keeps_its_first_date_and_predicting_takes_the_day_s(project, monkeypatch):
    class Clock:
        day = datetime.datetime(2031, 5, 6)
        now = classmethod(lambda cls: cls.day)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)
    base = write_base(project.root / "base", chat_template="{{ strftime_now('%d %b') }}" + DEFAULT_TEMPLATE)
    config = tiny_chat(write_chats(project.root / "chats"), base, trainer={"max_steps": 2})
    reference = project.train(config).folder
    run = project.train_until(1, config).folder
    Clock.day = datetime.datetime(2031, 11, 27)
    project.train("-r", run)
    assert_same_run(run, reference)
    loader = predict.load(run).loader
    assert loader.tokenizer.decode(loader.for_inputs(["Hi"]).dataset[0].prompt).startswith("27 Nov")


@pytest.fixture
def work(monkeypatch):
    """The length of each text that the template writes, or that goes to the tokenizer."""
    sizes = []
    write, encode = ChatTemplate.write, transformers.PreTrainedTokenizerFast.__call__

    def counted_write(*args, **options):
        sizes.append(len(text := write(*args, **options)))
        return text

    def counted_encode(self, text, *args, **options):
        sizes.append(len(text))
        return encode(self, text, *args, **options)

    monkeypatch.setattr(ChatTemplate, "write", counted_write)
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "__call__", counted_encode)
    return sizes


@pytest.mark.parametrize("max_length", [256, 10**6])
def test_ten_times_the_turns_cost_at_most_about_ten_times_as_much(tmp_path, work, max_length):
    costs = []
    for count in (50, 500):
        messages = [turn for number in range(count) for turn in (user(f"Q{number}"), assistant(f"A{number}"))]
        loader = loader_of("qwen2", tmp_path, [{"messages": messages}], max_length=max_length)
        (example,) = loader.for_inputs([messages]).dataset
        assert loader.dataset[0].reference == f"A{count - 1}" and f"Q{count - 1}" in loader.tokenizer.decode(
            example.prompt
        )
        whole = loader.tokenizer.apply_chat_template(messages)["input_ids"]
        assert loader.dataset[0].ids.tolist() == whole[: len(loader.dataset[0].ids)]
        costs.append(sum(work))
        work.clear()
    assert costs[1] < 12 * costs[0]


def test_a_huge_message_is_cut_before_it_is_tokenized_and_huge_tools_are_refused(tmp_path, work):
    pytest.importorskip("options.fast_paths")
    huge = "high tide " * 1_200_000
    rows = [{"messages": [user("Tide?"), assistant(huge)]}, {"messages": [user(huge), assistant("Yes")]}]
    first, second = loader_of("qwen2", tmp_path, rows, max_length=256).dataset
    assert max(work) < 10**5 and len(first.ids) == 256 and second.is_learnt.sum() == len("Yes") + 1
    with pytest.raises(DataError, match=f"line 1: .*{MAX_CHARACTERS:,}"):
        loader_of("qwen2_5", tmp_path, [{"messages": EXCHANGE, "tools": [{"name": huge}]}])


def test_lengths_come_from_the_model_and_the_data_and_stay_in_the_checkpoint(project):
    rows = [{"prompt": f"{number} " + "why " * 400 * (number % 2), "completion": "so " * 100} for number in range(6)]
    (path := project.root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = write_model(project.root / "base", "qwen2")
    config = tiny_chat(project.root, base, data_loader={"args": {"max_length": None}}, trainer={"max_steps": 1})
    trained = project.train(config, "--data", path)
    assert "truncated" not in trained.err and last(trained.folder)["training_size"] == 5
    loader = predict.load(trained.folder).loader
    assert (loader.max_length, loader.max_reply) == (2048, len("so " * 100) + 1)


def test_no_copy_of_a_trained_conversation_is_scored(tmp_path):
    """gemma's template trims each turn, so the model cannot tell a padded copy apart."""
    rng = random.Random(0)
    rows = [[user("Hi"), assistant("Hello"), user(f"Q{number}"), assistant("A")] for number in range(20)]
    seen = loader_of("gemma", tmp_path, [{"messages": row} for row in rows[:10]]).trained_keys()
    copies = [[*row[:2], user(row[2]["content"] + rng.choice(["", " "])), assistant("B")] for row in rows[:10]]
    loader = loader_of("gemma", tmp_path, [{"messages": row} for row in copies + rows[10:]]).without_seen(seen)
    assert list(loader.sampler) == list(range(10, 20)) and loader.rows_left_out == 10

    rows = [{"prompt": " " * pad + f"Q{number}", "completion": "A"} for number in range(20) for pad in range(2)]
    loader = loader_of("gemma", tmp_path, rng.sample(rows, len(rows)), validation_split=0.3)
    sides = [{tuple(example.ids) for example in part} for part in (loader.dataset, loader.valid_dataset)]
    assert len(sides[1]) == 6 and not sides[0] & sides[1]


@pytest.mark.pretrained
@pytest.mark.exhaustive
@pytest.mark.parametrize("file", ["taskmaster4/train.jsonl", "oasst-100/chat_train.jsonl"])
def test_the_shipped_config_reads_a_real_file_whole(file, monkeypatch):
    path = Path(os.environ.get("FIRELIGHTER_DATA", "")) / file
    if not path.exists():
        pytest.skip("It needs FIRELIGHTER_DATA.")
    said = []
    monkeypatch.setattr(log, "warning", said.append)
    monkeypatch.setattr(log, "info", lambda text, *values: said.append(text))
    own = {"args": {"data_dir": None, "validation_split": 0.1}, "data_files": {"train": str(path), "valid": None}}
    config = merge(read_config(ROOT / "configs/chat.json"), {"data_loader": own})
    loader = ConfigParser(config, training=False).init_obj("data_loader", module_data)
    assert loader.n_samples + loader.split_validation().n_samples == len(path.read_bytes().splitlines())
    assert not [text for text in said if "columns" not in text] and not config["trainer"].get("max_steps")


def test_the_beginning_or_the_continuation_of_a_trained_conversation_is_not_scored(tmp_path):
    def talk(*questions):
        return {"messages": [turn for question in questions for turn in (user(question), assistant("Yes"))]}

    seen = loader_of("gemma", tmp_path, [talk("a", "b"), talk("c")]).trained_keys()
    rows = [talk("a"), talk("a", "b", "d"), talk("c", "d"), talk("a", "d"), talk("b")]
    assert list(loader_of("gemma", tmp_path, rows).without_seen(seen).sampler) == [3, 4]
