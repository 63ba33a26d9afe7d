"""Compares the replies of a run's first evaluation with those of its last."""

from collections import defaultdict
from collections.abc import Sequence

import attrs

from crosstune.monitor.replies import ScoredReply
from crosstune.monitor.scores import Estimate, estimate

MOST_SHOWN = 8

History = tuple[ScoredReply, ...]
"""One row's first and last replies, or its only one."""


@attrs.frozen
class Score:
    reward: str
    rows: int
    before: str
    after: str
    change: str


@attrs.frozen
class Group:
    title: str
    rows: int
    shown: list[History]


@attrs.frozen
class GradedSet:
    name: str
    steps: list[int]
    rows: int
    scores: list[Score]
    groups: list[Group]


def before_and_after(replies: Sequence[ScoredReply]) -> list[GradedSet]:
    sets: dict[str, dict[int, list[ScoredReply]]] = defaultdict(lambda: defaultdict(list))
    for reply in replies:
        sets[reply.set][reply.step].append(reply)
    return [_graded(name, by_step) for name, by_step in sets.items()]


def _graded(name: str, by_step: dict[int, list[ScoredReply]]) -> GradedSet:
    # A resumed run may have other rows, and only replies to the same ones can be compared.
    prompts = {step: [reply.prompt for reply in replies] for step, replies in by_step.items()}
    last = max(by_step)
    steps = sorted({min(step for step in by_step if prompts[step] == prompts[last]), last})
    rows = list(zip(*(by_step[step] for step in steps), strict=True))
    scores = [_score(reward, rows) for reward in rows[0][-1].rewards]
    return GradedSet(name, steps, len(rows), scores, _groups(rows))


def _score(reward: str, rows: list[History]) -> Score:
    *before, after = (estimate(each.rewards.get(reward) for each in step) for step in zip(*rows, strict=True))
    if not before and not rows[0][0].step:
        return Score(reward, after.count, _text(after), "", "")
    if not before:
        return Score(reward, after.count, "", _text(after), "")
    change = estimate(_change(reward, row) for row in rows)
    return Score(reward, after.count, _text(before[0]), _text(after), _text(change, "+"))


def _change(reward: str, row: History) -> float | None:
    before, after = row[0].rewards.get(reward), row[-1].rewards.get(reward)
    return None if before is None or after is None else after - before


def _groups(rows: list[History]) -> list[Group]:
    """By the sum of a row's rewards. The unchanged come lowest first, as those are what is left to mend."""
    if len(rows[0]) == 1:
        found = {"Lowest scores": sorted(rows, key=_total)}
    else:
        gains = [(sum(_change(reward, row) or 0 for reward in row[-1].rewards), row) for row in rows]
        found = {
            "Better": [row for gain, row in gains if gain > 0],
            "Worse": [row for gain, row in gains if gain < 0],
            "The same, lowest scores first": sorted((row for gain, row in gains if not gain), key=_total),
        }
    return [Group(title, len(own), own[:MOST_SHOWN]) for title, own in found.items() if own]


def _total(row: History) -> float:
    return sum(value or 0 for value in row[-1].rewards.values())


def _text(score: Estimate, sign: str = "") -> str:
    if not score.count:
        return ""
    return f"{score.mean:{sign}.3f}" + ("" if score.error is None else f" ± {score.error:.3f}")
