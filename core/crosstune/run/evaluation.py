"""Scores the evaluation data, and keeps track of the best score."""

import logging
import math
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

import attrs

from crosstune.console import activity
from crosstune.errors import UserError, did_you_mean
from crosstune.monitor.scores import REWARDS, metric_prefix
from crosstune.run.grading import KeepReplies, grade
from crosstune.run.learner import Learner
from crosstune.run.options import CadenceOptions
from crosstune.run.plan import with_evaluation

logger = logging.getLogger(__name__)

_LOWER_IS_BETTER = ("loss", "perplexity", "mse", "error")
_NOT_SCORES = ("step", "loss", "prompt")
"""These tell the kinds of line in `metrics.jsonl` apart."""


def evaluate(learner: Learner, keep_replies: KeepReplies | None = None) -> dict[str, float]:
    """The losses, the trainer's metrics, and the scores of `eval_reward_funcs`."""
    losses, rewards = score_losses(learner) | _score_predictions(learner), grade(learner, keep_replies)
    if hidden := sorted(losses.keys() & rewards.keys()):
        logger.warning("A reward's score replaces the trainer's own %s. Rename it to have both.", hidden[0])
    return losses | rewards


def evaluate_on(learner: Learner, eval_dataset: Any) -> dict[str, float]:
    """As `evaluate`, on other data than the plan's."""
    plan = with_evaluation(learner.plan, eval_dataset)
    plan.data.log_reports()
    if learner.references:
        for feed in plan.data.evaluation.values():
            learner.references.compute(feed, feed.steps(), learner.predict_untrained)
    return evaluate(learner.under(plan))


def score_losses(learner: Learner, *, most_batches: int | None = None) -> dict[str, float]:
    """`eval_loss` and the trainer's metrics; `eval_<name>_loss` and so on for named sets."""
    metrics: dict[str, float] = {}
    for name, feed in learner.plan.data.evaluation.items():
        steps = islice(feed.steps(), most_batches)
        with activity(f"Evaluating {name}".strip(), "batches", feed.steps_per_epoch) as shown:
            if learner.plan.recipe.online:
                scores = learner.score_online(shown.counting(steps), [each.name for each in feed.reports])
            else:
                scores = learner.score(rounds for _, rounds in shown.counting(learner.laid_out(steps, feed)))
        metrics |= {metric_prefix(name) + key: value for key, value in scores.items()}
    return metrics


def _score_predictions(learner: Learner) -> dict[str, float]:
    metrics: dict[str, float] = {}
    if score := learner.plan.recipe.score_predictions:
        for name, feed in learner.plan.data.evaluation.items():
            samples = [sample for step in feed.steps() for sample in step.samples]
            scores = score(samples, learner.predict(samples))
            metrics |= {metric_prefix(name) + key: value for key, value in scores.items()}
    return metrics


def added_metrics(before: Mapping[str, float], after: Mapping[str, Any]) -> dict[str, float]:
    """What hooks have added to an evaluation's metrics."""
    added = {}
    for name in [name for name in after if name not in before and name not in _NOT_SCORES]:
        try:
            added[name] = float(after[name])
        except (TypeError, ValueError, RuntimeError):
            logger.warning("A hook added the metric `%s`, which is not a number, and so isn't logged.", name)
    return added


@attrs.frozen(kw_only=True)
class Best:
    """The best evaluation so far. Checkpoints store these fields."""

    metric: str | None = None
    value: float | None = None
    step: int | None = None
    evaluations_since: int = 0

    def after(self, options: CadenceOptions, step: int, metrics: Mapping[str, Any]) -> "Best":
        name = metric_name(options.metric_for_best_model, metrics)
        best = self if name == self.metric else Best(metric=name)
        sign = 1 if is_greater_better(name, options.greater_is_better) else -1
        if math.isfinite(metrics[name]) and (best.value is None or sign * metrics[name] > sign * best.value):
            return Best(metric=name, value=metrics[name], step=step)
        return attrs.evolve(best, evaluations_since=best.evaluations_since + 1)

    def is_by(self, options: CadenceOptions, was_greater_better: bool | None) -> bool:
        """Whether it was chosen by the metric, and in the direction, that `options` asks for."""
        name, asked = self.metric or "", options.metric_for_best_model
        same_metric = name.endswith("loss") if asked is None else name in (asked, f"eval_{asked}")
        directions = {
            is_greater_better(name, each) for each in (was_greater_better, options.greater_is_better)
        }
        return same_metric and len(directions) == 1


def is_greater_better(metric: str, given: bool | None) -> bool:
    if given is not None:
        return given
    return REWARDS in metric or not metric.endswith(_LOWER_IS_BETTER)


def metric_name(asked: str | None, metrics: Collection[str]) -> str:
    if asked is None:
        return next(iter(metrics))
    if (name := asked if asked in metrics else f"eval_{asked}") not in metrics:
        raise UserError(
            f"`metric_for_best_model` is {asked!r}, which is not evaluated.{did_you_mean(name, metrics)} "
            f"There are: {', '.join(metrics)}."
        )
    return name
