"""Runs transformers' callbacks from our run events. They are known by name, as their module imports torch."""

import inspect
from collections.abc import Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, Protocol

import attrs

from crosstune.compat.state import Arguments, State
from crosstune.errors import UserError, did_you_mean

_SENT = ["on_init_end", "on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end", "on_log"]
_SENT += ["on_epoch_end", "on_evaluate", "on_save", "on_train_end"]
_OPTIMIZER = "Read `learning_rate` and `grad_norm` in `on_log`, or register an `optimizer` or a `scheduler`"
_ABSENT = {
    "optimizer": _OPTIMIZER,
    "lr_scheduler": _OPTIMIZER,
    "train_dataloader": "Use the dataset itself",
    "eval_dataloader": "Use the dataset itself, or `trainer.evaluate(dataset)`",
}
"""Keywords that transformers gives to every event and we don't, with our way to do without."""


class Progress(Protocol):
    """Has heard each step before the callbacks do."""

    state: State
    args: Arguments

    def log(self, values: Mapping[str, Any]) -> None: ...


@attrs.define
class Control:
    """What callbacks ask for. The run's own cadence neither shows here nor can be overruled."""

    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


def bridged(callbacks: Iterable[Any], progress: Progress) -> list[Any]:
    """Our callbacks, and then one that stands for all of transformers'."""
    ours, theirs = [], []
    for each in callbacks:
        kind = each if isinstance(each, type) else type(each)
        if any(map(_is_their_base, kind.__mro__)):
            _check(kind)
            theirs.append(each() if each is kind else each)
        else:
            ours.append(each)
    return [*ours, Bridge(theirs, progress)] if theirs else ours


@attrs.define(eq=False)
class Bridge:
    _callbacks: list[Any]
    _progress: Progress
    _control: Control = attrs.field(factory=Control)
    _in_epoch: bool = False

    def on_start(self, run: Any) -> None:
        run.before_step = partial(self._before_step, run)
        self._send(run, "on_init_end")
        self._send(run, "on_train_begin")

    def on_step(self, run: Any, result: Any) -> None:
        self._send(run, "on_step_end")
        if self._control.should_log and not run.logs(result):
            self._progress.log(result.record())
        if self._control.should_log or run.logs(result):
            self._log(run, {name: value for name, value in result.record().items() if name != "step"})
        self._control.should_log = False
        if result.ends_epoch:
            self._end_epoch(run)

    def on_evaluation(self, run: Any, metrics: MutableMapping[str, float]) -> None:
        self._progress.log(metrics)  # Callbacks look for it there, and the run logs it only after them.
        self._log(run, metrics)
        self._send(run, "on_evaluate", metrics=metrics)

    def on_checkpoint(self, run: Any) -> None:
        self._send(run, "on_save")

    def on_end(self, run: Any) -> None:
        self._end_epoch(run)
        self._log(run, run.metrics)
        self._send(run, "on_train_end")

    def _before_step(self, run: Any) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self._send(run, "on_epoch_begin")
        self._send(run, "on_step_begin")

    def _end_epoch(self, run: Any) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self._send(run, "on_epoch_end")

    def _log(self, run: Any, logs: Mapping[str, Any]) -> None:
        self._send(run, "on_log", logs={**logs, "epoch": self._progress.state.epoch})

    def _send(self, run: Any, event: str, **more: Any) -> None:
        args, state, control = self._progress.args, self._progress.state, self._control
        for callback in self._callbacks:
            send = getattr(callback, event)
            control = (
                send(args, state, control, model=run.model, processing_class=run.tokenizer, **more) or control
            )
            if control.should_epoch_stop:
                raise UserError(
                    f"{type(callback).__name__} sets `should_epoch_stop`, but an epoch always takes every "
                    "row. Use a dataset's `max_rows`, or `should_training_stop`."
                )
            if control.should_training_stop:
                run.stop(f"{type(callback).__name__} asked for it")
        if control.should_evaluate:
            run.requests.add("evaluation")
        if control.should_save:
            run.requests.add("checkpoint")
        self._control = Control(
            should_training_stop=control.should_training_stop, should_log=control.should_log
        )


def _is_their_base(kind: type) -> bool:
    return kind.__name__ == "TrainerCallback" and kind.__module__.startswith("transformers.")


def _check(kind: type) -> None:
    """Refuse, before training, a callback that would wait for an event or an object that never comes."""
    name = kind.__name__
    if any(base.__module__.startswith("transformers.integrations") for base in kind.__mro__):
        raise UserError(f"{name} works only inside transformers' Trainer. Name a logger in `report_to`.")
    own = [base for base in kind.__mro__ if not _is_their_base(base)]
    for event, method in (pair for base in own for pair in vars(base).items()):
        if not (event.startswith("on_") and inspect.isfunction(method)):
            continue
        if event not in (*_SENT, "on_predict"):
            raise UserError(
                f"The callback {name} has `{event}`, which is never sent here.{did_you_mean(event, _SENT)} "
                f"Act between whole steps, in one of {', '.join(_SENT)}."
            )
        code = inspect.unwrap(method).__code__
        for keyword, way_out in _ABSENT.items():
            if keyword in (*code.co_varnames, *code.co_consts):
                raise UserError(f"{name}.{event} uses `{keyword}`, which callbacks don't get. {way_out}.")
