"""Shows a run as it goes: a bar on a terminal, plain lines anywhere else."""

import logging
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from crosstune.run.state import Run, StepResult

logger = logging.getLogger(__name__)


class ProgressDisplay:
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        live = console.is_terminal and not console.is_jupyter
        self._bar = (
            Progress(*columns, console=console, speed_estimate_period=600, redirect_stdout=False)
            if live
            else None
        )

    def on_start(self, run: Run) -> None:
        if self._bar:
            self._bar.add_task("starting", total=run.total_steps, completed=run.step)
            self._bar.start()

    def on_step(self, run: Run, result: StepResult) -> None:
        text = f"loss {result.loss:.4f}  {result.tokens / result.step_seconds:,.0f} tokens/s"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=result.step, description=text)
        elif run.logs(result):
            logger.info(
                "step %d/%d  %s  grad_norm %.3g  learning_rate %.3g",
                *(result.step, run.total_steps, text, result.grad_norm, result.learning_rate),
            )

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        logger.info(
            "step %d  %s", run.step, "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        )

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
