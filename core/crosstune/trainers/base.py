"""The trainer contract: data preparation plus a loss, in neither framework."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import attrs
from numpy.typing import NDArray

from crosstune.backend.objective import Losses, Namespace, Objective, Outputs
from crosstune.compat import peft_models
from crosstune.compat.callbacks import bridged
from crosstune.compat.calls import announce_defaults, takes_trl_calls
from crosstune.compat.overrides import check_overrides
from crosstune.compat.predictions import scorer
from crosstune.config.files import python_only
from crosstune.config.schema import changed
from crosstune.data.examples import Example, Row
from crosstune.data.formats.detect import read_example
from crosstune.errors import UserError
from crosstune.layout.batch import Unit
from crosstune.models.adapter import Lora
from crosstune.models.lora import peft_config_keys
from crosstune.monitor.events import EVENTS
from crosstune.registry import all_entries
from crosstune.registry.entries import Entry
from crosstune.run.devices import Devices, connect, explaining_memory
from crosstune.run.evaluation import evaluate, evaluate_on
from crosstune.run.learner import Learner
from crosstune.run.options import TrainerConfig
from crosstune.run.plan import Plan, make_plan
from crosstune.run.recipe import Recipe
from crosstune.run.rollouts import Online
from crosstune.run.run import Run
from crosstune.run.train import train
from crosstune.storage.checkpoint import Checkpoint
from crosstune.trainers.scripts import ScriptMethods, Tracker

logger = logging.getLogger(__name__)


class Trainer(ScriptMethods):
    """Subclass this, write `transform` and `loss`, and register the class under a name.

    Three more methods are optional. `score_logits(logits, frozen, xp)` maps a chunk of logits [C, V], with
    those of each of `frozen_models`, to a value for each target [C], which `loss` gets as `outputs.scores`.
    `step_statistics(outputs, xp)` gives named values for each unit, in a forward pass before the step's own,
    and `loss` gets their means over the whole step from `outputs.step_mean`.
    `adapt_model(model)` is given the backend's native model, once it is loaded. A trainer may also have
    any of the run-event hooks, such as `on_step`.
    """

    config_class: ClassVar[type[TrainerConfig]] = TrainerConfig
    unit: ClassVar[Unit] = "target"
    """What `loss` gives a value for. The step's loss is their mean."""
    head: ClassVar[str] = "tokens"
    needs_reference: bool = False
    """Whether `loss` reads `outputs.reference_logprobs`."""
    splits_long_text: ClassVar[bool] = False
    """Whether plain text over `max_length` becomes several samples, and is not cut."""

    stratify: str | None = None
    """The example value whose classes each give the same share to a held-out set."""

    @takes_trl_calls
    def __init__(
        self,
        arguments: TrainerConfig | None = None,
        processing_class: Any = None,
        model: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        formatting_func: Callable[[Any], Any] | None = None,
        data_collator: Callable[[Any], Any] | None = None,
        *,
        args: TrainerConfig | None = None,
        callbacks: Iterable[Any] | None = None,
        peft_config: Any = None,
        compute_metrics: Callable[[Any], Mapping[str, float]] | None = None,
    ) -> None:
        check_overrides(type(self))
        if arguments is not None and args is not None:
            raise TypeError("`args` is another name for `arguments`. Pass one.")
        config = args if arguments is None else arguments
        if config is not None and not isinstance(config, self.config_class):
            raise TypeError(
                f"{type(self).__name__} needs crosstune's {self.config_class.__name__} as `arguments`, "
                f"not a {type(config).__module__}.{type(config).__name__}."
            )
        inputs = {
            "tokenizer": processing_class,
            "model": model,
            "dataset": train_dataset,
            "eval_dataset": eval_dataset,
        }
        changes = {key: value for key, value in inputs.items() if value is not None}
        if described := peft_models.lora_source(config, model, peft_config):
            changes |= peft_config_keys(Lora.from_peft(*described), self.config_class)
        if config is None:
            announce_defaults(changes, self.config_class.foreign_keys)
        self.arguments: Any = self.config_class(**changes) if config is None else changed(config, **changes)
        """The config as it was given."""
        self.config: Any = self.arguments
        """The config in force: once a run starts, with every default filled in."""
        self.formatting_func, self.data_collator = formatting_func, data_collator
        self.callbacks = list(callbacks or ())
        self._score_predictions = scorer(compute_metrics, self.head, self.unit)
        self._tracker = Tracker(self._keep)
        self._learner: Learner | None = None

    # What a trainer defines.

    def configure(self, rows: Iterator[Row], model_config: Any) -> TrainerConfig:
        """Return the config with whatever depends on the data filled in. `model_config` may be changed."""
        config: TrainerConfig = self.config
        return config

    def transform(self, row: Row) -> Example | None:
        """What to learn from a row; None leaves it out."""
        return read_example(row)

    def loss(self, outputs: Outputs, xp: Namespace) -> Losses:
        """A value for each unit, alone or with named metrics. It is traced: never branch on a value."""
        raise NotImplementedError(f"{type(self).__name__} must define `loss`.")

    def summarize(self, means: Mapping[str, NDArray[Any]]) -> Mapping[str, Any]:
        """What to log, from the means of the loss and the metrics over a step or an evaluation set."""
        return {name: mean for name, mean in means.items() if mean.ndim == 0}

    def frozen_models(self) -> Mapping[str, str]:
        """Other models whose logits `score_logits` needs: a name for each, and its folder or hub name."""
        return {}

    # What a user calls.

    def train(self, resume_from_checkpoint: bool | str | Path | None = None) -> Run:
        """Train, write `output_dir`, and return the finished run. The argument is the key `resume`."""
        given, loaded = self._next_run(resume_from_checkpoint)
        return train(given, partial(plan_for, self, given=given), loaded, self._tracker)

    def evaluate(self, eval_dataset: Any = None, *, metric_key_prefix: str = "eval") -> dict[str, float]:
        """`eval_loss` and the trainer's metrics, for the model as it is now."""
        if eval_dataset is None and self.arguments.eval_dataset is None:
            raise UserError("There is nothing to evaluate on. Set `eval_dataset`.")
        learner = self._loaded()
        with explaining_memory(self.config):
            if learner.references and not learner.position.step:
                logger.warning("Outside training the reference is the model itself, so the two can't differ.")
                for feed in learner.plan.data.evaluation.values():
                    learner.references.compute(feed, feed.steps(), learner.predict)
            other = self._evaluation_set(eval_dataset)
            metrics = evaluate(learner) if other is None else evaluate_on(learner, other)
        return self._tracker.evaluated(metrics, metric_key_prefix)

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Write the model as it is now, to `output_dir` by default."""
        self._loaded().save(output_dir or self.config.output_dir)

    @property
    def model(self) -> Any:
        """The backend's native model once it is loaded; until then, what was given."""
        return self._learner.model if self._learner else self.config.model

    # What the core calls.

    def registered_name(self) -> str | None:
        """The name under which this class is registered, preferring the one in the config."""
        own = Entry("trainer", "", None, type(self))
        entries = [e for e in all_entries() if e.category == "trainer" and e.is_same(own)]
        names = [entry.name for entry in entries]
        return self.config.trainer if self.config.trainer in names else next(iter(names), None)

    def fingerprint_parts(self) -> list[Any]:
        """What `transform` depends on beside the row, as plain values: its part of the token cache's key.

        A class that overrides `transform` is cached only if it defines this too.
        """
        if type(self).transform is Trainer.transform:
            return []
        usual = ["arguments", "config", "formatting_func", "data_collator", "callbacks"]
        usual += ["_learner", "_tracker", "_score_predictions"]
        state = {name: value for name, value in vars(self).items() if name not in usual}
        return [attrs.asdict(self.config, recurse=False), state]

    def _loaded(self) -> Learner:
        if self._learner and self._learner.updating:
            raise UserError("The last run ended in the middle of an update. Use one of its checkpoints.")
        return self._learner or self._keep(learner_for(self))

    def _online(self) -> Online | None:
        return None


def plan_for(
    trainer: Trainer,
    devices: Devices | None,
    resumed: Checkpoint | None = None,
    *,
    feeds: bool = True,
    given: TrainerConfig | None = None,
) -> Plan:
    """Resolve what the trainer was given. Nothing else sets `trainer.config`, which its methods read."""

    def configure(
        config: TrainerConfig, rows: Iterator[Row], model_config: Any
    ) -> tuple[TrainerConfig, Recipe]:
        trainer.config = config
        trainer.config = trainer.configure(rows, model_config)
        return trainer.config, _recipe(trainer)

    given = given or trainer.arguments
    name = trainer.registered_name() or given.trainer
    given = changed(given, trainer=name, model=peft_models.base_model(given.model))
    plan = make_plan(given, trainer.head, configure, devices, resumed=resumed, feeds=feeds)
    trainer.config = plan.config
    return plan


def learner_for(trainer: Trainer, *, feeds: bool = True) -> Learner:
    """The trainer's model, loaded and not yet trained."""
    devices = connect(trainer.arguments)
    plan = plan_for(trainer, devices, feeds=feeds)
    plan.data.log_reports()
    return Learner(plan, devices)


def _recipe(trainer: Trainer) -> Recipe:
    unnamed = {"formatting_func": trainer.formatting_func, "data_collator": trainer.data_collator}
    unnamed["trainer"] = None if trainer.registered_name() else type(trainer)
    return Recipe(
        transform=trainer.transform,
        formatting_func=trainer.formatting_func,
        data_collator=trainer.data_collator,
        splits_long_text=trainer.splits_long_text,
        stratify=trainer.stratify,
        online=trainer._online(),
        unit=trainer.unit,
        objective=Objective(
            loss=trainer.loss,
            score_logits=getattr(trainer, "score_logits", None),
            step_statistics=getattr(trainer, "step_statistics", None),
        ),
        needs_reference=trainer.needs_reference,
        frozen_models=trainer.frozen_models(),
        adapt_model=getattr(trainer, "adapt_model", None),
        summarize=trainer.summarize,
        score_predictions=trainer._score_predictions,
        hooks={name: getattr(trainer, name) for name in EVENTS if hasattr(trainer, name)},
        callbacks=bridged(trainer.callbacks, trainer._tracker),
        python_only={key: python_only(value) for key, value in unnamed.items() if value is not None},
    )
