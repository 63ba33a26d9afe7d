"""What a run's events carry, and how they reach its hooks, in a fixed order."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import pluggy

from crosstune.errors import UserError, did_you_mean
from crosstune.registry import hooks

EVENTS = [name for name in vars(hooks) if name.startswith("on_")]


@attrs.frozen(kw_only=True)
class StepResult:
    step: int
    """Counts from 1."""
    epoch: int
    """Counts from 0."""
    ends_epoch: bool
    loss: float
    """Before this step's update."""
    grad_norm: float
    """Before clipping."""
    learning_rate: float
    tokens: int
    """In the step's sequences, however they were laid out."""
    target_tokens: int
    computed_tokens: int
    """Run through the model, padding included."""
    step_seconds: float
    """Since the last step ended, waiting for data included, hooks left out."""
    metrics: Mapping[str, float]
    """The trainer's own."""
    position: Mapping[str, Any] = attrs.field(repr=False)
    """Where the data continues. What it holds may change between releases."""
    completions: Sequence[Mapping[str, Any]] = attrs.field(default=(), repr=False)
    """Its lines of `completions.jsonl`."""

    def record(self) -> dict[str, Any]:
        """The step's line in `metrics.jsonl`."""
        apart = ("ends_epoch", "metrics", "position", "completions")
        own = attrs.asdict(self, filter=lambda field, _: field.name not in apart)
        return own | {name: value for name, value in self.metrics.items() if name not in own}


class RunView(Protocol):
    """What a monitor reads of a `crosstune.Run`."""

    total_steps: int
    step: int
    signal: int | None
    settings: Mapping[str, Any]

    @property
    def config(self) -> Any: ...

    def logs(self, result: StepResult) -> bool: ...


@attrs.frozen
class Listeners:
    recorders: Sequence[Any]
    """They hear each event first, but an evaluation last, with the metrics that hooks have added."""
    hooks: Sequence[Any]


class _Manager(pluggy.PluginManager):
    """A module marks its hooks with `@hookimpl`. For a callback object, the method's name is enough."""

    def parse_hookimpl_opts(self, plugin: Any, name: str) -> Any:
        if inspect.ismodule(plugin) or name not in EVENTS:
            return super().parse_hookimpl_opts(plugin, name) if name in EVENTS else None
        return super().parse_hookimpl_opts(plugin, name) or {}


def event_relay(listeners: Iterable[Any]) -> pluggy.HookRelay:
    """`relay.on_step(run=..., result=...)` calls the listeners in the order given."""
    manager = _Manager("crosstune")
    manager.add_hookspecs(hooks)
    for listener in reversed(list({id(each): each for each in listeners}.values())):
        try:
            manager.register(listener, name=str(id(listener)))
        except pluggy.PluginValidationError as error:
            raise UserError(
                f"A hook of {listener!r} asks for an argument that it can't have.\n{error}"
            ) from error
    return manager.hook


def check_callback(callback: Any) -> None:
    """A misspelt hook would never be called, and nobody would know."""
    names = [name for name in dir(callback) if name.startswith("on_")]
    if unknown := [name for name in names if name not in EVENTS] or (not names and ["no hook at all"]):
        raise UserError(
            f"The callback {type(callback).__name__} has {unknown[0]}.{did_you_mean(unknown[0], EVENTS)} "
            f"The run events are {', '.join(EVENTS)}."
        )
