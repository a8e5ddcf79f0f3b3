"""The layouts in which pairs are published, and pairs that are too long."""

import json

import pytest
import transformers
from support import write_csv

from recipes.dpo.loader import PreferenceLoader
from recipes.dpo.tests.tiny import write_rows
from recipes.generation.tests.tiny import write_base
from utils.errors import DataError
from utils.log import start_logging


def turn(role, content):
    return {"role": role, "content": content}


ASKED, GOOD, BAD = turn("user", "my cat"), turn("assistant", "purr"), turn("assistant", "bark")
PLAIN = {"prompt": "my cat", "chosen": "purr", "rejected": "bark"}
ANSWERS = {"chosen": "purr", "rejected": "bark"}
WHOLE = {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
SAID = "\n\nHuman: my cat\n\nAssistant:"
LAYOUTS = {
    "texts": PLAIN,
    "turns": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "whole conversations": WHOLE,
    "ultrafeedback": {"prompt": "my cat", "messages": [ASKED, GOOD], "score_chosen": 8.0} | WHOLE,
    "hh-rlhf": {"chosen": f"{SAID} purr", "rejected": f"{SAID} bark"},
    "a transcript as the prompt": {"prompt": SAID} | ANSWERS,
    "whole texts": {"chosen": "my cat purr", "rejected": "my cat bark"},
    "orca": {"system": "", "question": "my cat"} | ANSWERS,
    "alpaca": {"instruction": "my cat", "input": ""} | ANSWERS,
    "a judge's reasons": PLAIN | {"reasoning": "Cats do not bark."},
    "sharegpt": {"conversations": [{"from": "human", "value": "my cat"}]}
    | {name: {"from": "gpt", "value": text} for name, text in ANSWERS.items()},
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return transformers.AutoTokenizer.from_pretrained(write_base(tmp_path_factory.mktemp("base")))


def loader_of(tokenizer, file, **args):
    return PreferenceLoader(tokenizer=tokenizer, data_files={"train": str(file)}, batch_size=8, shuffle=False, **args)


def texts(loader):
    """For each row of the first batch, all that the model reads, and what it is to predict."""
    data, _ = next(iter(loader))
    decode = loader.tokenizer.decode
    return [
        (decode(ids[mask.bool()]), decode(targets[targets != -100]))
        for ids, mask, targets in zip(data["input_ids"], data["attention_mask"], data["targets"], strict=True)
    ]


EXPECTED = [(f"<s>User:\nmy cat\nAssistant:\n{answer}", f"{answer}</s>") for answer in ("purr", "bark")]


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_same_pair(tmp_path, tokenizer, row):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    for file in (write_rows(tmp_path / "a.jsonl", [row] * 2), write_csv(tmp_path / "a.csv", [cells] * 2, list(row))):
        loader = loader_of(tokenizer, file)
        assert texts(loader) == EXPECTED * 2
        (asked, _) = loader.for_inputs(loader.read_inputs(str(file))).dataset
        assert tokenizer.decode(asked.prompt) == "<s>User:\nmy cat\nAssistant:\n"


def test_a_title_above_the_header_is_passed_over(tmp_path, tokenizer):
    (file := tmp_path / "a.csv").write_text("Ratings\n\nquestion,chosen,rejected\n" + "my cat,purr,bark\n" * 2)
    assert texts(loader_of(tokenizer, file)) == EXPECTED * 2


def test_openai_s_layout_takes_three_settings(tmp_path, tokenizer):
    row = {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}
    columns = {"chosen_column": "preferred_output", "rejected_column": "non_preferred_output"}
    file = write_rows(tmp_path / "a.jsonl", [row] * 2)
    assert texts(loader_of(tokenizer, file, input_column="input.messages", **columns)) == EXPECTED * 2


def test_only_the_turns_after_the_shared_ones_are_answers(tmp_path, tokenizer):
    earlier = [turn("system", "old"), turn("user", "a fish"), turn("assistant", "swim"), ASKED]
    row = {"chosen": [*earlier, GOOD, turn("user", "and"), turn("assistant", "meow")], "rejected": [*earlier, BAD]}
    found = texts(loader_of(tokenizer, write_rows(tmp_path / "a.jsonl", [row] * 2)))
    assert [learnt for _, learnt in found[:2]] == ["purr</s>meow</s>", "bark</s>"]


def test_a_long_pair_keeps_one_prompt_and_one_with_no_difference_is_counted(tmp_path, tokenizer, capsys):
    start_logging(main_process=True)
    long = "very " * 100
    rows = [
        {"prompt": long + "my cat", "chosen": "purr", "rejected": "bark " * 10},
        {"prompt": "my cat", "chosen": "purr " + long, "rejected": "bark"},
        {"prompt": "my cat", "chosen": long + "purr", "rejected": long + "bark"},
        PLAIN | {"rejected": "purr"},
    ]
    loader = loader_of(tokenizer, write_rows(tmp_path / "a.jsonl", rows), max_length=64)
    assert "2 of 4 pairs are left out" in capsys.readouterr().err
    assert next(iter(loader))[0]["input_ids"].shape == (4, 63)

    found = texts(loader)
    prompts = [read.rpartition("Assistant:")[0] for read, _ in found]
    assert prompts[0] == prompts[1] and prompts[0].startswith("<s>User:") and prompts[0].endswith("very my cat\n")
    assert prompts[2] == prompts[3] == "<s>User:\nmy cat\n"
    assert [learnt.endswith("</s>") for _, learnt in found] == [True, True, False, True]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": "my cat", "good": "purr", "rejected": "bark"}, "chosen_column"),
        ({"asked": "my cat", "chosen": "I purr", "rejected": "I bark"}, "no prompt"),
        (PLAIN | {"rejected": ""}, "skip_empty"),
        (PLAIN | {"prompt": ""}, "skip_empty"),
        (PLAIN | {"prompt": [ASKED, GOOD]}, "ends with the assistant"),
        (WHOLE | {"prompt": "my dog"}, "lacks the row's prompt"),
        (WHOLE | {"rejected": [turn("user", "my dog"), BAD]}, "differ in turn 1"),
    ],
)
def test_a_row_that_is_no_pair_is_refused_by_its_line(tmp_path, tokenizer, row, named):
    with pytest.raises(DataError, match=f"line 2.*{named}"):
        loader_of(tokenizer, write_rows(tmp_path / "a.jsonl", [PLAIN, row]))


def test_a_prompt_in_an_unknown_column_is_not_passed_over(tmp_path, tokenizer):
    file = write_rows(tmp_path / "a.jsonl", [{"asked": "my cat"} | ANSWERS] * 2)
    with pytest.raises(DataError, match="input_column"):
        loader_of(tokenizer, file)
    assert texts(loader_of(tokenizer, file, input_column="asked")) == EXPECTED * 2
