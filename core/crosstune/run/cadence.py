"""What a run does every so many steps: it evaluates, and it saves a checkpoint."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from crosstune.run.evaluation import Best, added_metrics, evaluate, metric_name
from crosstune.run.grading import KeepReplies
from crosstune.run.learner import Learner, Position
from crosstune.run.processes import on_main
from crosstune.run.run import Run
from crosstune.run.sampling import as_spoken
from crosstune.storage.checkpoint import Manifest, checkpoint_name, sealed_steps
from crosstune.storage.ownership import OLD_CHECKPOINTS, discard
from crosstune.storage.store import Store, explaining_failure

logger = logging.getLogger(__name__)

Notify = Callable[[Callable[[], object]], None]
"""Calls hooks, and then has the processes agree on whether one failed or wants to stop."""


def is_due(cadence: str | float | None, position: Position) -> bool:
    """Whether something that happens every `cadence` steps, or each `"epoch"`, happens after this step."""
    if isinstance(cadence, str):
        return position.ends_epoch
    return bool(cadence and position.step % cadence == 0)


@attrs.define(kw_only=True, eq=False)
class Evaluations:
    run: Run
    learner: Learner
    notify: Notify
    hooks: Callable[..., object]
    """The `on_evaluation` of those who may add metrics."""
    recorders: Callable[..., object]
    """That of those who keep or show them."""
    log: Callable[[Mapping[str, Any]], None]
    keep_replies: KeepReplies
    best: Best
    scores: dict[int, Mapping[str, float]]
    """The metrics of each evaluation so far, by step."""
    overdue: bool
    """The run was saved before the evaluation of its last step had finished."""
    evaluated_step: int

    def is_due(self, position: Position) -> bool:
        scheduled = is_due(self.run.config.eval_steps, position) or position.step == self.run.total_steps
        wanted = scheduled or "evaluation" in self.run.requests
        return self.overdue or (wanted and position.step > self.evaluated_step)

    @property
    def out_of_patience(self) -> bool:
        patience = self.run.config.early_stopping_patience
        return bool(patience and self.best.evaluations_since >= patience)

    def evaluate(self) -> None:
        """The state changes only at the end, so that a resume repeats an evaluation that was cut short."""
        run, best = self.run, self.best
        if metrics := evaluate(self.learner, self.keep_replies):
            run.evaluation = self.scores[run.step] = metrics = self._with_additions(metrics)
            if run.step:  # The untrained model has no checkpoint, and so can't be the best.
                best = best.after(run.config, run.step, metrics)
            elif self.learner.plan.recipe.online:
                metric_name(run.config.metric_for_best_model, metrics)  # Only to refuse a wrong one early.
            run.best = best
            self.notify(lambda: self.recorders(run=run, metrics=metrics))
        if run.config.sample_prompts:
            replies = self._replies(run.config.sample_prompts)
            on_main(self.learner.cluster, lambda: self._show(replies))
        self.best, self.overdue, self.evaluated_step = best, False, run.step
        if self.out_of_patience:
            run.stop(f"{best.metric} has not improved since step {best.step}")

    def _with_additions(self, metrics: dict[str, float]) -> dict[str, float]:
        """Only the main process's additions count, so that all agree on the best step."""
        self.run.evaluation = offered = dict(metrics)
        self.notify(lambda: self.hooks(run=self.run, metrics=offered))
        return metrics | on_main(self.learner.cluster, lambda: added_metrics(metrics, offered))

    def _replies(self, texts: Sequence[str]) -> list[tuple[str, str]]:
        prompts = [as_spoken(self.learner.plan, text) for text in texts]
        groups = self.learner.sample(prompts, 1, self.run.config.sample_max_new_tokens, temperature=0)
        return [(text, reply.text) for text, (reply,) in zip(texts, groups, strict=True)]

    def _show(self, replies: list[tuple[str, str]]) -> None:
        for prompt, reply in replies:
            logger.info("step %d  %r -> %r", self.run.step, prompt, reply)
            self.log({"step": self.run.step, "prompt": prompt, "generation": reply})


@attrs.define(kw_only=True, eq=False)
class Checkpoints:
    run: Run
    learner: Learner
    store: Store
    notify: Notify
    evaluations: Evaluations
    saved: Manifest
    """The manifest of the newest checkpoint in `store`. Its step is 0 if there is none."""
    _pruned: bool = False

    def is_due(self, position: Position) -> bool:
        run, config = self.run, self.run.config
        ending = config.save_steps != 0 and (run.stop_reason is not None or position.step == run.total_steps)
        new_best = config.load_best_model_at_end and self.evaluations.best.step == position.step
        return is_due(config.save_steps, position) or ending or new_best or "checkpoint" in run.requests

    def save(self, position: Position) -> None:
        if position.step == self.saved.step:
            return
        manifest = attrs.evolve(
            self.saved,
            step=position.step,
            data_position=dict(position.data),
            best=attrs.asdict(self.evaluations.best),
            evaluation_due=self.evaluations.is_due(position),
        )
        drawn = position.drawn if self.learner.plan.recipe.online else None
        self.learner.writer.checkpoint(self.store, manifest, self.learner.references, drawn)
        self.saved, self._pruned = manifest, False
        url = f"{self.store.url}/{checkpoint_name(position.step)}"
        path = url if "://" in url else Path(url)
        self.notify(lambda: self.run.events.on_checkpoint(run=self.run, path=path))

    def prune(self) -> None:
        """Delete what the newest checkpoint makes needless. Call it once those weights have proved sound."""
        if self.saved.step and not self._pruned:
            on_main(self.learner.cluster, self._delete_older)
            self._pruned = True

    def _delete_older(self) -> None:
        with explaining_failure(self.store):
            discard(self.store, OLD_CHECKPOINTS)
            if limit := self.run.config.save_total_limit:
                for step in sealed_steps(self.store)[limit:]:
                    if step != self.evaluations.best.step:
                        self.store.remove(checkpoint_name(step))
