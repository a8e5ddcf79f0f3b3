"""Rewards. Each takes a finished reply and its row's columns, and returns a number, or None if it cannot judge.

Add your own here, and name them in loss.args.rewards. Further arguments come from the config's `args`.
"""

import json
import re
from collections import Counter
from decimal import Decimal

from pydantic import NonNegativeFloat

from utils.types import JsonObject

_NUMBER = re.compile(
    r"""((?<!\w)-)?                                      # a sign, and not a hyphen
    (\d+(?:,\d{3}(?!\d))*(?:\.\d+)? | (?<![\w.])\.\d+)   # 1,234.5 or .5
    ([eE][-+]?\d{1,3}(?!\d))?
    (?:/([1-9]\d*))?""",
    re.VERBOSE,
)
_WORD_OR_MARK = re.compile(r"\w+|[^\w\s]")


def answers_of(row: JsonObject) -> list[str]:
    """Return the texts that count as right: the row's answer, or each in its list of them."""
    answers = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    return [answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False) for answer in answers]


def exact_reward(reply: str, row: JsonObject) -> float:
    """Return 1 if the reply is the answer, and else 0."""
    return float(reply in answers_of(row))


def overlap_reward(reply: str, row: JsonObject) -> float:
    """Return the F1 of the reply's words and marks against the answer's, which leads a model towards an exact match."""
    written = Counter(_WORD_OR_MARK.findall(reply.casefold()))
    answers = [Counter(_WORD_OR_MARK.findall(answer.casefold())) for answer in answers_of(row)]
    return max(2 * (written & wanted).total() / max((written + wanted).total(), 1) for wanted in answers)


def number_reward(reply: str, row: JsonObject, tolerance: NonNegativeFloat = 0.0) -> float | None:
    """Return 1 if the reply's last number is the answer's last, and else 0. None if the answer has no number."""
    wanted = [number for number in map(_last_number, answers_of(row)) if number is not None]
    if not wanted:
        return None
    written = _last_number(reply)
    return float(written is not None and any(abs(written - number) <= Decimal(str(tolerance)) for number in wanted))


def _last_number(text: str) -> Decimal | None:
    """Read one such as -1,234.5, 1e-3 or 3/4."""
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    if not numbers:
        return None
    sign, digits, exponent, divisor = numbers[-1]
    number = Decimal(sign + digits.replace(",", "") + exponent)
    return number / Decimal(divisor) if divisor else number


def regex_reward(reply: str, row: JsonObject, pattern: re.Pattern[str]) -> float:
    """Return 1 if the pattern is found in the reply, and else 0. A group named `answer` must also hold the answer."""
    match = re.search(pattern, reply)
    if match and "answer" in match.re.groupindex:
        return exact_reward((match["answer"] or "").strip(), row)
    return float(bool(match))


def json_reward(reply: str, row: JsonObject, keys: list[str] | None = None) -> float:
    """Return 1 if the reply is a JSON object that has all `keys`, or with no `keys` any object or array, and else 0."""
    try:
        value = json.loads(reply, parse_constant=int)  # which refuses NaN and Infinity, as JSON has neither
    except (ValueError, RecursionError):
        return 0.0
    if keys:
        return float(isinstance(value, dict) and value.keys() >= set(keys))
    return float(isinstance(value, dict | list))
