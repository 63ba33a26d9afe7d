"""Drives the loop from the first hook to the output, and saves the last finished step on any way out."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from crosstune.monitor.events import Listeners, StepResult, event_relay
from crosstune.monitor.metrics import MetricsLog, logged_scores
from crosstune.monitor.progress import ProgressDisplay
from crosstune.monitor.replies import log_replies
from crosstune.run import resume
from crosstune.run.advice import how_to_continue
from crosstune.run.cadence import Checkpoints, Evaluations
from crosstune.run.changes import Change
from crosstune.run.evaluation import Best
from crosstune.run.learner import Learner
from crosstune.run.loop import train_steps
from crosstune.run.processes import is_everywhere, on_all, on_main
from crosstune.run.run import Run
from crosstune.storage.checkpoint import Manifest, checkpoint_name
from crosstune.storage.ownership import OLD_CHECKPOINTS, OLD_MODEL, discard
from crosstune.storage.store import Store, explaining_failure

logger = logging.getLogger(__name__)


class Driver:
    def __init__(
        self,
        run: Run,
        learner: Learner,
        store: Store,
        start: Manifest,
        signals: list[int],
        listeners: Listeners,
    ) -> None:
        """`store` is ready for the run, and holds the checkpoint of `start` unless that is step 0."""
        self._run, self._learner, self._store, self._signals = run, learner, store, signals
        self._start, self._log = start, MetricsLog(store)
        samples_replies = learner.plan.exam or (learner.plan.recipe.online and learner.plan.data.evaluation)
        self._scores_untrained = bool(samples_replies) and not start.step
        self._display = ProgressDisplay(learner.cluster.peak_memory, evaluates_first=self._scores_untrained)
        recorders = [*([self._log, self._display] if run.is_main else []), *listeners.recorders]
        run.events, run.best = event_relay([*recorders, *listeners.hooks]), Best(**start.best)
        self._evaluations = Evaluations(
            run=run,
            learner=learner,
            notify=self._notify,
            hooks=event_relay(listeners.hooks).on_evaluation,
            recorders=event_relay(recorders).on_evaluation,
            log=self._log.write,
            keep_replies=partial(log_replies, store),
            best=run.best,
            scores={},
            overdue=start.evaluation_due,
            evaluated_step=start.step,
        )
        self._checkpoints = Checkpoints(
            run=run,
            learner=learner,
            store=store,
            notify=self._notify,
            evaluations=self._evaluations,
            saved=start,
        )

    def drive(self, repository: str | None) -> None:
        """A signal ends the process, with the status that it would have given."""
        run, learner = self._run, self._learner
        steps = train_steps(learner)
        try:
            with contextlib.closing(self._display), contextlib.closing(steps):
                self._take(steps)
            if not run.signal:
                self._write_output(repository)
            self._checkpoints.prune()
            self._send(run.events.on_end)
        except BaseException as error:
            self._rescue(error)
            raise
        if run.signal:
            logger.warning("Interrupted. %s", self._how_to_continue(None))
            raise SystemExit(128 + run.signal)

    def _take(self, steps: Iterator[StepResult]) -> None:
        run, evaluations, checkpoints = self._run, self._evaluations, self._checkpoints
        if run.is_main and self._start.best:
            evaluations.scores.update(logged_scores(self._store))
        self._send(run.events.on_start)
        resumed_by_evaluating = evaluations.overdue
        if resumed_by_evaluating or self._scores_untrained:
            evaluations.evaluate()
        if evaluations.out_of_patience or (resumed_by_evaluating and run.stop_reason):
            return
        for result in self._announced(steps):
            run.step, run.loss, position = result.step, result.loss, self._learner.position
            self._notify(lambda: run.events.on_step(run=run, result=result))  # noqa: B023 - called at once
            checkpoints.prune()
            # After a signal there may be little time, so the evaluation is left to the resumed run.
            if evaluations.is_due(position) and not run.signal:
                evaluations.evaluate()
            if checkpoints.is_due(position) or run.signal:
                checkpoints.save(position)
            if run.stop_reason:
                break

    def _announced(self, steps: Iterator[StepResult]) -> Iterator[StepResult]:
        run = self._run
        while run.step < run.total_steps:
            run.requests.clear()
            if run.before_step:
                self._notify(run.before_step)
            if (result := next(steps, None)) is None:
                return
            yield result

    def _send(self, event: Callable[..., object]) -> None:
        def call() -> None:
            event(run=self._run)

        on_all(self._learner.cluster, call)

    def _notify(self, hooks: Callable[[], object]) -> None:
        """Makes one process's wishes, and the signal that it got, everyone's."""
        run = self._run

        def wishes() -> tuple[str | None, list[int], list[Any]]:
            hooks()
            return run.stop_reason, self._signals[:1], list(run.requests)

        for reason, signal, requests in on_all(self._learner.cluster, wishes):
            run.requests.update(requests)
            if signal and run.step < run.total_steps:
                run.signal, reason = signal[0], "interrupted"
            if reason:
                run.stop(reason)

    def _write_output(self, repository: str | None) -> None:
        run, best = self._run, self._evaluations.best
        results: dict[str, Any] = {"steps": run.step, "loss": run.loss}
        if run.config.load_best_model_at_end and best.step not in (None, run.step):
            self._load_best(best)
            results = {"steps": best.step, str(best.metric): best.value}
        results |= self._evaluations.scores.get(results["steps"], {})
        results["changed on resume"] = [str(Change(**each)) for each in self._start.changes] or None
        self._learner.results = results
        self._learner.write(self._store, repository)
        on_main(self._learner.cluster, self._discard_replaced)

    def _load_best(self, best: Best) -> None:
        # The last step's weights are about to be replaced, and so can't be saved later.
        self._checkpoints.save(self._learner.position)
        resume.go_back_to(self._learner, f"{self._store.url}/{checkpoint_name(best.step or 0)}")
        message = "The output has the weights of step %d, the best by %s (%.4f)."
        logger.info(message, best.step, best.metric, best.value)

    def _discard_replaced(self) -> None:
        with explaining_failure(self._store):
            discard(self._store, OLD_CHECKPOINTS, OLD_MODEL)

    def _rescue(self, error: BaseException) -> None:
        """Save, unless the weights are half updated or the other processes are somewhere else."""
        learner = self._learner
        try:
            if is_everywhere(learner.cluster, error) and not learner.updating:
                with contextlib.suppress(Exception):
                    self._log.flush()
                self._checkpoints.save(learner.position)
        except Exception as another:
            if str(another) != str(error):
                logger.warning("While step %d was being saved: %s", learner.position.step, another)
        finally:
            logger.warning("The run did not finish. %s", self._how_to_continue(error))

    def _how_to_continue(self, error: BaseException | None) -> str:
        saved, first = self._checkpoints.saved.step, self._start.step
        return how_to_continue(self._run, self._store, error, saved_step=saved, first_step=first)
