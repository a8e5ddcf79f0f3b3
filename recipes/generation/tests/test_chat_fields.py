"""Every field of a row is used, known to be harmless, or refused."""

import copy
import json
import random

import pytest
from support import write_csv

from recipes.generation.chat_loader import ChatLoader
from recipes.generation.tests.published_templates import (
    TOOLS,
    assistant,
    call,
    learnt_texts,
    loader_of,
    result,
    tokenizer_for,
    user,
)
from utils.errors import ConfigError, DataError

EXCHANGE = [user("High tide?"), assistant("At 06:10.")]
HISTORY = [user("Hello"), assistant("Go away."), user("High tide?")]
THINKS = {"messages": [user("High tide?"), assistant("At 06:10.", reasoning_content="See the almanac.")]}


def with_calls(text, *ports):
    calls = [call(port, number) for number, port in enumerate(ports)]
    results = [result("06:10", number) for number in range(len(ports))]
    return {
        "tools": TOOLS,
        "messages": [user("Tide?"), assistant(text, tool_calls=calls), *results, assistant("Soon.")],
    }


def learnt(loader):
    return [learnt_texts(loader.tokenizer, example.ids, example.is_learnt) for example in loader.dataset]


def text_of(loader):
    return loader.tokenizer.decode(loader.dataset[0].ids)


@pytest.mark.parametrize(
    ("row", "args"),
    [
        *(
            ({"messages": [HISTORY[0], HISTORY[1] | mark, *EXCHANGE]}, {})
            for mark in ({"weight": 0}, {"train": False}, {"loss": False}, {"loss_weight": 0.0}, {"masked": True})
        ),
        ({"messages": [*EXCHANGE, HISTORY[0], HISTORY[1] | {"weight": 0}]}, {}),
        ({"prompt": HISTORY, "completion": EXCHANGE[1:]}, {}),
        ({"messages": HISTORY, "answer": "At 06:10."}, {"target_column": "answer"}),
        ({"messages": HISTORY, "answer": "At 06:10."}, {"input_column": "messages", "target_column": "answer"}),
        ({"prompt": "High tide?", "chosen": EXCHANGE}, {"target_column": "chosen"}),
        (
            {"conversations": HISTORY, "chosen": {"from": "gpt", "value": "At 06:10."}},
            {"input_column": "conversations", "target_column": "chosen"},
        ),
    ],
)
def test_only_the_reply_that_is_meant_is_learnt(tmp_path, row, args):
    loader = loader_of("qwen2_5", tmp_path, [row], **args)
    assert learnt(loader) == [["At 06:10.<|im_end|>"]] and text_of(loader).count("High tide?") == 1


@pytest.mark.parametrize("key", ["label", "kto_tag"])
def test_rows_that_are_labelled_as_bad_are_left_out(tmp_path, key):
    rows = [{"messages": HISTORY[:2], key: False}, {"messages": EXCHANGE, key: True}]
    assert learnt(loader_of("qwen2_5", tmp_path, rows)) == [["At 06:10.<|im_end|>"]]
    assert len(loader_of("qwen2_5", tmp_path, rows, ignore_keys=[key]).dataset) == 2


@pytest.mark.parametrize(
    ("key", "row"),
    [
        ("rating", {"messages": [EXCHANGE[0], EXCHANGE[1] | {"rating": 1}]}),
        ("weight", {"messages": [EXCHANGE[0], EXCHANGE[1] | {"weight": 0.5}]}),
        ("extra", {"messages": [EXCHANGE[0], assistant([{"type": "text", "text": "At 06:10.", "extra": "b"}])]}),
        ("label", {"messages": EXCHANGE, "label": 0}),
        ("label", {"messages": EXCHANGE, "label": -1}),
        ("effort", {"messages": EXCHANGE, "chat_template_kwargs": {"effort": "high"}}),
        ("tokenize", {"messages": EXCHANGE, "chat_template_kwargs": {"tokenize": True}}),
    ],
)
def test_an_unknown_key_is_refused_until_it_is_ignored(tmp_path, key, row):
    with pytest.raises(DataError, match=f"line 2.*'{key}'.*ignore_keys"):
        loader_of("qwen2_5", tmp_path, [{"messages": EXCHANGE}, row])
    assert learnt(loader_of("qwen2_5", tmp_path, [row], ignore_keys=[key])) == [["At 06:10.<|im_end|>"]]


@pytest.mark.parametrize(
    ("name", "row", "kind"),
    [
        ("lfm2", with_calls("", "Oban"), "tool_calls"),
        ("gptoss", with_calls("", "Oban", "Troon"), "tool_calls"),
        ("llama3_1", with_calls("Let me look.", "Oban"), "text"),
        ("smollm2", {"messages": EXCHANGE, "tools": TOOLS}, "tools"),
        *((name, THINKS, "reasoning") for name in ("smollm2", "qwen2_5", "gemma4", "deepseek_r1_distill")),
    ],
)
def test_what_the_template_leaves_out_is_refused_until_it_is_allowed(tmp_path, name, row, kind):
    with pytest.raises(DataError, match=f'line 1: .* leaves out .*"{kind}" in data_loader.args.template_may_drop'):
        loader_of(name, tmp_path, [row])
    assert len(loader_of(name, tmp_path, [row], template_may_drop=[kind]).dataset) == 1


def test_reasoning_is_learnt_from_a_field_a_part_or_a_column(tmp_path):
    parts = [{"type": "reasoning", "value": "See the almanac."}, {"type": "text", "value": "At 06:10."}]
    rows = [THINKS, {"messages": [EXCHANGE[0], assistant(parts)]}]
    rows.append({"prompt": "High tide?", "completion": "At 06:10.", "thinking": "See the almanac."})
    rows.append({"messages": EXCHANGE, "reasoning": "See the almanac."})
    expected = ["<think>\nSee the almanac.\n</think>\n\nAt 06:10.<|im_end|>"]
    assert learnt(loader_of("qwen3", tmp_path, rows)) == [expected] * 4


def test_a_switch_or_a_copy_in_the_column_of_reasoning_is_not_learnt(tmp_path):
    thought = "<think>\nHm.\n</think>\n\nAt 06:10."
    pairs = [("on", thought), ("Hm.", thought), ("off", "<think>\n\n</think>\n\nNo."), ("off", "No.")]
    rows = [{"prompt": "High tide?", "completion": text, "reasoning": reasoning} for reasoning, text in pairs]
    expected = [[f"{thought}<|im_end|>"]] * 2 + [["<think>\n\n</think>\n\nNo.<|im_end|>"]] * 2
    assert learnt(loader_of("qwen3", tmp_path, rows)) == expected


@pytest.mark.parametrize(
    ("row", "args"),
    [
        ({"prompt": HISTORY, "tools": json.dumps([TOOLS[0]["function"]])}, {}),
        ({"input": {"messages": HISTORY, "tools": TOOLS}}, {"input_column": "input.messages"}),
        ({"prompt": "High tide?", "history": [["Hello", "Go away."]], "tools": TOOLS}, {}),
    ],
    ids=["bare functions", "nested", "history"],
)
def test_a_prompt_s_tools_and_history_reach_the_template(tmp_path, row, args):
    loader = loader_of("qwen2_5", tmp_path, [row | {"completion": "At 06:10."}], **args)
    expected = loader.tokenizer.apply_chat_template([*HISTORY, EXCHANGE[1]], tools=TOOLS, tokenize=False)
    assert text_of(loader) + "\n" == expected and learnt(loader) == [["At 06:10.<|im_end|>"]]


def test_turns_that_pandas_wrote_in_a_cell_are_not_learnt_as_text(tmp_path):
    path = write_csv(tmp_path / "a.csv", [[str(HISTORY), str(EXCHANGE[1:])]], ["prompt", "completion"])
    with pytest.raises(DataError, match=r"line 2: 'prompt' .*JSON"):
        ChatLoader(tokenizer_for("qwen2_5"), data_files={"train": str(path)}, batch_size=1)


def test_reasoning_needs_a_prompt_that_leaves_room_for_it(tmp_path):
    with pytest.raises(DataError, match=r"line 1: .*chat_template_kwargs"):
        loader_of("gemma4_v10", tmp_path, [THINKS])
    loader = loader_of("gemma4_v10", tmp_path, [THINKS], chat_template_kwargs={"enable_thinking": True})
    assert learnt(loader) == [["<|channel>thought\nSee the almanac.\n<channel|>At 06:10.<turn|>"]]


def test_template_options_come_from_the_row_or_the_config(tmp_path):
    high = {"chat_template_kwargs": {"reasoning_effort": "high"}}
    assert "Reasoning: high" in text_of(loader_of("gptoss", tmp_path, [{"messages": EXCHANGE} | high]))
    loader = loader_of("gptoss", tmp_path, [{"messages": EXCHANGE}], **high)
    assert "Reasoning: high" in text_of(loader)
    assert "Reasoning: high" in loader.tokenizer.decode(loader.for_inputs(["Hi"]).dataset[0].prompt)
    with pytest.raises(ConfigError, match="chat_template_kwargs"):
        loader_of("qwen2_5", tmp_path, [{"messages": EXCHANGE}], **high)


def test_functions_are_the_tools(tmp_path):
    function = {"name": "tide", "arguments": '{"port": "Oban"}'}
    row = {"functions": [TOOLS[0]["function"]], "messages": [user("Tide?"), assistant(None, function_call=function)]}
    loader = loader_of("qwen2_5", tmp_path, [row])
    messages = [user("Tide?"), assistant("", tool_calls=[call("Oban")])]
    assert text_of(loader) + "\n" == loader.tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)


def test_a_template_that_takes_arguments_as_json_gets_the_file_s_own(tmp_path):
    messages = with_calls("", "Oban")["messages"]
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{ "port":"Oban" }'
    loader = loader_of("deepseekv3", tmp_path, [{"messages": messages}])
    assert text_of(loader) == loader.tokenizer.apply_chat_template(messages, tokenize=False)


def test_a_tool_s_result_inside_the_assistant_s_turn_is_not_learnt(tmp_path):
    ((called, text, last),) = learnt(loader_of("gemma4", tmp_path, [with_calls("Let me look.", "Oban")]))
    assert called.endswith("<tool_call|><|tool_response>")
    assert (text, last) == ("Let me look.<turn|>", "Soon.<turn|>")


def test_parquet_s_nulls_do_not_reach_the_template(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    first = with_calls("", "Oban")
    rows = [first, json.loads(json.dumps(first).replace("port", "route"))]
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(rows), path := tmp_path / "train.parquet")
    loaders = [loader_of("qwen2_5", tmp_path, rows)]
    loaders.append(ChatLoader(loaders[0].tokenizer, data_files={"train": str(path)}, batch_size=1))
    expected, found = ([example.ids.tolist() for example in loader.dataset] for loader in loaders)
    assert found == expected


@pytest.mark.parametrize(
    ("text", "count", "has"),
    [
        (json.dumps({"conversations": EXCHANGE, "system": "Be brief"}, indent=1), 1, "Be brief"),
        (json.dumps({"messages": EXCHANGE, "tools": TOOLS * 2}), 1, "Look it up"),
        (json.dumps(EXCHANGE), 1, ""),
        (json.dumps([EXCHANGE] * 2), 2, ""),
        (f"{json.dumps(EXCHANGE)}\n" * 3, 3, ""),
        (json.dumps({"messages": [EXCHANGE] * 2}), 2, ""),
    ],
    ids=["one row", "with tools", "turns", "lists", "lines", "columns"],
)
def test_a_file_s_turns_are_not_taken_for_rows(tmp_path, text, count, has):
    (path := tmp_path / "chat.json").write_text(text)
    loader = ChatLoader(tokenizer_for("qwen2_5"), data_files={"train": str(path)}, batch_size=1)
    assert learnt(loader) == [["At 06:10.<|im_end|>"]] * count and has in text_of(loader)


def fields_of(value, path=()):
    """The path of each object and of each plain value."""
    if not isinstance(value, list):
        yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from fields_of(value[key], (*path, key))


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe"])
def test_a_change_to_any_field_changes_the_tokens_or_is_refused(tmp_path, name):
    rng = random.Random(name)
    tokenizer = tokenizer_for(name)
    row = {"system": "Be brief", **with_calls("", "Oban")}
    row["messages"][:0] = [user([{"type": "text", "text": "Hello"}]), assistant("Go away.", weight=1, train=True)]
    row["messages"][-1]["reasoning_content"] = "See the almanac."
    row["chat_template_kwargs"] = {"reasoning_effort": "high"} if name == "gptoss" else {}

    def outcome(row):
        try:
            (example,) = loader_of(tokenizer, tmp_path, [row]).dataset
        except DataError:
            return None
        return example.ids.tolist(), example.is_learnt.tolist()

    # A call's id and type, and its result's name, are for the templates that want them. A template picks from a schema.
    paths = [path for path in fields_of(row) if path and path[0] != "tools"]
    paths += [("tools", 0, "function", "name"), ("tools", 0, "function", "description")]
    harmless = [("messages", 3, "tool_calls", 0, key) for key in ("id", "type")]
    harmless += [("messages", 4, key) for key in ("tool_call_id", "name")]
    expected = outcome(row)
    assert expected and len(paths) > 30
    for path in paths:
        changed = parent = copy.deepcopy(row)
        for key in path[:-1]:
            parent = parent[key]
        value, word = parent[path[-1]], "".join(rng.choices("abcdefgh", k=6))
        if isinstance(value, dict):
            value[word] = word
        else:
            parent[path[-1]] = value + word if isinstance(value, str) else not value
        assert path in harmless or outcome(changed) != expected, path


@pytest.mark.parametrize(
    "column", [{"context": "Dover"}, {"documents": [{"text": "Dover"}]}, {"developer": "Be brief"}]
)
def test_a_column_that_the_reply_may_rest_on_is_not_dropped(tmp_path, column):
    with pytest.raises(DataError, match=f"line 1: '{next(iter(column))}'.*ignore_keys"):
        loader_of("gemma", tmp_path, [{"messages": EXCHANGE} | column])
    rows = [{"messages": EXCHANGE, "input": "High tide?"} | column]
    assert "High tide?" in text_of(loader_of("gemma", tmp_path, rows, ignore_keys=list(column)))


@pytest.mark.parametrize("setting", ["messages_column", "input_column"])
def test_a_misspelt_column_is_refused(tmp_path, setting):
    row = {"messages": EXCHANGE, "prompt": "Hi", "completion": "Hello"}
    with pytest.raises(DataError, match="'dialog'"):
        loader_of("gemma", tmp_path, [row], **{setting: "dialog"})


def test_an_instruction_keeps_its_turns(tmp_path):
    as_instruction = loader_of("gemma", tmp_path, [{"instruction": HISTORY, "output": "At 06:10."}])
    assert text_of(as_instruction) == text_of(loader_of("gemma", tmp_path, [{"messages": HISTORY + EXCHANGE[1:]}]))


@pytest.mark.parametrize("title", ["Support chats\n\n", "Support chats,\nExported today,\n", "sep=,\n"])
def test_a_title_above_the_header_changes_nothing(tmp_path, title):
    (path := tmp_path / "chats.csv").write_text(f"{title}Prompt,Completion\nHigh tide?,At 06:10.\n")
    loader = ChatLoader(tokenizer_for("gemma"), data_files={"train": str(path)}, batch_size=4)
    assert text_of(loader) == text_of(loader_of("gemma", tmp_path, [{"messages": EXCHANGE}]))
