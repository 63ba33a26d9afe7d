"""How rewards are found and called, and what a faulty one is told."""

import asyncio
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from crosstune import UserError
from crosstune.rewards import Rewards, reward_inputs
from crosstune.testing import tiny_tokenizer

REPLIES = ["1", "22", "x", "4444", "5"]
PLACES = [f"rows.jsonl, line {number}" for number in range(1, 6)]


def score(*funcs, **extra):
    return Rewards(funcs).score(["?"] * 5, REPLIES, [[0]] * 5, {"level": [1, 2, 3, 4, 5]}, PLACES, **extra)


def length(completions, scale=1, **_):
    return np.array([scale * len(each) for each in completions])


def test_each_reward_is_called_once_with_trls_keywords():
    calls = []

    def odd(**arguments):
        calls.append(arguments)
        return [True if level % 2 else None for level in arguments["level"]]

    scores = score(odd, lambda level: level, length, trainer_state="state")
    np.testing.assert_equal(scores.T, [[1, np.nan, 1, np.nan, 1], [1, 2, 3, 4, 5], [1, 2, 1, 4, 1]])
    (arguments,) = calls
    assert arguments.keys() == {"prompts", "completions", "completion_ids", "level", "trainer_state"}


def test_every_way_to_name_a_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_own_rewards.py").write_text(
        "def one(completions): return [1] * len(completions)\n"
        "class Always:\n"
        "    def __init__(self, value: float): self.value = value\n"
        "    def __call__(self, completions): return [self.value] * len(completions)\n"
    )
    funcs = ["my_own_rewards.py:one", "my_own_rewards:one", {"name": "my_own_rewards:Always", "value": "3"}]
    funcs += [partial(length, scale=4), {"name": "regex", "pattern": "x"}]
    assert Rewards(funcs).names == ["one", "one_2", "Always", "length", "regex"]
    assert score(*funcs)[0].tolist() == [1, 1, 3, 4, 0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("exact_mach", "Did you mean 'exact_match'"),
        ("regex", "needs the option `pattern`"),
        ("rewards.py", "`rewards.py:function`"),
        ("absent.py:f", "absent.py does not exist"),
        ("absent_module:f", "failed to load: ModuleNotFoundError"),
        ("json:lods", "Did you mean 'loads'"),
        ({"name": "json:loads", "x": 1}, "has no options"),
        (3, "not 3"),
    ],
)
def test_a_wrong_entry_names_its_key(spec, message):
    with pytest.raises(UserError, match=f"`some_key`: .*{message}"):
        Rewards([spec], key="some_key")


def test_async_rewards_overlap_even_inside_a_running_loop():
    meeting = asyncio.Barrier(2)

    async def waits(completions, **_):
        await asyncio.wait_for(meeting.wait(), 10)
        return length(completions)

    async def notebook():
        return score(waits, waits)

    assert asyncio.run(notebook())[3].tolist() == score(waits, waits)[3].tolist() == [4, 4]


async def exits(completions):
    return [sys.exit("no") if each == "x" else 0 for each in completions]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [int(each) for each in completions], "line 3. It raised ValueError, at line"),
        (exits, "'exits' failed on rows.jsonl, line 3. It raised SystemExit"),
        (lambda completions: [1 for each in completions if each != "x"], "line 3. Given 5 .* a list of 4"),
        (lambda completions: 1.0, "line 1. Given 5 replies, it returned 1.0"),
        (lambda completions: [1 / (5 - len(completions))] * len(completions), "5 replies from .*1 to .*5"),
        (lambda completions: [0, 0, 0, float("nan"), 0], "gave nan for rows.jsonl, line 4"),
        (lambda completions: completions, "gave '1' for rows.jsonl, line 1"),
        (lambda completions, levels: [], "needs `levels`.* Did you mean 'level'"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(reward, message):
    with pytest.raises(UserError, match=message):
        score(length, reward)


def test_rows_of_any_format_become_trls_inputs():
    tokenizer, asked = tiny_tokenizer(), [{"role": "user", "content": "Q"}]
    ids = tokenizer.encode("QE")
    rows = [
        {"messages": [*asked, {"role": "assistant", "content": "A"}], "level": 1},
        {"prompt": "Q", "completion": "B"},
        {"prompt": asked, "answer": 3},
        {"prompt": asked, "chosen": [{"role": "assistant", "content": "D"}], "rejected": "no"},
        {"input_ids": ids, "labels": [-100, ids[1]]},
        {"prompt": "Q"},
    ]
    reply = SimpleNamespace(text="R", token_ids=tokenizer.encode("R"))
    prompts, completions, completion_ids, columns = reward_inputs(rows, [reply] * 6, tokenizer)
    said = [{"role": "assistant", "content": "R"}]
    assert prompts == [asked, "Q", asked, asked, "Q", "Q"]
    assert completions == [said, "R", said, said, "R", "R"]
    assert completion_ids == [reply.token_ids] * 6
    assert columns["answer"] == ["A", "B", 3, "D", "E", None]
    assert columns["level"] == [1, None, None, None, None, None]
    assert not columns.keys() & {"prompt", "completion"}

    names = {"question": "problem", "answer": "solution"}
    renamed = reward_inputs([{"problem": "Q", "solution": "A"}], [reply], tokenizer, names)
    assert renamed.columns["answer"] == renamed.columns["solution"] == ["A"]
