"""Which tokens are learnt. The reference is transformers' own mask, from a template with {% generation %} marks."""

import copy
import json
import random

import pytest
from support import write_csv
from transformers import AutoTokenizer

from recipes.generation.chat_format import ChatFormat
from recipes.generation.chat_loader import ChatLoader
from recipes.generation.chat_template import DEFAULT_TEMPLATE, ChatTemplate
from recipes.generation.conversations import Conversation
from recipes.generation.tests.tiny import write_base
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.stored_tokenizer import tokenizer_from_data, tokenizer_to_data

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In the styles of these families. The assistant's part is between « and », which the loader never sees.
TEMPLATES = {
    "smollm2": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are small<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}«{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama3": (
        "{{ bos_token }}<|head|>system<|/head|>\n\nKnowledge to 2023\n{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}<|eot|>"
        "{% for m in messages if m.role != 'system' %}<|head|>{{ 'ipython' if m.role == 'tool' else m.role }}<|/head|>"
        "{{ '\\n\\n' }}{% if m.tool_calls %}«{{ m.tool_calls[0].function | tojson }}<|eot|>»"
        "{% elif m.role == 'assistant' %}«{{ m.content | trim }}<|eot|>»"
        "{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>{% else %}{{ m.content | trim }}<|eot|>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}"
    ),
    "qwen3": (
        "{% set state = namespace(question=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set state.question = loop.index0 %}{% endif %}{% endfor %}"
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% set answer = m.content.split('</think>')[-1].lstrip('\\n') %}"
        "{% set thought = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}"
        "<|im_start|>assistant\n«{% if loop.index0 > state.question and (loop.last or thought) %}"
        "<think>\n{{ thought.strip('\\n') }}\n</think>\n\n{% endif %}{{ answer }}"
        "{% for call in m.tool_calls or [] %}{{ '\\n' if answer }}<call>{{ call.function | tojson }}</call>{% endfor %}"
        "<|im_end|>»{% elif m.role == 'tool' %}<|im_start|>user\n<result>{{ m.content }}</result><|im_end|>"
        "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "gemma": (
        "{{ bos_token }}{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "{% if m.role == 'user' %}<turn>user\n{{ system if loop.first }}{{ m.content | trim }}</turn>"
        "{% else %}<turn>model\n«{{ m.content | trim }}</turn>»{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<turn>model\n{% endif %}"
    ),
    "mistral": (
        "{{ bos_token }}{% set last = messages | selectattr('role', 'equalto', 'user') | list | last %}"
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{% if m == last and tools %}[TOOLS]{{ tools | tojson }}{% endif %}[INST] "
        "{% if m == last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.tool_calls %}«[CALL] {{ m.tool_calls | tojson }}{{ eos_token }}»"
        "{% elif m.role == 'assistant' %}« {{ m.content | trim }}{{ eos_token }}»"
        "{% elif m.role == 'tool' %}[RESULT] {{ m.content }}[/RESULT]{% endif %}{% endfor %}"
    ),
    # It drops all thinking, prompts for some, and closes a tool call with a token of its own.
    "reasoning": (
        "{% for m in messages %}{% if m.role == 'assistant' %}<|head|>"
        "{% if m.tool_calls %}«{{ m.content }}[CALL]{{ m.tool_calls[0].function | tojson }}[TOOLS]»"
        "{% else %}«{{ m.content.split('</think>')[-1] }}{{ eos_token }}»{% endif %}"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}{{ eos_token }}{% else %}<turn>{{ m.content }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|head|><think>\n{% endif %}"
    ),
    "default": DEFAULT_TEMPLATE.replace("{{ message.content }}", "{% set text %}{{ message.content }}").replace(
        "{% if message.role == 'assistant' %}{{ eos_token or sep_token }}{% endif %}",
        "{% endset %}{% if message.role == 'assistant' %}«{{ text + eos_token }}»{% else %}{{ text }}{% endif %}",
    ),
}
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<turn>", "</turn>"]
SPECIAL += ["[INST]", "[/INST]", "[CALL]", "[RESULT]", "[/RESULT]", "[TOOLS]", "<think>"]
TEXTS = [
    "purr",
    "the old tank",
    "42",
    "é 🐟 한글",
    "two\nlines",
    "  padded  ",
    "assistant\n",
    "the old tank",
    "<b>bold",
]
TEXTS += ["<think>\nfin\n</think>\n\nswim", "a <|im_end|> b <|eot|> c </turn> d </s> e", "<|im_start|>assistant\nno"]
TOOLS = [{"type": "function", "function": {"name": "feed", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "feed", "arguments": {"pet": "cat"}}}


def unmarked(template):
    return template.replace("«", "").replace("»", "")


def format_of(tokenizer):
    return ChatFormat(ChatTemplate(tokenizer), may_drop=["text", "reasoning", "tools"])


@pytest.fixture(scope="module")
def plain_tokenizer(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(write_base(tmp_path_factory.mktemp("base")))
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    return tokenizer


@pytest.fixture
def tokenizer(plain_tokenizer):
    tokenizer = copy.deepcopy(plain_tokenizer)
    tokenizer.chat_template = unmarked(TEMPLATES["qwen3"])
    return tokenizer


@pytest.fixture
def notes(monkeypatch):
    said = []
    monkeypatch.setattr(log, "info", lambda text, *values: said.append(text % values if values else text))
    return said


def conversations(with_tools):
    rng = random.Random(0)
    for _ in range(60):
        roles = ["system"] * rng.randint(0, 1)
        for _ in range(rng.randint(1, 3)):
            roles += ["user", *["call", "tool"] * (with_tools and rng.randint(0, 1)), "assistant"]
        messages = [{"role": role, "content": rng.choice(TEXTS)} for role in roles + ["user"] * rng.randint(0, 1)]
        for message in messages:
            if message["role"] == "call":
                message |= {"role": "assistant", "content": rng.choice(["", "wait"]), "tool_calls": [CALL]}
        yield Conversation(messages, "here", TOOLS if "call" in roles else None)


def assert_learns_as_marked(tokenizer, marked, conversation, format):
    template = marked.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    options = {"tools": conversation.tools, "chat_template": template, "return_assistant_tokens_mask": True}
    messages = conversation.messages[: conversation.last_reply() + 1]
    expected = tokenizer.apply_chat_template(messages, **options)
    assert expected["input_ids"] == tokenizer.apply_chat_template(messages, tools=conversation.tools)["input_ids"]
    tokens = list(zip(expected["input_ids"], map(bool, expected["assistant_masks"]), strict=True))
    while not tokens[-1][1]:
        tokens.pop()
    if "<|head|><think>" in marked:  # whose prompt for the last reply goes on
        start = max(place for place, (_, is_learnt) in enumerate(tokens) if not is_learnt) + 1
        tokens[start:start] = [(token, False) for token in tokenizer.encode("<think>\n", add_special_tokens=False)]
    rendering = format.render(conversation)
    assert list(zip(rendering.ids, rendering.is_learnt, strict=True)) == tokens, tokenizer.decode(rendering.ids)
    prompt, _ = format.prompt(conversation, len(messages) - 1, 1000)
    assert rendering.ids[: rendering.prompt_length] == prompt


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_assistant_s_turns_are_learnt_and_nothing_else(tokenizer, style):
    tokenizer.chat_template = None if style == "default" else unmarked(TEMPLATES[style])
    format = format_of(tokenizer)
    for conversation in conversations(with_tools=style not in ("gemma", "smollm2")):
        assert_learns_as_marked(tokenizer, TEMPLATES[style], conversation, format)


@pytest.mark.parametrize("style", ["smollm2", "llama3", "qwen3", "default"])
def test_the_assistant_may_speak_first_twice_or_say_nothing(tokenizer, style):
    tokenizer.chat_template = unmarked(TEMPLATES[style])
    turns = [
        ("assistant", "hi"),
        ("user", ""),
        ("assistant", "a"),
        ("assistant", ""),
        ("user", "b"),
        ("assistant", "c"),
    ]
    conversation = Conversation([{"role": role, "content": text} for role, text in turns], "here")
    assert_learns_as_marked(tokenizer, TEMPLATES[style], conversation, format_of(tokenizer))


@pytest.mark.pretrained
def test_smollm2_s_own_template():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    format = format_of(tokenizer)
    for conversation in conversations(with_tools=False):
        if not any(message["content"][0].isspace() for message in conversation.messages):  # a token would straddle
            assert_learns_as_marked(
                tokenizer, TEMPLATES["smollm2"].replace("You are small", system), conversation, format
            )


def loader_of(tokenizer, tmp_path, rows, name="train.jsonl", **args):
    path = tmp_path / name
    if name.endswith(".csv"):
        cells = [[value if isinstance(value, str) else json.dumps(value) for value in row.values()] for row in rows]
        write_csv(path, cells, list(rows[0]))
    elif name.endswith(".parquet"):
        pyarrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ChatLoader(tokenizer, data_files={"train": str(path)}, batch_size=4, **args)


def turns(*texts, roles=("user", "assistant")):
    return [{"role": roles[number % len(roles)], "content": text} for number, text in enumerate(texts)]


SYSTEM = [{"role": "system", "content": "Be brief"}]
EXCHANGE = turns("Sort\n\nb a", "  a e\u0301")
WITH_CALL = [*turns("Hi"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, *turns("fed", roles=["tool"])]
OPENAI_CALL = {"type": "function", "function": {"name": "feed", "arguments": '{"pet":"cat"}'}}
SHAREGPT_CALL = [("human", "Hi"), ("function_call", json.dumps(CALL["function"])), ("observation", "fed")]
LAYOUTS = [
    ({"messages": EXCHANGE}, EXCHANGE),
    (
        {"Messages": turns([{"type": "text", "text": "Sort\n\nb a"}], [{"type": "text", "text": "  a e\u0301"}])},
        EXCHANGE,
    ),
    ({"conversations": [{"from": "human", "value": "Sort\n\nb a"}, {"from": "gpt", "value": "  a e\u0301"}]}, EXCHANGE),
    ({"prompt": "Sort\n\nb a", "completion": "  a e\u0301"}, EXCHANGE),
    ({"prompt": SYSTEM + EXCHANGE[:1], "completion": EXCHANGE[1:]}, SYSTEM + EXCHANGE),
    ({"instruction": "Sort", "context": "b a", "output": "  a e\u0301"}, EXCHANGE),
    ({"conversation": [{"assistant": "b", "human": "a"}, {"human": "c", "assistant": "d"}]}, turns(*"abcd")),
    ({"messages": turns([{"type": "text", "value": "a"}], [{"type": "output_text", "text": "b"}])}, turns(*"ab")),
    ({"instruction": "Sort", "input": "b a", "output": "  a e\u0301"}, EXCHANGE),
    ({"instruction": "Sort\n\nb a", "input": "", "output": "  a e\u0301", "system": "Be brief"}, SYSTEM + EXCHANGE),
    ({"conversations": [{"from": "function_call", "value": json.dumps([CALL["function"]])}]}, WITH_CALL[1:2]),
    ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, turns(*"abcd")),
    ({"messages": [WITH_CALL[0], {"role": "assistant", "tool_calls": [OPENAI_CALL]}, WITH_CALL[2]]}, WITH_CALL),
    ({"conversations": [{"from": role, "value": text} for role, text in SHAREGPT_CALL]}, WITH_CALL),
]


@pytest.mark.parametrize("name", ["train.jsonl", "train.csv", "train.parquet"])
@pytest.mark.parametrize(("row", "messages"), LAYOUTS)
def test_each_layout_needs_no_setting(tokenizer, tmp_path, row, messages, name):
    (example,) = loader_of(tokenizer, tmp_path, [row], name).dataset
    assert example.conversation.messages == messages


def test_other_columns_can_be_named_and_tools_reach_the_template(tokenizer, tmp_path):
    rows = [{"q": "a", "a": "b", "chat": turns("c", "d"), "tools": json.dumps(TOOLS)}]
    for args, texts in [({"input_column": "q", "target_column": "a"}, "ab"), ({"messages_column": "chat"}, "cd")]:
        (example,) = loader_of(tokenizer, tmp_path, rows, **args).dataset
        assert example.ids.tolist() == tokenizer.apply_chat_template(turns(*texts), tools=TOOLS)["input_ids"][:-1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": turns("a", "b", roles=["user", "robot"])}, "line 2, turn 2: unknown role 'robot'"),
        (
            {"messages": turns("a", roles=["user"]) + EXCHANGE},
            r"line 2: the chat template refuses .*Roles must alternate",
        ),
        ({"messages": ["a", "b"]}, "line 2, turn 1: expected an object"),
        ({"messages": turns("a", float("nan"))}, "line 2, turn 2: it has no content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": "f"}]}]}, "'function' should be an object"),
        ({"messages": "a"}, "line 2: 'messages' should be a list"),
        ({"messages": turns("a")}, "line 2: .*no reply.*skip_empty"),
        ({"prompt": "", "completion": "b"}, "line 2: .*no question.*skip_empty"),
        ({"prompt": "a", "completion": " "}, "line 2: .*no reply.*skip_empty"),
        ({"messages": turns("a"), "answer": "b"}, "line 2: 'answer' .*target_column"),
        ({"messages": SYSTEM + EXCHANGE, "system": "Be long"}, "line 2: 'system' .*ignore_keys"),
        ({"messages": EXCHANGE, "tools": "[" * 100_000}, "line 2: nested more than 100 levels deep"),
        ({"messages": "[" * 200 + "]" * 200}, "line 2: nested more than 100 levels deep"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"a":' * 5000}]}]}, "nested"),
        ({"messages": []}, "line 2: the conversation is empty"),
        ({"messages": [{"role": "user"}]}, "line 2, turn 1: it has no content"),
        ({"messages": turns([{"type": "image"}], "b")}, "line 2, turn 1: its content should be text"),
        ({"question": "a", "answer": "b"}, "line 2: found no conversation in the columns question, answer"),
        ({"prompt": "a", "response": "b"}, "line 2: found no conversation .* target_column"),
    ],
)
def test_a_faulty_row_names_its_line(tokenizer, tmp_path, row, message):
    tokenizer.chat_template = unmarked(TEMPLATES["gemma"])
    with pytest.raises(DataError, match=message):
        loader_of(tokenizer, tmp_path, [{"messages": EXCHANGE}, row])


def test_a_long_conversation_loses_its_end_and_a_long_question_its_start(tokenizer, tmp_path, notes):
    tokenizer.chat_template = unmarked(TEMPLATES["gemma"])
    rows = [turns("a", "b", "c", "purr " * 50), SYSTEM + turns("meow " * 50 + "why", "b"), turns("a", "b")]
    loader = loader_of(tokenizer, tmp_path, [{"messages": messages} for messages in rows], max_length=48)
    data, target = loader.collate(list(loader.dataset))
    assert data["input_ids"][0].tolist() == tokenizer.apply_chat_template(rows[0])["input_ids"][:47]
    learnt = [tokenizer.decode(row[row != -100]) for row in target["labels"]]
    assert learnt[0].startswith("b</turn>purr purr") and learnt[0].count("</turn>") == 1
    assert learnt[1:] == ["b</turn>"] * 2
    second = tokenizer.decode(loader.dataset[1].ids)
    assert second.startswith("<s><turn>user\nBe brief") and second.endswith("why</turn>\n<turn>model\nb</turn>")
    assert target["references"] == [[("purr " * 50).strip()], ["b"], ["b"]]
    assert any("2 of 3" in note and "max_length" in note for note in notes)


def test_a_long_prompt_loses_its_oldest_turns_and_keeps_the_system_s(tokenizer):
    messages = SYSTEM + turns("meow " * 50, "b", "c", "d", "e")
    expected = tokenizer.apply_chat_template(SYSTEM + messages[3:], add_generation_prompt=True)["input_ids"]
    format = format_of(tokenizer)
    assert format.prompt(Conversation(messages, "here"), 6, len(expected)) == (expected, True)
    ids, _ = format.prompt(Conversation(messages, "here"), 2, 60)
    assert len(ids) == 60 and tokenizer.decode(ids).startswith("<|im_start|>system\nBe brief<|im_end|>\n")
    assert tokenizer.decode(ids).endswith(" <|im_end|>\n<|im_start|>assistant\n")


def test_thinking_may_be_dropped_only_from_before_the_last_question(tokenizer, tmp_path, notes):
    rows = [{"messages": turns("a", "<think>why</think>b", "c", "<think>how</think>d")}]
    loader_of(tokenizer, tmp_path, rows)
    assert any("reasoning of 1 earlier" in note for note in notes)
    tokenizer.chat_template = unmarked(TEMPLATES["reasoning"])
    with pytest.raises(DataError, match=r"line 1: .* reasoning of turn 4.*template_may_drop"):
        loader_of(tokenizer, tmp_path, rows)


def test_turns_are_found_where_the_template_looks_at_how_a_question_ends(tokenizer):
    marked = "{% for m in messages if m.content.endswith('?') %}Asked.{% endfor %}" + TEMPLATES["smollm2"]
    tokenizer.chat_template = unmarked(marked)
    conversation = Conversation(turns("who?", "the cat", "why?", "for fish"), "here")
    assert_learns_as_marked(tokenizer, marked, conversation, format_of(tokenizer))


def test_a_template_with_no_end_token_is_taught_the_tokenizer_s(tokenizer, tmp_path):
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:\n{{ m.content + '\n' }}{% endfor %}"
    tokenizer.chat_template += "{{ 'assistant:\n' if add_generation_prompt }}"
    (example,) = loader_of(tokenizer, tmp_path, [{"messages": turns("a", "b")}]).dataset
    assert tokenizer.decode(example.ids[example.is_learnt]) == "b</s>"


def test_named_templates_outlive_a_checkpoint(tokenizer):
    tokenizer.chat_template = {
        "default": unmarked(TEMPLATES["gemma"]),
        "tool_use": unmarked(TEMPLATES["llama3"]) + "\n",
    }
    expected = [tokenizer.apply_chat_template(EXCHANGE, tools=tools)["input_ids"] for tools in (None, TOOLS)]
    expected[0].pop()  # the line break after the last turn
    restored = format_of(tokenizer_from_data(tokenizer_to_data(ChatTemplate(tokenizer).tokenizer)))
    assert [restored.render(Conversation(EXCHANGE, "here", tools)).ids for tools in (None, TOOLS)] == expected


def test_a_turn_that_the_template_passes_over_is_refused(tokenizer, tmp_path):
    tokenizer.chat_template = unmarked(TEMPLATES["gemma"]).replace("{{ system if loop.first }}", "")
    rows = [{"messages": SYSTEM + EXCHANGE}]
    with pytest.raises(DataError, match=r"line 1: .* text of turn 1 \(system\)"):
        loader_of(tokenizer, tmp_path, rows)
    assert len(loader_of(tokenizer, tmp_path, rows, template_may_drop=["text"]).dataset) == 1


@pytest.mark.parametrize("fork", [1, 3], ids=["at the first reply", "at a later reply"])
def test_branches_of_one_conversation_are_held_out_together(tokenizer, tmp_path, fork):
    rows = [
        {"messages": turns(*[f"tree {tree}", "yes", "and"][:fork], f"branch {branch}")}
        for tree in range(10)
        for branch in range(3)
    ]
    loader = loader_of(tokenizer, tmp_path, rows, validation_split=0.3)
    kept, held_out = (
        {each.conversation.messages[0]["content"] for each in part} for part in (loader.dataset, loader.valid_dataset)
    )
    assert len(held_out) == 3 and len(kept) == 7


def test_conversations_that_all_open_alike_cannot_be_split(tokenizer, tmp_path):
    rows = [{"messages": turns("Hi", f"reply {number}")} for number in range(10)]
    with pytest.raises(ConfigError, match="validation_split"):
        loader_of(tokenizer, tmp_path, rows, validation_split=0.3)
