"""A run-event hook. As a registered callback, it acts only in a run that names it."""

import time

import attrs

from crosstune import Run, StepResult, UserError


@attrs.define
class TimeBudget:
    """Stops, with a checkpoint, when one more step would overrun. `resume` continues with a new budget.

    The clock starts before the model loads. Leave time for the checkpoint and the output to be written.
    """

    minutes: float
    _began: float = attrs.field(init=False, factory=lambda: time.monotonic())

    def __attrs_post_init__(self) -> None:
        if self.minutes <= 0:
            raise UserError(f"The time budget's `minutes` must be above 0, not {self.minutes}.")

    def on_step(self, run: Run, result: StepResult) -> None:
        spent = time.monotonic() - self._began
        if result.step < run.total_steps and spent + result.step_seconds > 60 * self.minutes:
            run.stop(f"the time budget of {self.minutes:g} minutes is spent")
