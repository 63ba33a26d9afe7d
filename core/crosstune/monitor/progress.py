"""Shows a run as it goes: a panel on a terminal or in a notebook, and plain lines anywhere else."""

import contextlib
import importlib
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from crosstune import console
from crosstune.layout.memory import GIB
from crosstune.monitor.events import RunView, StepResult
from crosstune.monitor.scores import described

logger = logging.getLogger(__name__)

_RECENT_STEPS = 50
_CURVE_POINTS = 4096
_NOTEBOOK_SECONDS = 1.0
_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.,:-=*#"


class ProgressDisplay:
    def __init__(
        self, device_memory: Callable[[], int | None] = lambda: None, *, evaluates_first: bool = False
    ) -> None:
        self._device_memory, self._evaluates_first = device_memory, evaluates_first
        self._shown, self._first_step = contextlib.ExitStack(), contextlib.ExitStack()
        self._on_terminal = False
        self._cell: Any = None
        self._cell_drawn = 0.0
        self._recent: deque[StepResult] = deque(maxlen=_RECENT_STEPS)
        self._losses = _Curve()
        self._taken = self._step = self._total = 0
        self._loss = self._pace = self._left = ""

    def on_start(self, run: RunView) -> None:
        self._step, self._total = run.step, run.total_steps
        self._on_terminal = self._shown.enter_context(console.pinned(self))
        if console.in_notebook() and console.shows_notices():
            display = importlib.import_module("IPython.display").display
            self._cell = display(self._bundle(), raw=True, display_id=True)
        if not self._evaluates_first:
            self._await_first_step()

    def on_step(self, run: RunView, result: StepResult) -> None:
        self._first_step.close()
        # The first step includes compiling, so it counts only until there is another.
        if self._taken == 1:
            self._recent.clear()
        self._taken += 1
        self._recent.append(result)
        # A policy's loss stays near 0, however well it learns.
        if math.isfinite(shown := result.metrics.get("reward", result.loss)):
            self._losses.add(shown)
        self._measure(result)
        if self._cell is not None:
            if time.monotonic() - self._cell_drawn >= _NOTEBOOK_SECONDS:
                self._draw_cell()
        elif not self._on_terminal and run.logs(result):
            rates = f"grad_norm {result.grad_norm:.3g}  learning_rate {result.learning_rate:.3g}"
            parts = [f"step {self._step}/{self._total}", self._loss, rates, self._pace, self._left]
            logger.info("%s", "  ".join(filter(None, parts)))

    def on_evaluation(self, run: RunView, metrics: Mapping[str, float]) -> None:
        logger.info("step %d  %s", run.step, "  ".join(described(metrics)))
        if self._evaluates_first and not run.step:
            self._await_first_step()

    def close(self) -> None:
        self._first_step.close()
        self._shown.close()
        if self._cell is not None:
            self._draw_cell()
        elif self._on_terminal and self._taken:
            logger.info("%s", "\n".join(self.lines(Console(stderr=True).width)))

    def lines(self, width: int) -> list[str]:
        fancy = console.encodable(_BLOCKS) == _BLOCKS
        # The bar and the curve stand one above the other, and what follows them needs about 45 columns.
        size = max(8, min(40, width - 48))
        filled = size * self._step // self._total
        bar = ("━" if fancy else "#") * filled + ("·" if fancy else ".") * (size - filled)
        curve = sparkline(self._losses.points, size, _BLOCKS if fancy else _ASCII_BLOCKS)
        lines = [f"{bar}  step {self._step:,}/{self._total:,}  {self._left}"]
        if curve:
            lines.append(f"{curve:<{size}}  {self._loss}  {self._pace}")
        return [line.rstrip() for line in lines]

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines(options.max_width):
            text = Text(line, no_wrap=True, overflow="crop")
            text.highlight_regex(r"^\S+", "cyan")
            yield text

    def _await_first_step(self) -> None:
        self._first_step.enter_context(
            console.activity("Taking the first step, which includes any compiling")
        )

    def _measure(self, result: StepResult) -> None:
        seconds = [each.step_seconds for each in self._recent]
        speed = sum(each.tokens for each in self._recent) / sum(seconds)
        memory = self._device_memory() or _process_memory()
        steps_left = self._total - result.step
        self._step, self._loss = result.step, f"loss {result.loss:.4f}"
        if "reward" in result.metrics:
            self._loss += f"  reward {result.metrics['reward']:.4f}"
        self._pace = f"{speed:,.0f} tokens/s" + (f"  {memory / GIB:.1f} GiB" if memory else "")
        known = steps_left and self._taken > 1
        self._left = f"{console.duration(steps_left * sum(seconds) / len(seconds))} left" if known else ""

    def _bundle(self) -> dict[str, str]:
        return {"text/plain": "\n".join(self.lines(88))}

    def _draw_cell(self) -> None:
        self._cell.update(self._bundle(), raw=True)
        self._cell_drawn = time.monotonic()


class _Curve:
    """The means of ever longer stretches of a series, so that it stays small however long the run is."""

    def __init__(self) -> None:
        self.points: list[float] = []
        self._stretch = 1
        self._pending: list[float] = []

    def add(self, value: float) -> None:
        self._pending.append(value)
        if len(self._pending) == self._stretch:
            self.points.append(sum(self._pending) / self._stretch)
            self._pending = []
        if len(self.points) == _CURVE_POINTS:
            self.points = np.reshape(self.points, (-1, 2)).mean(axis=1).tolist()
            self._stretch *= 2


def sparkline(values: Sequence[float], width: int, levels: str = _BLOCKS) -> str:
    if not (values := list(values)):
        return ""
    means = np.array([part.mean() for part in np.array_split(np.array(values), min(width, len(values)))])
    heights = (means - means.min()) / (np.ptp(means) or 1.0) * (len(levels) - 1)
    return "".join(levels[round(height)] for height in heights)


def _process_memory() -> int | None:
    """The most that this process has held, which on a CPU includes the model."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
