"""Runs by name, from a config file or a mapping."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from crosstune import plugins
from crosstune.backends import choose_backend
from crosstune.config.aliases import ALIASES
from crosstune.config.files import read_config, refuse_python_only
from crosstune.config.values import convert
from crosstune.errors import UserError
from crosstune.registry import Registry

if TYPE_CHECKING:
    from crosstune.run.options import TrainerConfig
    from crosstune.run.state import Run
    from crosstune.trainers.base import Trainer


def train(
    config: "str | Path | Mapping[str, Any] | TrainerConfig | None" = None, /, **overrides: Any
) -> "Run":
    """Train with the trainer that the config names. Keywords are config keys, and beat the config's."""
    return make_trainer(config, overrides).train()


def evaluate(
    config: "str | Path | Mapping[str, Any] | TrainerConfig | None" = None, /, **overrides: Any
) -> dict[str, float]:
    """Score `model` on `eval_dataset`, or if there is none on `dataset`."""
    values = merged(config, overrides)
    if values.get("eval_dataset") is None:
        values |= {"eval_dataset": values.get("dataset"), "dataset": None, "streaming": False}
    return make_trainer(None, values).evaluate()


def merged(config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(config, str | Path):
        values = read_config(config)
        refuse_python_only({key: value for key, value in values.items() if key not in overrides})
    else:
        values = attrs.asdict(config, recurse=False) if attrs.has(type(config)) else dict(config or {})
    return {key: value for key, value in values.items() if not _superseded(key, overrides)} | dict(overrides)


def trainer_class(values: Mapping[str, Any], *, needs_backend: bool = True) -> "type[Trainer]":
    """The class that `trainer` names, for the backend that the config will get."""
    from crosstune.trainers.base import Trainer

    plugins.load_named(convert("plugins", values.get("plugins", ()), tuple[str, ...]))
    name = convert("trainer", values.get("trainer", "sft"), str)
    try:
        backend = choose_backend(convert("backend", values.get("backend", "auto"), str), values.get("model"))
    except UserError:
        if needs_backend:
            raise
        backend = None
    found = Registry.get_or_raise("trainer", name, backend=backend)
    if not (isinstance(found, type) and issubclass(found, Trainer)):
        raise UserError(f"The trainer {name!r} is {found!r}, which is not a subclass of crosstune.Trainer.")
    return found


def make_trainer(config: Any, overrides: Mapping[str, Any], *, needs_backend: bool = True) -> "Trainer":
    values = merged(config, overrides)
    found = trainer_class(values, needs_backend=needs_backend)
    return found(found.config_class(**values))


def _superseded(key: str, overrides: Mapping[str, Any]) -> bool:
    """Whether an override gives the same setting under another name."""
    return ALIASES.get(key, key) in {ALIASES.get(name, name) for name in overrides}
