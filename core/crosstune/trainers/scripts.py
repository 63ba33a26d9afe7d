"""What a script written for TRL or transformers expects of a trainer, beside `train` and `evaluate`."""

import json
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from crosstune.compat import peft_models
from crosstune.compat.state import Arguments, State
from crosstune.config.schema import changed
from crosstune.errors import UserError
from crosstune.models.base import find_model
from crosstune.monitor.events import StepResult
from crosstune.monitor.metrics import read_record, read_records
from crosstune.monitor.scores import metric_prefix
from crosstune.run.as_trained import already_built
from crosstune.run.devices import connect
from crosstune.run.evaluation import is_greater_better
from crosstune.run.learner import Learner
from crosstune.run.options import TrainerConfig
from crosstune.run.plan import plan_tokenizer
from crosstune.run.run import Run
from crosstune.run.train import repository_for
from crosstune.storage.checkpoint import checkpoint_name, sealed_steps
from crosstune.storage.disk import DiskStore
from crosstune.storage.ownership import KEPT, is_weights, replaceable_model, set_aside
from crosstune.storage.store import Store, explaining_failure, open_store

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Tracker:
    """Follows one run as a `State`, and sums it up in `run.metrics`."""

    args: Arguments

    def __init__(self, keep: Callable[[Learner], object], given: TrainerConfig | None = None) -> None:
        self._keep, self.given, self.state = keep, given, State()
        self.has_started = self.has_ended = False
        self._steps, self._loss_sum = 0, 0.0

    def on_start(self, run: Run) -> None:
        self.has_started, self._began = True, time.perf_counter()
        learner, config, state = run._learner, run.config, self.state
        self._keep(learner)
        self.args = _arguments(self.given, learner)
        self._epoch_steps = learner.plan.steps_per_epoch or run.total_steps
        state.max_steps = run.total_steps
        state.num_train_epochs = math.ceil(run.total_steps / self._epoch_steps)
        for key in ("logging_steps", "eval_steps", "save_steps"):
            setattr(state, key, None if getattr(config, key) == "epoch" else getattr(config, key))
        state.is_world_process_zero = run.is_main
        state.is_local_process_zero = run.is_main or os.environ.get("LOCAL_RANK") == "0"
        self._follow(run)
        if run.step:
            self._recall(open_store(config.output_dir))

    def on_step(self, run: Run, result: StepResult) -> None:
        self._steps, self._loss_sum = self._steps + 1, self._loss_sum + result.loss
        self._follow(run)
        if run.logs(result):
            self.log(result.record())

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._follow(run)
        self.log(metrics)

    def on_checkpoint(self, run: Run, path: Path | str) -> None:
        if run.best.step == run.step:
            self.state.best_model_checkpoint = str(path)

    def on_end(self, run: Run) -> None:
        self.has_ended, seconds = run.signal is None, time.perf_counter() - self._began
        run.metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": self._steps * (run.config.batch_size or 0) / seconds,
            "train_steps_per_second": self._steps / seconds,
            "train_loss": self._loss_sum / self._steps if self._steps else math.nan,
            "epoch": self.state.epoch,
        }
        self.log(run.metrics)

    def evaluated(self, metrics: Mapping[str, float], prefix: str) -> dict[str, float]:
        """Log an evaluation that the script asked for, and give it with its prefix."""
        named = {prefix + name.removeprefix("eval"): value for name, value in metrics.items()}
        self.log(named)
        return named

    def log(self, values: Mapping[str, Any]) -> None:
        """An entry that only adds to the last one, as an evaluation's hooks may, takes its place."""
        entry = {**values, "epoch": self.state.epoch, "step": self.state.global_step}
        if (history := self.state.log_history) and history[-1].items() <= entry.items():
            history.pop()
        history.append(entry)

    def _follow(self, run: Run) -> None:
        state, step = self.state, run.best.step
        state.global_step, state.epoch = run.step, run.step / self._epoch_steps
        if step != state.best_global_step:
            state.best_metric, state.best_global_step = run.best.value, step
            state.best_model_checkpoint = None

    def _recall(self, store: Store) -> None:
        """What came before a resume."""
        state, records = self.state, (each for each in read_records(store) if "prompt" not in each)
        state.log_history += [each | {"epoch": each["step"] / self._epoch_steps} for each in records]
        if (step := state.best_global_step) and step in sealed_steps(store):
            state.best_model_checkpoint = f"{store.url}/{checkpoint_name(step)}"


class _Assignable(Generic[T]):
    """A property whose name a subclass may still use for an attribute of its own."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return self if instance is None else self._read(instance)  # type: ignore[return-value]


class ScriptMethods:
    """The base of `Trainer`. With several processes, each makes the same calls, and the main one writes."""

    arguments: Any
    callbacks: list[Any]
    _learner: Learner | None
    _tracker: Tracker

    @_Assignable
    def args(self) -> Arguments:
        """The config, to read, with transformers' names too."""
        return _arguments(self.arguments, self._learner)

    @_Assignable
    def state(self) -> State:
        """Of the latest run."""
        return self._tracker.state

    @_Assignable
    def processing_class(self) -> Any:
        """The processor that was given, or else the tokenizer as the run has it."""
        given, model = self.arguments, self.arguments.model
        if hasattr(given.tokenizer, "image_processor"):
            return given.tokenizer
        if self._learner:
            return self._learner.tokenizer
        is_named = isinstance(model, str | os.PathLike)
        source = find_model(given, "tokens").tokenizer if is_named else getattr(model, "name_or_path", None)
        return plan_tokenizer(given, source or None)

    def add_callback(self, callback: Any) -> None:
        """For the next run."""
        self.callbacks.append(callback)

    def remove_callback(self, callback: Any) -> None:
        """That object, or any of that class."""
        self.callbacks = [each for each in self.callbacks if callback not in (each, type(each))]

    def is_world_process_zero(self) -> bool:
        return (self._learner or connect(self.arguments)).cluster.rank == 0

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Print them."""
        if self.is_world_process_zero():
            print(f"{split} metrics", *(f"  {name}: {metrics[name]}" for name in sorted(metrics)), sep="\n")

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write `<split>_results.json` in `output_dir`, and add them to `all_results.json`."""
        files = {f"{split}_results.json": metrics}
        if combined:
            earlier = open_store(self.arguments.output_dir).read("all_results.json")
            files["all_results.json"] = {**read_record(earlier or b""), **metrics}
        for name, values in files.items():
            self._write_record(name, json.dumps(dict(values), indent=2, sort_keys=True, default=float) + "\n")

    def save_state(self) -> None:
        """Write `trainer_state.json` in `output_dir`. A resume doesn't need it."""
        self._write_record("trainer_state.json", self._tracker.state.to_json())

    def push_to_hub(self, commit_message: str | None = None, **for_the_card: Any) -> str:
        """Upload the model as it is now to `hub_model_id`, and return that repository's name."""
        if for_the_card.get("token") or for_the_card.get("revision") not in (None, "main"):
            raise UserError(
                "`push_to_hub` uploads to the main branch, with the token of HF_TOKEN or `hf auth login`. "
                "Remove `token` and `revision`."
            )
        if commit_message or for_the_card:
            logger.info(
                "The arguments of `push_to_hub` have no effect: the message and the card are our own."
            )
        learner = self._loaded()
        repository = learner.on_main(lambda: repository_for(learner.config))
        with tempfile.TemporaryDirectory(prefix="crosstune-") as folder:
            learner.write(open_store(folder), repository)
        return repository

    def _loaded(self) -> Learner:
        raise NotImplementedError

    def _keep(self, learner: Learner) -> Learner:
        self._learner = learner
        peft_models.rejoin(self.arguments.model, learner.model)
        return learner

    def _evaluation_set(self, given: Any) -> Any:
        """`given`, unless it is the name of one of the trainer's own."""
        own = self.arguments.eval_dataset
        is_name = isinstance(given, str) and isinstance(own, Mapping) and "path" not in own
        return own.get(given, given) if is_name else given

    def _write_record(self, name: str, text: str) -> None:
        if self.is_world_process_zero():
            with explaining_failure(store := open_store(self.arguments.output_dir)):
                store.write(name, text.encode())

    def _next_run(self, resume: bool | str | Path | None) -> tuple[TrainerConfig, Learner | None]:
        """Its config, and the untrained model if that is loaded and can serve. Any other is let go."""
        last, loaded = self._tracker, self._learner
        changes: dict[str, Any] = {"resume": resume is True or os.fspath(resume)} if resume else {}
        if last.has_started:
            is_second = last.has_ended and not (resume or self.arguments.resume)
            if is_second and loaded and (continued := _going_on(loaded, self.arguments, last.given)):
                self.arguments, changes = continued, {"overwrite_output_dir": True}
            loaded = None
        elif loaded and loaded.plan.spec.native is not None and peft_models.is_peft_model(loaded.model):
            loaded.model.unload()  # A plan is made of the user's model as it was given.
            loaded = None
        self._learner, self._tracker = None, Tracker(self._keep, self.arguments)
        return changed(self.arguments, **changes), loaded


def _going_on(trained: Learner, given: TrainerConfig, earlier: TrainerConfig | None) -> TrainerConfig | None:
    """The config with which a second `train()` goes on from the first's output. None if it starts over."""
    store, is_object = open_store(trained.config.output_dir), trained.plan.spec.native is not None
    in_place = is_object and (trained.model is given.model or peft_models.is_peft_model(trained.model))
    has_output = trained.on_main(lambda: isinstance(store, DiskStore) and any(map(is_weights, store.names())))
    if given.overwrite_output_dir or given is not earlier or not has_output:
        if not in_place:
            logger.warning("This run starts again from `model`, and not from what the last one trained.")
        return None
    if in_place and trained.engine.adapter:
        raise UserError(
            "A second `train()` can't go on with the adapter in your model object. Make a new trainer, with "
            f"{store.url} as `model` and another `output_dir`."
        )
    kept = trained.on_main(lambda: _set_run_aside(store))
    logger.warning(
        "The last run's files are now in %s. This run starts from its weights, which are also any reference, "
        "with a new optimiser and schedule.",
        kept,
    )
    return given if in_place else changed(already_built(given, keep=()), model=kept)


def _set_run_aside(store: Store) -> str:
    with explaining_failure(store):
        return set_aside(store, [*replaceable_model(store), *map(checkpoint_name, sealed_steps(store))], KEPT)


def _arguments(given: Any, learner: Learner | None) -> Arguments:
    if learner is None:
        return Arguments(given, {})
    config, cluster = learner.config, learner.cluster
    metric = (
        config.metric_for_best_model or metric_prefix(next(iter(learner.plan.data.evaluation), "")) + "loss"
    )
    rounds = given.gradient_accumulation_steps or 1
    known = {
        "metric_for_best_model": metric,
        "greater_is_better": is_greater_better(metric, config.greater_is_better),
        "per_device_train_batch_size": math.ceil((config.batch_size or 0) / (rounds * cluster.replicas)),
        "gradient_accumulation_steps": rounds,
        "world_size": cluster.processes,
        "process_index": cluster.rank,
        "should_save": cluster.rank == 0,
    }
    return Arguments(config, known)
