"""Answers rollouts between their turns, in threads, so that a slow answer holds up no other rollout."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from crosstune.sampling.rollout import Reply, Rollout

THREADS = 256

Respond = Callable[[int, int, Reply], Sequence[int] | None]
"""(the prompt's index, the rollout's, its latest turn) -> the ids that follow, or None to end it."""


class Responses:
    def __init__(self, respond: Respond, on_main: Callable[[Callable[[], Any]], Any]) -> None:
        """`on_main` runs a function on one process, and gives all of them its result."""
        self._respond, self._on_main = respond, on_main
        self._threads = ThreadPoolExecutor(THREADS, "crosstune-respond")
        self._futures: dict[Rollout, Future[Sequence[int] | None]] = {}

    def deliver(self, waiting: Sequence[Rollout], *, block: bool) -> list[Rollout]:
        """Ask about those that are new. Give the rollouts that now have their response."""
        ready = self._on_main(lambda: self._ready(waiting, block))
        for place, ids in ready:
            waiting[place].respond(ids)
        return [waiting[place] for place, _ in ready]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _ready(self, waiting: Sequence[Rollout], block: bool) -> list[tuple[int, Sequence[int] | None]]:
        futures = self._futures
        for each in waiting:
            if each not in futures:
                futures[each] = self._threads.submit(self._respond, each.index, each.number, each.turns[-1])
        if block:
            wait([futures[each] for each in waiting], return_when=FIRST_COMPLETED)
        return [(i, futures.pop(each).result()) for i, each in enumerate(waiting) if futures[each].done()]
