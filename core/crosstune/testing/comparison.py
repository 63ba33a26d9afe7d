"""Runs a few steps of one config on each backend and layout. `verify` and the checks all compare these."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from crosstune.errors import UserError
from crosstune.monitor.events import StepResult, event_relay
from crosstune.run.devices import connect, explaining_memory
from crosstune.run.learner import Learner
from crosstune.run.loop import train_steps
from crosstune.run.run import Run
from crosstune.run.train import score_references
from crosstune.trainers.base import Trainer, plan_for
from crosstune.trainers.online import OnlineTrainer

MakeTrainer = Callable[[Mapping[str, Any]], Trainer]
"""Builds a new trainer, with these config keys changed."""

ALONE, PACKED, SHARED, GENERAL = "one sample at a time", "packed", "shared prefixes", "without linear_loss"
LAYOUTS: dict[str, dict[str, Any]] = {
    ALONE: {"micro_batch_tokens": 1, "share_prefixes": False},
    PACKED: {"share_prefixes": False},
    SHARED: {"share_prefixes": True},
    # Every backend believes a wrong declaration, so only a run without it can show one up.
    GENERAL: {"share_prefixes": False},
}
REPEATABLE = {"precision": "fp32", "disable_dropout": True}


@attrs.frozen
class Trial:
    """What one backend and layout gave: its steps, or the error that ended it."""

    backend: str
    layout: str
    steps: Sequence[StepResult] = ()
    error: Exception | None = None
    loss_scale: float = 0.0
    """An online loss is a sum of terms of this size that may cancel, so its own size says nothing."""

    @property
    def name(self) -> str:
        return f"{self.backend} ({self.layout})"

    @property
    def inapplicable(self) -> bool:
        """Sharing was refused, so no real run of this config would share."""
        return self.layout == SHARED and isinstance(self.error, UserError) and "share_prefixes" in self.reason

    @property
    def reason(self) -> str:
        kind = "" if isinstance(self.error, UserError) else f"{type(self.error).__name__}: "
        return kind + str(self.error).strip().partition("\n")[0]

    def gaps(self, baseline: "Trial") -> tuple[float, float]:
        """How far its losses, and its gradient norms, are from those of `baseline`."""
        losses = [[self.loss_scale, *(step.loss for step in each.steps)] for each in (self, baseline)]
        loss = gap(*losses)
        norm = gap([step.grad_norm for step in self.steps], [step.grad_norm for step in baseline.steps])
        return loss, norm

    def agrees(self, baseline: "Trial", tolerance: float) -> bool:
        return all(each <= tolerance for each in self.gaps(baseline))


def gap(found: Any, expected: Any) -> float:
    """The largest difference over the largest magnitude."""
    if np.shape(found) != np.shape(expected):
        return np.inf
    difference = np.abs(np.subtract(found, expected)).max(initial=0)
    return float(difference / np.abs([found, expected]).max()) if difference else 0.0


def trials(make: MakeTrainer, backends: Sequence[str], steps: int) -> Iterator[Trial]:
    """Each backend's layouts in turn, the plainest first. A backend that fails at that one gets no more."""
    checked = set()
    for backend in backends:
        yield (first := trial(make, backend, ALONE, steps))
        if first.error:
            continue
        yield from (trial(make, backend, layout, steps) for layout in (PACKED, SHARED))
        loss = type(make({"backend": backend})).loss
        if getattr(loss, "is_linear", False) and loss not in checked:
            checked.add(loss)
            yield trial(make, backend, GENERAL, steps)


def trial(make: MakeTrainer, backend: str, layout: str, steps: int) -> Trial:
    """Train for `steps`, writing nothing and calling no hooks but the trainer's own."""
    # With a warm-up, the first updates would be too small to tell anything.
    changes = {"backend": backend, "max_steps": steps, "warmup_steps": 0, "eval_dataset": None}
    gc.collect()  # The model of the trial before may not fit beside this one's.
    try:
        trainer = make(REPEATABLE | changes | LAYOUTS[layout])
        scale = 1.0 if isinstance(trainer, OnlineTrainer) else 0.0
        return Trial(backend, layout, _train(trainer, layout), loss_scale=scale)
    except Exception as error:  # A loss that suits one framework only may raise anything on another.
        return Trial(backend, layout, error=error)


def _train(trainer: Trainer, layout: str) -> list[StepResult]:
    if layout == GENERAL:
        trainer.loss = functools.partial(trainer.loss)  # type: ignore[method-assign]
    devices, results = connect(trainer.arguments), []
    learner = Learner(plan_for(trainer, devices), devices)
    with explaining_memory(learner.config):
        score_references(learner)
        run = Run(learner=learner, total_steps=learner.plan.total_steps or 0, events=event_relay([trainer]))
        run.events.on_start(run=run)
        with contextlib.closing(train_steps(learner)) as steps:
            for result in steps:
                run.step, run.loss = result.step, result.loss
                run.events.on_step(run=run, result=result)
                results.append(result)
    return results
