"""Sample prompts that need no download."""

import itertools
import json
import random
from pathlib import Path

_SIZES = {"train": 96, "valid": 16, "test": 16}
_THINGS = ("apples", "chairs", "tickets", "lamps", "towels", "notebooks", "candles", "plates")
_ORDERS = (
    "Please send {count} {things} to room {other}.",
    "Room {other} needs {count} {things}.",
    "I would like {count} {things}.",
    "We ordered {count} {things} on May {other}.",
)
_EXAMPLE = (
    {"role": "system", "content": "Reply with the number only."},
    {"role": "user", "content": "Bring 3 cups to table 20. How many cups?"},
    {"role": "assistant", "content": "3"},
)


def sample_orders(folder: Path) -> None:
    """sample://orders: how many things an order asks for, which often has a second number too."""
    rng = random.Random(0)
    orders = list(itertools.product(_ORDERS, _THINGS, range(2, 13)))
    rng.shuffle(orders)
    for split, size in _SIZES.items():
        lines = []
        for wording, things, count in (orders.pop() for _ in range(size)):
            order = wording.format(count=count, things=things, other=rng.randint(13, 31))
            prompt = [*_EXAMPLE, {"role": "user", "content": f"{order} How many {things}?"}]
            lines.append(json.dumps({"prompt": prompt, "answer": str(count)}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
