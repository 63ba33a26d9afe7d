"""What a script or a callback reads as `state` and `args`, under transformers' names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from crosstune.compat.rules import Renamed
from crosstune.compat.table import TRANSFORMERS, TRL
from crosstune.errors import UserError


@attrs.define(kw_only=True, slots=False)
class State:
    """Those fields of transformers' `TrainerState` that a run here has values for."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    logging_steps: int | None = None
    eval_steps: int | None = None
    save_steps: int | None = None
    log_history: list[dict[str, Any]] = attrs.field(factory=list, repr=False)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True

    def to_json(self) -> str:
        return json.dumps(attrs.asdict(self), indent=2, default=float) + "\n"

    def save_to_json(self, json_path: str | Path) -> None:
        Path(json_path).write_text(self.to_json(), encoding="utf-8")


class Arguments:
    """A config's keys, and the keys of transformers that follow from them."""

    def __init__(self, config: Any, known: Mapping[str, Any]) -> None:
        """`known` has what only a run can tell."""
        ours = attrs.asdict(config, recurse=False)
        renamed = {
            key: ours[rule.to]
            for key, rule in (TRANSFORMERS | TRL).items()
            if isinstance(rule, Renamed) and rule.values is None and rule.to in ours
        }
        derived = {
            "eval_strategy": _strategy(config.eval_steps),
            "save_strategy": _strategy(config.save_steps),
            "logging_strategy": "steps",
            "bf16": config.precision == "bf16",
            "fp16": config.precision == "fp16",
        }
        vars(self).update(renamed | derived | ours | {"max_steps": config.max_steps or -1, **known})

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`args` has no `{name}` here. `trainer.config` has crosstune's keys.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise UserError(
            f"`args.{name}` can't be assigned, since a config never changes. Give it to the config; between "
            f"runs, `trainer.arguments = attrs.evolve(trainer.arguments, {name}=...)` makes a new one."
        )


def _strategy(cadence: Any) -> str:
    return "epoch" if cadence == "epoch" else "steps" if cadence else "no"
