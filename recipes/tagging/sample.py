"""sample://entities: sentences from the standard library's docstrings, with entities that are marked by rule."""

import json
import re
from pathlib import Path

from data_loader.sample_data import docstrings, split_of

MOST_WORDS = 24

# The first rule that matches a place wins.
RULES = {
    "exception": r"\b(?:[A-Z]\w*(?:Error|Exception|Warning)|StopIteration|KeyboardInterrupt|SystemExit)\b",
    "function": r"\b[A-Za-z_][\w.]*(?=\()",
    "standard": r"\b(?:RFC|PEP|ISO|IEEE)[ -]?\d+\b|\b(?:POSIX|ASCII|Unicode|UTF-\d+|MIME|XML|HTML|JSON|HTTP|SMTP)\b",
    "constant": r"\b(?:None|True|False)\b",
    "class": r"\b[A-Z][a-z]+(?:[A-Z][a-z]+)+\b",
}
_ANY_RULE = re.compile("|".join(f"(?P<{label}>{pattern})" for label, pattern in RULES.items()))


def sample_entities(folder: Path) -> None:
    """train.jsonl, valid.jsonl and test.jsonl, as text with spans. Each sentence is there once."""
    rows: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    seen = set()
    for _, docstring in docstrings():
        for text in re.split(r"(?<=[a-z)]\.) (?=[A-Z])", docstring):
            is_prose = 4 <= text.count(" ") < MOST_WORDS and ">>>" not in text and len(re.findall(r"[^\w\s]", text)) < 9
            spans = [[match.start(), match.end(), match.lastgroup] for match in _ANY_RULE.finditer(text)]
            if not is_prose or not spans or text.casefold() in seen:
                continue
            seen.add(text.casefold())
            rows[split_of(text)].append(json.dumps({"text": text, "spans": spans}) + "\n")
    for split, lines in rows.items():
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
