"""The conformance check for a trainer."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from crosstune.backend.choice import choose_backend, installed_backends
from crosstune.config.values import convert
from crosstune.registry import plugins
from crosstune.testing.bench import STEPS, TOLERANCE, Bench, require, require_agreement
from crosstune.testing.comparison import trials
from crosstune.testing.tiny import tiny_model, tiny_rows
from crosstune.trainers.base import Trainer
from crosstune.trainers.online import OnlineTrainer


def check_trainer(
    trainer: str | type[Trainer],
    rows: Sequence[Mapping[str, Any]] | None = None,
    *,
    backends: Sequence[str] | None = None,
    tolerance: float = TOLERANCE,
    **config: Any,
) -> None:
    """Train on a tiny model, and raise `AssertionError` unless the trainer keeps crosstune's promises.

    The backends agree, the layout doesn't matter, a `linear_loss` is linear, the loss falls, and a resume
    is exact. Every step takes all of `rows`, which are by default four short chats. Keywords are config keys.
    An online trainer's loss need not fall.
    """
    plugins.load_named(convert("plugins", config.get("plugins", ()), tuple[str, ...]))
    rows = tiny_rows(4) if rows is None else list(rows)
    require(len(rows) > 1, "One row has only one layout. Give `check_trainer` a few.")
    names = [choose_backend(name) for name in backends or installed_backends() or ["auto"]]
    with tempfile.TemporaryDirectory() as folder:
        defaults = {"model": tiny_model(Path(folder, "model")), "dataset": rows, "batch_size": len(rows)}
        bench = Bench(trainer, defaults | config, Path(folder))
        done = list(trials(bench.make, names, STEPS))
        require_agreement(done, tolerance)
        losses = [step.loss for step in done[0].steps]
        if isinstance(bench.make({"backend": names[0]}), OnlineTrainer):
            require(any(step.grad_norm for step in done[0].steps), "No step has a gradient to compare.")
        else:
            require(losses[-1] < losses[0], f"The loss does not fall over steps on the same rows: {losses}.")
        for backend in names:
            bench.require_exact_resume(backend)
