"""A whole run: check everything, load the model, ready the folder, and drive the loop."""

import contextlib
import logging
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import attrs

from crosstune.backend.engine import Engine
from crosstune.config.components import build_component, component_name
from crosstune.config.schema import changed, yielded_keys
from crosstune.config.secrets import shareable
from crosstune.console import activity
from crosstune.models.lora import warn_of_untrained_stops
from crosstune.models.weights import Weights
from crosstune.monitor.events import Listeners, check_callback, event_relay
from crosstune.registry import plugins
from crosstune.run import preflight, resume
from crosstune.run.defaults import replica_batch_size
from crosstune.run.devices import Devices, connect, explaining_memory
from crosstune.run.driver import Driver
from crosstune.run.folder import check_inputs_survive, start_folder
from crosstune.run.learner import Learner
from crosstune.run.options import TrainerConfig
from crosstune.run.plan import Plan
from crosstune.run.processes import check_shared, on_main
from crosstune.run.run import Run
from crosstune.run.sampling import base_eos_ids, turn_enders
from crosstune.run.signals import deferred_signals
from crosstune.run.summary import closing_summary
from crosstune.storage.card import create_repository
from crosstune.storage.checkpoint import REFERENCE_STEM, Checkpoint
from crosstune.storage.store import open_store

logger = logging.getLogger(__name__)

MakePlan = Callable[[Devices, Checkpoint | None], Plan]
"""The plan for these devices, and for the checkpoint that is resumed."""


def train(given: TrainerConfig, make_plan: MakePlan, loaded: Learner | None, recorder: Any) -> Run:
    """`loaded` holds the untrained model, if there is one already. `recorder` hears every event."""
    preflight.check_config(given)
    devices, store = connect(given), open_store(given.output_dir)
    cluster = devices.cluster
    with contextlib.ExitStack() as stack:
        on_main(cluster, lambda: stack.enter_context(store.claimed()))
        check_shared(cluster, store)
        checkpoint = stack.enter_context(resume.starting_point(given, store, cluster))

        plan = make_plan(devices, checkpoint)
        preflight.check_plan(plan, store)
        _announce(plan, cluster.description)
        start = resume.starting_manifest(plan, replica_batch_size(given), checkpoint)
        listeners = _listeners(plan, recorder, is_main=cluster.rank == 0)
        check_inputs_survive(store, plan, start.config, checkpoint)
        preflight.check_memory(plan, devices)
        repository = on_main(cluster, lambda: repository_for(plan.config) if given.push_to_hub else None)

        learner = Learner(plan, devices, loaded)
        stack.enter_context(explaining_memory(plan.config))
        _announce_weights(learner.engine)
        if adapter := learner.engine.adapter:
            warn_of_untrained_stops(plan.spec, adapter, turn_enders(plan), base_eos_ids(plan))
        score_references(learner, checkpoint)
        if checkpoint:
            resume.restore(learner, checkpoint, start)
        preflight.check_learner(_as_rehearsed(learner, listeners), store, checkpoint)

        # Nothing is left that could refuse the run, and nothing in `output_dir` has changed yet.
        signals = stack.enter_context(deferred_signals(lambda: learner.updating))
        learner.writer.settings = settings = on_main(
            cluster, lambda: start_folder(store, plan, start, checkpoint)
        )
        run = Run(learner=learner, total_steps=start.total_steps, step=start.step, settings=settings)
        start = attrs.evolve(start, config=shareable(settings))
        Driver(run, learner, store, start, signals, listeners).drive(repository)
    logger.info("%s", closing_summary(run, store.url, plan.spec.head))
    return run


def score_references(learner: Learner, checkpoint: Checkpoint | None = None) -> None:
    """Store the untrained model's log-probabilities of the samples that the plan reaches, if needed."""
    if (references := learner.references) is None:
        return
    if checkpoint:
        references.load(Weights.in_folder(checkpoint.folder, REFERENCE_STEM))
    logger.info("Scoring the data with the reference model.")
    data = learner.plan.data
    for feed in filter(None, [data.train, *data.evaluation.values()]):
        total = learner.plan.total_steps if feed is data.train else feed.steps_per_epoch
        with activity("Scoring", "batches", total) as shown:
            references.compute(feed, shown.counting(islice(feed.steps(), total)), learner.predict)


def _announce(plan: Plan, devices: str) -> None:
    config, feed = plan.config, plan.data.train
    assert feed is not None
    plan.data.log_reports()
    size = f"{config.batch_size} {f'rows of {config.max_length} tokens' if config.packing else 'samples'}"
    if plan.recipe.online:
        size += f", from {plan.recipe.online}"
    elif feed.token_count and feed.steps_per_epoch:
        size += f", about {feed.token_count // feed.steps_per_epoch:,} tokens"
    logger.info(
        "%s on %s (%s, %s): %s of %s.",
        config.trainer,
        config.backend,
        devices,
        config.precision,
        f"{plan.total_steps} step{'' if plan.total_steps == 1 else 's'}",
        size,
    )
    for key in yielded_keys(type(config)):
        logger.info(
            "`%s` is a key of the trainer %s, so crosstune's own is not available.", key, config.trainer
        )


def _announce_weights(engine: Engine) -> None:
    size = getattr(engine, "footprint", None)
    lines = [f"Training {size.trainable:,} of {size.parameters:,} weights."] if size else []
    if engine.adapter:
        lines.append(engine.adapter.describe())
    if lines:
        logger.info("%s", " ".join(lines))


def _listeners(plan: Plan, recorder: Any, *, is_main: bool) -> Listeners:
    config = plan.config
    loggers = [build_component("logger", spec, config.backend) for spec in config.report_to]
    callbacks = [
        build_component("callback", spec, config.backend) if component_name("callback", spec) else spec
        for spec in (*config.callbacks, *plan.recipe.callbacks)
    ]
    for callback in callbacks:
        check_callback(callback)
    recorders = [recorder, *(loggers if is_main else [])]
    hooks: list[Any] = [*plugins.installed, *plugins.load_named(config.plugins)]
    hooks += [SimpleNamespace(**plan.recipe.hooks), *callbacks]
    event_relay([*recorders, *hooks])  # Only to refuse a wrong signature before the model loads.
    return Listeners(recorders, hooks)


def _as_rehearsed(learner: Learner, listeners: Listeners) -> Learner:
    """If the user's code may add the metric that picks the best model, only an evaluation can check it."""
    plan = learner.plan
    if plan.recipe.score_predictions or event_relay(listeners.hooks).on_evaluation.get_hookimpls():
        return learner.under(attrs.evolve(plan, config=changed(plan.config, metric_for_best_model=None)))
    return learner


def repository_for(config: TrainerConfig) -> str:
    name = config.hub_model_id or Path(config.output_dir).name
    return create_repository(name, private=config.hub_private_repo)
