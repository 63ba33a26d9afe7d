"""Times a contestant's steps from inside its process, and ends its turns."""

import os
import signal
import time
from collections.abc import Callable
from typing import Any

from jobs import Job, Result

MOST_TURNS = 20
"""A job of many short steps takes several in a turn, so that few of them start with cold caches."""


class Clock:
    """Counts and time, at the end of each step."""

    def __init__(self, job: Job, started: float) -> None:
        self._warm, self._turn = job.warm_steps, -(-job.steps // MOST_TURNS)
        self._each_pass = (job.steps - job.warm_steps) // job.passes
        self._steps: list[tuple[int, int, int, float]] = []
        self._since = started
        self._seconds_ahead = 0.0

    def step(self, tokens: int, computed: int = 0, targets: int = 0) -> None:
        self._steps.append((tokens, computed, targets, time.time() - self._since))
        if len(self._steps) % self._turn == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        self._since = time.time()

    def watch(self, owner: Any, name: str) -> None:
        """Count the time of a method that works ahead for all the steps, as a reference pass does."""
        method = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.time()
            try:
                return method(*args, **kwargs)
            finally:
                self._seconds_ahead += time.time() - start

        setattr(owner, name, timed)

    def callback(self, tokens_so_far: Callable[[], int]) -> Any:
        """For transformers' Trainer."""
        import torch
        import transformers

        clock = self

        class Watch(transformers.TrainerCallback):
            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                clock.step(tokens_so_far() - clock._tokens())

        return Watch()

    def result(self, accuracy: float | None = None) -> Result:
        """That of the first timed pass, with those of all as `passes`."""
        passes = [self._timed(start) for start in range(self._warm, len(self._steps), self._each_pass)]
        return passes[0] | {"passes": passes, "first_step": self._steps[0][3], "accuracy": accuracy}

    def _timed(self, start: int) -> Result:
        """The work done ahead counts whole, as each pass uses every row."""
        steps = self._steps[start : start + self._each_pass]
        tokens, computed, targets, seconds = map(sum, zip(*steps, strict=True))
        seconds += self._seconds_ahead
        counts = {"tokens": tokens, "computed": computed, "targets": targets}
        return counts | {"seconds": seconds, "speed": tokens / seconds}

    def _tokens(self) -> int:
        return sum(step[0] for step in self._steps)
