"""The hooks a plugin may implement. An implementation takes only the arguments it wants."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from crosstune.registry import Registry
    from crosstune.run.state import Run, StepResult

hookspec = pluggy.HookspecMarker("crosstune")
hookimpl = pluggy.HookimplMarker("crosstune")


@hookspec
def register(registry: "type[Registry]") -> None:
    """Add entries to the registry. Called once, when the plugin is loaded."""


@hookspec
def on_start(run: "Run") -> None:
    """The model is loaded and the first step is next. On a resume, `run.step` is not 0."""


@hookspec
def on_step(run: "Run", result: "StepResult") -> None:
    """A step has updated the weights."""


@hookspec
def on_evaluation(run: "Run", metrics: Mapping[str, float]) -> None:
    """The evaluation data has been scored."""


@hookspec
def on_checkpoint(run: "Run", path: Path | str) -> None:
    """A checkpoint is whole, in a folder or at a URL."""


@hookspec
def on_end(run: "Run") -> None:
    """Training is over, or was stopped, and its output is written."""
