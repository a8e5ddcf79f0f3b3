"""sample://questions: questions on the standard library's docstrings, with answers that are found by rule."""

import json
import re
from pathlib import Path

from data_loader.sample_data import docstrings, split_of

CONTEXTS = 50  # the most for each rule

# The group of each pattern is the answer.
RULES = {
    "Which exception is raised?": r"\b([A-Z]\w+Error)\b",
    "What is the default?": r"\b[Dd]efaults? (?:to|is) (\w+)\b(?=[.,;)](?: |$))",
    "Which standard does it follow?": r"\b((?:RFC|PEP|ISO) \d+)\b",
}


def sample_questions(folder: Path) -> None:
    """train.jsonl, valid.jsonl and test.jsonl. Each context has two questions, of which one may have no answer."""
    texts = dict.fromkeys(text for _, text in docstrings() if len(text) < 220 and ">>>" not in text)
    questions = list(RULES)
    rows = {}
    for number, question in enumerate(questions):
        contexts = [text for text in texts if re.search(RULES[question], text)][:CONTEXTS]
        for place, context in enumerate(contexts):
            for asked in (question, questions[number - 1 - place % 2]):
                matches = re.finditer(RULES[asked], context)
                answers = [{"text": match[1], "answer_start": match.start(1)} for match in matches]
                rows[context, asked] = json.dumps({"question": asked, "context": context, "answers": answers}) + "\n"
    for split in ("train", "valid", "test"):
        lines = [line for (context, _), line in rows.items() if split_of(context) == split]
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
