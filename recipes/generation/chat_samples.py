"""Sample conversations that need no download."""

import json
from pathlib import Path

from data_loader.sample_data import AREAS, docstrings, split_of

_SMALL = {"train": 80, "valid": 16, "test": 16}


def sample_chat(folder: Path) -> None:
    """sample://chat: the user describes a function, and asks for its name and then for its area."""
    for split, lines in _lines().items():
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


def sample_small_chat(folder: Path) -> None:
    """sample://small_chat: a few of those conversations, from all the areas."""
    for split, lines in _lines().items():
        chosen = lines[:: max(len(lines) // _SMALL[split], 1)][: _SMALL[split]]
        (folder / f"{split}.jsonl").write_text("".join(chosen), encoding="utf-8")


def _lines() -> dict[str, list[str]]:
    rows: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    seen = set()
    for area, modules in AREAS.items():
        for name, text in docstrings(modules.split()):
            sentence = text.partition(". ")[0].rstrip(".") + "."
            if not name.islower() or name.startswith("_") or len(sentence) > 60 or sentence in seen:
                continue
            seen.add(sentence)
            messages = [
                {"role": "user", "content": f"Name this function: {sentence}"},
                {"role": "assistant", "content": f"Call it `{name}`."},
                {"role": "user", "content": "And its area?"},
                {"role": "assistant", "content": f"It is about {area}."},
            ]
            rows[split_of(sentence)].append(json.dumps({"messages": messages}) + "\n")
    return rows
