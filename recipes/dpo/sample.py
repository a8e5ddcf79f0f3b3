"""Sample pairs that need no download."""

import json
from pathlib import Path

from recipes.generation.chat_samples import sample_small_chat
from utils.files import write_lines

_POOR_ANSWERS = ("{name}", "I am not sure, but I suppose that something like {name} might do.")


def sample_preferences(folder: Path) -> None:
    """sample://preferences: the answers of sample://small_chat, each preferred to a curt or a vague one."""
    sample_small_chat(folder)
    for file in list(folder.glob("*.jsonl")):
        rows = []
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines()):
            prompt, chosen = (message["content"] for message in json.loads(line)["messages"][:2])
            rejected = _POOR_ANSWERS[number % 2].format(name=chosen.split("`")[1])
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        write_lines(file, map(json.dumps, rows))
