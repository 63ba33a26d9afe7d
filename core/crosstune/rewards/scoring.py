"""The rewards that a config names, scored together."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstune.data.examples import Row
from crosstune.data.formats.rows import RowView
from crosstune.errors import RowError, UserError, did_you_mean
from crosstune.rewards.calling import RewardCall, parameters
from crosstune.rewards.comparison import Comparison
from crosstune.rewards.loading import Reward, load_reward
from crosstune.rewards.questions import by_column, question_about

_ROWS_OF_A_FORM = 1000
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


class Rewards:
    """Each of `funcs` is a registered name, `{name: ..., option: value}`, `file.py:function`,
    `module:function` or a function. `key` is the config key that held them, for messages.
    """

    def __init__(self, funcs: Any, key: str = "reward_funcs") -> None:
        self._key = key
        self._rewards: dict[str, Reward] = {}
        for spec in funcs if isinstance(funcs, list | tuple) else [funcs]:
            try:
                name, reward = load_reward(spec)
            except UserError as error:
                raise type(error)(f"`{key}`: {error}") from error
            choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
            self._rewards[next(each for each in choices if each not in self._rewards)] = reward

    @property
    def names(self) -> list[str]:
        """In order. A second reward of one name is `name_2`."""
        return list(self._rewards)

    def check(self, columns: Mapping[str, Sequence[Any]], extra: Iterable[str] = ()) -> None:
        """Refuse a reward that a dataset with these columns can't serve. No reward is called.

        `extra` names the keywords that `score` will be given.
        """
        self._check_arguments([*columns, *extra])
        for name, reward in self._rewards.items():
            if isinstance(reward, Comparison) and (fault := reward.fault_in(columns)):
                raise UserError(f"`{self._key}`: The reward {name!r} can't score these rows. {fault}")

    def check_rows(self, rows: Iterable[Row], extra: Iterable[str] = ()) -> list[str]:
        """`check` the columns of a dataset's rows, if it has any, and give their names."""
        seen, questions = Counter[frozenset[str]](), []
        for row in rows:
            viewed = row if isinstance(row, RowView) else RowView(row, {})
            seen[form := frozenset(viewed.filled())] += 1
            if seen[form] <= _ROWS_OF_A_FORM:
                with suppress(RowError):  # It is reported, with its place, when it is tokenised.
                    questions.append(question_about("", viewed, None))
        columns = by_column(questions)
        if questions:
            self.check(columns, extra)
        return list(columns)

    def score(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        columns: Mapping[str, Sequence[Any]],
        places: Sequence[str],
        **extra: Any,
    ) -> NDArray[np.float64]:
        """[replies, rewards], with NaN where a reward gave None. Async rewards run at the same time.

        Each argument has an entry for each reply, but `extra`, which rewards get as it is. `places` name
        the rows. Only a reward that fails is called again, on fewer replies, to find the row.
        """
        scores = np.empty((len(places), len(self._rewards)))
        if not len(places):
            return scores
        self._check_arguments([*columns, *extra])
        lists = {**columns, "prompts": prompts, "completions": completions, "completion_ids": completion_ids}
        calls = [RewardCall(name, reward, lists, extra, places) for name, reward in self._rewards.items()]
        with ExitStack() as unfinished:
            started = []
            for call in calls:
                started.append(call.start())
                unfinished.callback(started[-1].cancel)
            for index, call in enumerate(calls):
                scores[:, index] = call.scores(started[index].result())
        return scores

    def _check_arguments(self, offered: Sequence[str]) -> None:
        given = [*_ALWAYS_GIVEN, *offered]
        for name, reward in self._rewards.items():
            for each in parameters(reward):
                is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
                if is_named and each.default is each.empty and each.name not in given:
                    raise UserError(
                        f"`{self._key}`: The reward {name!r} needs `{each.name}`, which is no column of the "
                        f"rows.{did_you_mean(each.name, given)} It can have: {', '.join(given)}."
                    )
