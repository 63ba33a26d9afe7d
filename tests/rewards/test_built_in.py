"""The built-in rewards, as a config names them."""

import math

import pytest

from crosstune import Registry, UserError
from crosstune.rewards import Rewards


def score(reward, reply, answer=None, **columns):
    """The same for a plain completion and for a chat's."""
    completions = [reply, [{"role": "assistant", "content": reply}]]
    columns = {name: [value] * 2 for name, value in {"answer": answer, **columns}.items()}
    plain, chat = Rewards([reward]).score(["?"] * 2, completions, [[], []], columns, ["a", "b"])[:, 0]
    assert plain == chat or (math.isnan(plain) and math.isnan(chat))
    return None if math.isnan(plain) else plain


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("She has 6 * 7 = 42 eggs.", "6 * 7 = <<6*7=42>>42\n#### 42", 1),
        ("#### 42\nThat took 3 steps.", 42, 1),
        ("#### 1. Add them\nThat gives 12.", "12", 1),
        ("#### 12. Add them\nThat gives 7.", "7", 1),
        ("So $\\boxed{1{,}250}$ in 2 days.", "1250", 1),
        ("\\boxed{x_1 = -\\frac{1}{2}}", "-0.5", 1),
        ("\\boxed{\\text{5 m}^2}", "5", 1),
        ("It is \\boxed{12", "12", 0),
        ("It costs $1,234,567.50.", "1234567.5", 1),
        ("She lost -$5", "−5", 1),
        ("It is -5", "5", 0),
        ("Pages 10-15", "15", 1),
        ("1,2,3", "3", 1),
        ("About .5", 0.5, 1),
        ("0.00001", 1e-05, 1),
        ("Well...5", "5", 1),
        ("答案是-3。", "-3", 1),
        ("420", "42", 0),
        ("1/0", "1", 0),
        ("<think>It is 42", "42", 0),
        ("No idea.", "0", 0),
        ("0", 0, 1),
        ("9" * 5000, "9", 0),
        ("42", "unknown", None),
        ("42", None, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_number(reply, answer, expected):
    assert score("final_number", reply, answer) == expected


def test_exact_match():
    assert score("exact_match", "<think>Lyon?</think>\n Paris\n", "Paris") == 1
    assert score("exact_match", "paris", "Paris") == score("exact_match", "Paris.", "Paris") == 0
    assert score({"name": "exact_match", "ignore_case": True}, "paris", ["Lutetia", "Paris"]) == 1
    assert score({"name": "exact_match", "column": "city"}, "7", "Paris", city=7) == 1
    assert score("exact_match", "", "") is None


def test_regex_sees_the_reasoning():
    reward = {"name": "regex", "pattern": r"^<think>.+</think>\d+$"}
    assert [score(reward, reply) for reply in ("<think>a\nb</think>4", "4")] == [1, 0]
    with pytest.raises(UserError, match="not a regular expression"):
        Rewards([{"name": "regex", "pattern": "("}])


def test_valid_json():
    assert [score("valid_json", reply) for reply in (' {"a": [1]}\n', "<think>x</think>[]")] == [1, 1]
    broken = ("", "42", '{"a": NaN}', "{'a': 1}", '{"a": 1} Done', "```json\n{}\n```", "[" * 100_000)
    assert not any(score("valid_json", reply) for reply in broken)


def test_math():
    pytest.importorskip("math_verify")
    assert score("math", "So $\\boxed{\\sqrt{8}}$.", "2\\sqrt{2}") == 1
    assert score("math", "So $\\boxed{2}$.", "2\\sqrt{2}") == 0
    assert score("math", "It is 0.5", "Half of 1 is left, so $\\boxed{\\frac12}$.") == 1
    assert score("math", "It is 18.", "She sells 9 * 2 = 18\n#### 18") == 1


def test_math_names_its_extra(monkeypatch):
    monkeypatch.setattr("crosstune.rewards.maths.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"\[math\]"):
        Rewards(["math"])


@pytest.mark.parametrize(
    ("reward", "columns", "message"),
    [
        ("exact_match", {"answers": ["a"]}, "which the rows lack. Did you mean 'answers'"),
        ("final_number", {"answer": ["a", None]}, "no answer in any row"),
        ("tool_call_match", {"answer": ["It rains."]}, "end these chats at the call"),
    ],
)
def test_rows_that_would_give_no_score_are_refused(reward, columns, message):
    with pytest.raises(UserError, match=message):
        Rewards([reward]).check(columns)


def test_a_plugins_reward_of_the_same_name_is_used():
    Registry.do_register("reward", lambda completions: [7] * len(completions), "exact_match")
    try:
        assert score("exact_match", "a", "a") == 7
    finally:
        Registry.unregister("reward", "exact_match")
