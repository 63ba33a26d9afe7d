"""Calls one reward, plain or async, and says on which rows it went wrong."""

import asyncio
import inspect
import math
import threading
import traceback
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from numbers import Real
from typing import Any

import attrs

from crosstune.data.formats.cells import brief
from crosstune.errors import UserError
from crosstune.rewards.loading import Reward

Outcome = list[Any] | BaseException
"""A value for each reply, or what went wrong."""


class _WrongCount(Exception):
    pass


@attrs.frozen
class RewardCall:
    name: str
    reward: Reward
    lists: Mapping[str, Sequence[Any]]
    """The arguments that have an entry for each reply."""
    extra: Mapping[str, Any]
    places: Sequence[str]

    def start(self) -> Future[Outcome]:
        """A plain reward has finished when this returns, and an async one is running."""
        arguments = {key: list(values) for key, values in self.lists.items()} | dict(self.extra)
        done: Future[Outcome] = Future()
        try:
            result = self.reward(**_accepted(self.reward, arguments))
            if inspect.isawaitable(result):
                return asyncio.run_coroutine_threadsafe(self._awaited(result), _loop())
            done.set_result(self._listed(result))
        except (Exception, SystemExit) as error:
            done.set_result(error)
        return done

    def scores(self, outcome: Outcome) -> list[float]:
        """With NaN for None."""
        if isinstance(outcome, BaseException):
            first, *others = self._narrowed(type(outcome)).places
            where = f"the {len(others) + 1} replies from {first} to {others[-1]}" if others else first
            raise UserError(f"The reward {self.name!r} failed on {where}. {_cause(outcome)}") from outcome
        return [self._number(value, place) for value, place in zip(outcome, self.places, strict=True)]

    async def _awaited(self, result: Awaitable[Any]) -> Outcome:
        try:
            return self._listed(await result)
        except (Exception, SystemExit) as error:
            return error

    def _listed(self, result: Any) -> list[Any]:
        values = list(result) if inspect.isgenerator(result) else _plain(result)
        is_list = isinstance(values, list | tuple)
        if not is_list or len(values) != len(self.places):
            given = f"a list of {len(values)}" if is_list else brief(values)
            raise _WrongCount(
                f"Given {len(self.places)} replies, it returned {given}. It must return a list with a number "
                "or None for each."
            )
        return list(map(_plain, values))

    def _number(self, value: Any, place: str) -> float:
        if value is None:
            return math.nan
        if not isinstance(value, Real) or not math.isfinite(value):
            raise UserError(
                f"The reward {self.name!r} gave {brief(value)} for {place}. It must give a finite number, or "
                "None where it doesn't apply."
            )
        return float(value)

    def _narrowed(self, failure: type[BaseException]) -> "RewardCall":
        """A reward gets all the replies at once, so the culprit is found by halving them."""
        middle = len(self.places) // 2
        for half in (slice(middle), slice(middle, None)) if middle else ():
            lists = {key: values[half] for key, values in self.lists.items()}
            call = attrs.evolve(self, lists=lists, places=self.places[half])
            if type(call.start().result()) is failure:
                return call._narrowed(failure)
        return self


def parameters(reward: Reward) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(reward).parameters.values())
    except ValueError:  # A compiled function may not say.
        return [inspect.Parameter("columns", inspect.Parameter.VAR_KEYWORD)]


def _accepted(reward: Reward, arguments: dict[str, Any]) -> dict[str, Any]:
    """A reward with no `**kwargs` gets only what it names."""
    taken = parameters(reward)
    if any(each.kind is each.VAR_KEYWORD for each in taken):
        return arguments
    return {each.name: arguments[each.name] for each in taken if each.name in arguments}


def _cause(error: BaseException) -> str:
    if isinstance(error, UserError | _WrongCount):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    line = f", at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
    return f"It raised {type(error).__name__}{line}: {error}"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a client stays bound to its first. A notebook's own is busy with us."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="crosstune-rewards", daemon=True).start()
    return loop
