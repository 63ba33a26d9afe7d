"""A run, as its hooks and its caller see it."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from crosstune.monitor.events import StepResult
from crosstune.run.evaluation import Best
from crosstune.run.learner import Learner
from crosstune.run.options import TrainerConfig


@attrs.define(kw_only=True, eq=False)
class Run:
    """A run in progress. With several processes, hooks are called on all of them."""

    _learner: Learner = attrs.field(repr=False)
    total_steps: int
    settings: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    """The resolved config as JSON, as `run.yaml` has it."""
    step: int = 0
    """Steps done, those before a resume included."""
    loss: float | None = None
    """The latest step's loss."""
    evaluation: Mapping[str, float] = attrs.field(factory=dict)
    """The metrics of the latest evaluation."""
    stop_reason: str | None = None
    signal: int | None = None
    """The signal that is ending the run, if one is."""
    events: Any = attrs.field(default=None, repr=False)
    """The run's hooks, for one that sends an event of its own: `run.events.on_evaluation(...)`."""
    metrics: dict[str, float] = attrs.field(factory=dict)
    """Once it has ended: `train_loss`, the mean over the steps that it took, `train_runtime` and speeds."""

    # These three are the core's own, and may change.
    best: Best = attrs.field(factory=Best, repr=False)
    requests: set[Literal["evaluation", "checkpoint"]] = attrs.field(factory=set, repr=False)
    """What hooks want after this step, though it isn't due. Any process may ask."""
    before_step: Callable[[], object] | None = attrs.field(default=None, repr=False)

    @property
    def global_step(self) -> int:
        return self.step

    @property
    def training_loss(self) -> float:
        return self.metrics["train_loss"]

    @property
    def config(self) -> TrainerConfig:
        return self._learner.config

    @property
    def tokenizer(self) -> Any:
        return self._learner.tokenizer

    @property
    def model(self) -> Any:
        """The backend's native model."""
        return self._learner.model

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that logs and writes."""
        return self._learner.cluster.rank == 0

    def logs(self, result: StepResult) -> bool:
        """Whether `logging_steps` asks for this step to be logged. The last always is."""
        return result.step % self.config.logging_steps == 0 or result.step == self.total_steps

    def stop(self, reason: str = "a hook asked for it") -> None:
        """End the run after this step, with a checkpoint and the usual output. Any process may ask."""
        self.stop_reason = self.stop_reason or reason
