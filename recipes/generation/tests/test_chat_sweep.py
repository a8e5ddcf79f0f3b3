"""Every chat template that trl ships, against apply_chat_template and the masks of trl's training templates.

Run it with -s to see how many are right and how many are refused.
"""

import contextlib
import re
from collections import Counter

import pytest

from recipes.generation.tests.published_templates import (
    NAMES,
    TOOLS,
    assistant,
    call,
    learnt_texts,
    loader_of,
    result,
    tokenizer_for,
    user,
)
from utils.errors import UserError

# Each case's messages, and the text that a template is most likely to leave out.
CALLED = [user("Q one"), assistant("", tool_calls=[call("Oban")])]
CASES = {
    "plain": ([user("Q one"), assistant("A one"), user("Q two"), assistant("A two")], "A one"),
    "reasoning": ([user("Q one"), assistant("A one", reasoning_content="Because")], "Because"),
    "call": (CALLED, "Oban"),
    "result": ([*CALLED, result("06:10"), assistant("A two")], "Oban"),
}
# trl's templates change the empty thinking blocks and the last end token, and one of them a header.
REWRITTEN = re.compile(r"</?think>|<\|turn>model|(</s>|<\|im_end\|>)\s*$|\s")


def written(tokenizer, messages, tools, **options):
    """What transformers writes, with the arguments as an object or else as JSON. Empty if it fails."""
    as_json = call("Oban") | {"function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
    for version in (
        messages,
        [turn | {"tool_calls": [as_json]} if "tool_calls" in turn else turn for turn in messages],
    ):
        with contextlib.suppress(Exception):
            return tokenizer.apply_chat_template(version, tools=tools, tokenize=False, **options)
    return ""


def check(tokenizer, training_template, case, folder):
    messages, needle = CASES[case]
    tools = TOOLS if needle == "Oban" else None
    whole = written(tokenizer, messages, tools)
    prompt = written(tokenizer, messages[:-1], tools, add_generation_prompt=True)
    try:
        loader = loader_of(tokenizer, folder, [{"messages": messages, "tools": tools}], template_may_drop=["tools"])
    except UserError as error:
        if "no room" in str(error):
            assert needle in whole and not whole.startswith(prompt)
        else:
            assert needle not in whole and re.search("leaves out|refuses|does not write", str(error))
        return "refused"

    (example,) = loader.dataset
    text = tokenizer.decode(example.ids)
    assert needle in text and text.startswith(prompt) and example.ids[-1] in loader.describe()["stop_tokens"]
    if whole.startswith(prompt):
        assert whole.startswith(text) or tokenizer.decode(example.ids[:-1]) == whole
    if training_template:
        options = {"tools": tools, "chat_template": training_template, "return_assistant_tokens_mask": True}
        theirs = tokenizer.apply_chat_template(messages, **options)
        expected = learnt_texts(tokenizer, theirs["input_ids"], theirs["assistant_masks"])
        found = learnt_texts(tokenizer, example.ids, example.is_learnt)
        assert [REWRITTEN.sub("", run) for run in found] == [REWRITTEN.sub("", run) for run in expected]
    return "right"


@pytest.mark.exhaustive
def test_each_template_is_right_or_is_refused_with_its_cause(tmp_path):
    training_template_of = pytest.importorskip("trl.chat_template_utils").get_training_chat_template
    counts = Counter()
    for name in NAMES:
        tokenizer = tokenizer_for(name)
        training_template = None
        with contextlib.suppress(ValueError):  # trl has none for it
            training_template = training_template_of(tokenizer) or tokenizer.chat_template
        counts["trl's masks", bool(training_template)] += 1
        for case in CASES:
            try:
                counts[case, check(tokenizer, training_template, case, tmp_path)] += 1
            except AssertionError as error:
                error.add_note(f"{name}, {case}")
                raise
    print(len(NAMES), "templates:", dict(counts))
    assert counts["plain", "right"] > 0.9 * len(NAMES)
