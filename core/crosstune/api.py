"""Runs by name, from a config file or a mapping."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from crosstune.backend.choice import choose_backend
from crosstune.compat.implied import announce_trainer, backend_name, trainer_name
from crosstune.compat.layers import overlaid
from crosstune.config.files import read_config, refuse_python_only
from crosstune.config.values import convert
from crosstune.console import show_messages
from crosstune.errors import OverlongError, UserError
from crosstune.registry import Registry, plugins

if TYPE_CHECKING:
    from crosstune.run.learner import Learner
    from crosstune.run.options import TrainerConfig
    from crosstune.run.run import Run
    from crosstune.trainers.base import Trainer

logger = logging.getLogger(__name__)

GivenConfig: TypeAlias = "str | Path | Mapping[str, Any] | TrainerConfig | None"


def train(config: GivenConfig = None, /, **overrides: Any) -> "Run":
    """Train with the trainer that the config names. Keywords are config keys, and beat the config's."""
    return make_trainer(config, overrides).train()


def load(config: GivenConfig = None, /, **overrides: Any) -> "Learner":
    """Load the config's model, for a loop of your own. It needs no dataset, and writes nothing."""
    from crosstune.trainers.base import learner_for

    trainer = make_trainer(config, overrides)
    if trainer.arguments.resume:
        raise UserError("`resume` is for `train`. Remove it; `model` may name a checkpoint, for its weights.")
    learner = learner_for(trainer, feeds=False)
    if hooks := list(learner.plan.recipe.hooks):
        logger.warning(
            "The trainer has `%s`, but a learner sends no run events. Only `train` does.", hooks[0]
        )
    return learner


def evaluate(config: GivenConfig = None, /, **overrides: Any) -> dict[str, float]:
    """Score `model` on `eval_dataset`, or if there is none on `dataset`.

    A run's `run.yaml` scores that run's output. An output or a checkpoint reads rows as it was trained to.
    """
    from crosstune.run import as_trained

    show_messages()
    values = merged(config, overrides)
    in_file = read_config(config) if isinstance(config, str | Path) else {}
    if in_file.get("versions"):  # Only a run writes this key.
        values = overlaid(values | {"model": as_trained.output_of(str(config), values)}, overrides)
    as_trained.check_finished(values.get("model"))
    recorded = as_trained.recorded_settings(values.get("model"))
    as_read = _read_as_trained(values, recorded)
    trainer = make_trainer(None, as_read)

    given = trainer.arguments
    is_base = given.model == in_file.get("model", given.model)
    if recorded and not is_base:
        given = as_trained.already_built(given, keep=overrides)
    if given.eval_dataset is None:
        given = attrs.evolve(given, eval_dataset=given.dataset, dataset=None, streaming=False)
    if isinstance(given.model, str | Path):
        trained = in_file and is_base and as_trained.recorded_settings(given.output_dir)
        hint = f" For the one that this config trained, add `--model {given.output_dir}`." if trained else ""
        logger.info("Scoring the model %s.%s", given.model, hint)
    try:
        return type(trainer)(given).evaluate()
    except OverlongError:
        if "max_length" not in as_read.keys() - values.keys():
            raise
    # The limit came from the run, and its rows were shorter than these.
    logger.info("The run's `max_length` would cut too much of these rows, so the model's own limit is used.")
    return type(trainer)(attrs.evolve(given, max_length=None)).evaluate()


def _read_as_trained(values: dict[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    from crosstune.run import as_trained

    # Other trainers' outputs are ordinary language models, which `sft` can score on any text.
    is_unnamed = "trainer" not in values and trainer_name(values) == "sft"
    if is_unnamed and recorded.get("trainer") in ("lm", "classify", "tag"):
        values = values | {"trainer": recorded["trainer"]}
    keys = as_trained.SFT_KEYS if trainer_name(values) in ("sft", "lm") else as_trained.TARGET_KEYS
    as_trained.warn_of_code_left_out(values, recorded)
    as_trained.tell_of_rewards_left_out(values, recorded)
    data = values.get("dataset") if values.get("eval_dataset") is None else values["eval_dataset"]
    return as_trained.with_recorded(values, recorded, keys, data)


def merged(config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(config, str | Path):
        values = read_config(config)
        refuse_python_only({key: value for key, value in values.items() if key not in overrides})
    else:
        values = attrs.asdict(config, recurse=False) if attrs.has(type(config)) else dict(config or {})
    return overlaid(values, overrides)


def trainer_class(values: Mapping[str, Any], *, needs_backend: bool = True) -> "type[Trainer]":
    """The class that `trainer` names, for the backend that the config will get."""
    from crosstune.trainers.base import Trainer

    plugins.load_named(convert("plugins", values.get("plugins", ()), tuple[str, ...]))
    name = trainer_name(values)
    try:
        backend = choose_backend(backend_name(values), values.get("model"))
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
    announce_trainer(values)
    values["trainer"] = trainer_name(values)
    return found(found.config_class(**values))
