import math

import numpy as np
import pytest

from recipes.grpo.grpo import GRPOLoss
from recipes.grpo.rewards import exact_reward, json_reward, number_reward, overlap_reward, regex_reward
from recipes.grpo.scoring import RewardError, Rewards, Row
from utils.errors import ConfigError
from utils.types import Unfinished

NAN = math.nan


@pytest.mark.parametrize(
    ("reward", "reply", "answer", "args", "expected"),
    [
        (exact_reward, "5", 5, {}, 1),
        (exact_reward, "5.", "5", {}, 0),
        (exact_reward, "five", ["5", "five"], {}, 1),
        (overlap_reward, "There are 5.", "5", {}, 0.4),
        (overlap_reward, "5 5 5", "5", {}, 0.5),
        (overlap_reward, "", "5", {}, 0),
        (number_reward, "2 and 3 make 5.", "5", {}, 1),
        (number_reward, "5, or else 6", "5", {}, 0),
        (number_reward, "15", "5", {}, 0),
        (number_reward, "-5", "5", {}, 0),
        (number_reward, "\N{MINUS SIGN}5", -5, {}, 1),
        (number_reward, "rooms 3-5", "5", {}, 1),
        (number_reward, "$1,234.50", "It is 617.25 * 2.\n#### 1234.5", {}, 1),
        (number_reward, "3/4", ".75", {}, 1),
        (number_reward, "3/2", "1/2", {}, 0),
        (number_reward, "1e-3", 0.001, {}, 1),
        (number_reward, "0.00001", 1e-5, {}, 1),
        (number_reward, "3", "1e3", {}, 0),
        (number_reward, "3.14", "3.1416", {"tolerance": 0.01}, 1),
        (number_reward, "1" * 30, "1" * 29 + "2", {}, 0),
        (number_reward, "9" * 5000, "9", {}, 0),
        (number_reward, "none", "0", {}, 0),
        (number_reward, "5", "five", {}, None),
        (regex_reward, "a <b>", None, {"pattern": "<.>"}, 1),
        (regex_reward, "a <b>", None, {"pattern": "^<.>"}, 0),
        (regex_reward, "so <a> 5 </a>", "5", {"pattern": "<a>(?P<answer>.*)</a>"}, 1),
        (regex_reward, "5 <a>6</a>", "5", {"pattern": "<a>(?P<answer>.*)</a>"}, 0),
        (json_reward, '{"a": [1]}', None, {}, 1),
        (json_reward, '{"a": 1}', None, {"keys": ["a", "b"]}, 0),
        (json_reward, '{"a": NaN}', None, {}, 0),
        (json_reward, "{'a': 1}", None, {}, 0),
        (json_reward, "5", None, {}, 0),
        (json_reward, "[" * 100_000, None, {}, 0),
    ],
    ids=lambda value: getattr(value, "__name__", repr(value)[:12]),
)
def test_the_shipped_rewards(reward, reply, answer, args, expected):
    assert reward(reply, {"answer": answer}, **args) == expected


def test_none_is_left_out_of_its_group():
    loss = GRPOLoss(["exact_reward", {"type": "number_reward", "weight": 2}])
    scores = np.array([[1, NAN], [NAN, NAN], [3, NAN], [8, NAN]])
    scored = np.array([1, 3, 8])
    expected = np.insert((scored - scored.mean()) / (scored.std(ddof=1) + 1e-4), 1, 0)
    assert loss.advantages(scores) == pytest.approx(expected)

    loss.scale_rewards = False
    assert loss.advantages(np.array([[1, 5], [1, NAN], [1, 7]])).tolist() == [-2, 0, 2]
    assert not loss.advantages(np.full((3, 2), NAN)).any()
    assert not loss.advantages(np.full((3, 2), 0.1)).any()  # whose mean is not 0.1


def own(reply, row):
    return row.pop("scores")[reply]


def rewards(unfinished=0.0, **entry):
    found = Rewards([{"type": "own", **entry}], unfinished)
    found.extra = [own]
    return found


def test_an_unfinished_reply_is_not_judged_and_never_wins():
    def totals(judge, **scores):
        return judge.total(judge.of_group(["a", Unfinished("b"), "c"], Row({"scores": scores}, ""))).tolist()

    assert totals(rewards(), a=1, b=9, c=2) == [1, 0, 2]
    assert totals(rewards(), a=-1, c=-2) == [-1, -2, -2]
    assert totals(rewards(weight=-1), a=1, c=2) == [-1, -2, -2]
    assert totals(rewards(-5), a=1, c=None) == [1, -5, 0]
    assert np.isnan(rewards(None).of_group([Unfinished("b")], Row({}, ""))).all()


@pytest.mark.parametrize("value", [math.inf, NAN, "1", [1]])
def test_a_reward_must_be_a_number(value):
    with pytest.raises(RewardError, match=r"a\.csv, line 3: the reward own"):
        rewards().of_group(["a"], Row({"scores": {"a": value}}, "a.csv, line 3"))


@pytest.mark.parametrize(
    ("entries", "named"),
    [
        (["exact_reward", "exact_reward"], "rewards.1"),
        (["exact_match"], "exact_reward"),
        ([{"type": "exact_reward", "wieght": 2}], "rewards.0.wieght"),
        (["regex_reward"], "rewards.0.args.pattern"),
        ([{"type": "regex_reward", "args": {"pattern": "("}}], "rewards.0.args.pattern"),
    ],
)
def test_a_wrong_entry_is_named(entries, named):
    with pytest.raises(ConfigError, match=named):
        Rewards(entries, 0).of_group(["a"], Row({}, ""))
