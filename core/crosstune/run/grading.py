"""Samples a reply to each row of a plan's exam, and has its rewards score them."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import attrs

from crosstune.config.schema import own_value
from crosstune.console import activity
from crosstune.monitor.replies import ScoredReply
from crosstune.monitor.scores import REWARDS, STANDARD_ERRORS, estimate, metric_prefix
from crosstune.rewards.inputs import inputs_for
from crosstune.run.exam import Exam
from crosstune.run.learner import Learner
from crosstune.run.plan import Plan
from crosstune.run.processes import on_main
from crosstune.sampling.rollout import Reply

logger = logging.getLogger(__name__)

KeepReplies = Callable[[list[ScoredReply]], None]


@attrs.define
class _RewardLog:
    """What rewards report through TRL's `log_extra` and `log_metric`."""

    columns: dict[str, list[Any]] = attrs.field(factory=dict)
    metrics: dict[str, list[float]] = attrs.field(factory=lambda: defaultdict(list))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns[column] = list(values)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[name].append(float(value))

    def extra_of(self, reply: int) -> dict[str, Any]:
        return {column: values[reply] for column, values in self.columns.items() if reply < len(values)}


def reward_metrics(plan: Plan) -> list[str]:
    """The names of the scores that `grade` will give."""
    if (exam := plan.exam) is None:
        return []
    return [metric_prefix(name) + REWARDS + reward for name in exam.sets for reward in exam.rewards.names]


def grade(learner: Learner, keep_replies: KeepReplies | None = None) -> dict[str, float]:
    """Each reward's mean and standard error on each set. All processes sample, and the main one scores."""
    if (exam := learner.plan.exam) is None:
        return {}
    config, metrics = learner.config, dict[str, float]()
    for name, items in exam.sets.items():
        # The seed is the same each time, so that two evaluations differ by their weights alone.
        sampled = learner.sample(
            [item.prompt_ids for item in items],
            max_new_tokens=own_value(config, "eval_max_new_tokens"),
            temperature=own_value(config, "eval_temperature"),
            seed=config.seed,
        )
        replies = [reply for (reply,) in sampled]
        scores = on_main(learner.cluster, partial(_score, learner, exam, name, replies, keep_replies))
        metrics |= {metric_prefix(name) + key: value for key, value in scores.items()}
    return metrics


def _score(
    learner: Learner, exam: Exam, name: str, replies: list[Reply], keep_replies: KeepReplies | None
) -> dict[str, float]:
    items, step, log = exam.sets[name], learner.position.step, _RewardLog()
    given = inputs_for([item.question for item in items], replies, learner.tokenizer)
    columns = {column: given.columns.get(column, [None] * len(items)) for column in exam.columns}
    with activity("Scoring the replies"):
        scores = exam.rewards.score(
            given.prompts,
            given.completions,
            given.completion_ids,
            columns,
            [item.place for item in items],
            trainer_state=SimpleNamespace(global_step=step, max_steps=learner.plan.total_steps),
            log_extra=log.log_extra,
            log_metric=log.log_metric,
        )
    scored = [
        ScoredReply(
            step=step,
            set=name,
            row=item.place,
            prompt=_last_words(given.prompts[index]),
            answer=None if (answer := item.question.columns.get("answer")) is None else str(answer),
            reply=replies[index].text,
            finish_reason=replies[index].finish_reason,
            rewards=_by_name(exam.rewards.names, scores[index].tolist()),
            extra=log.extra_of(index),
        )
        for index, item in enumerate(items)
    ]
    if keep_replies:
        keep_replies(scored)
    _tell_of_cut_replies(replies)
    logged = {f"reward_metrics/{key}": estimate(values).mean for key, values in log.metrics.items()}
    return _estimates(exam.rewards.names, scored) | logged


def _estimates(names: Sequence[str], scored: Sequence[ScoredReply]) -> dict[str, float]:
    metrics = {}
    for name in names:
        score = estimate(reply.rewards[name] for reply in scored)
        metrics[REWARDS + name] = score.mean
        if score.error is not None:
            metrics[STANDARD_ERRORS + name] = score.error
        if score.count < len(scored):
            logger.info(
                "%s scored %d of %d rows, and gave None for the rest.", name, score.count, len(scored)
            )
    return metrics


def _tell_of_cut_replies(replies: Sequence[Reply]) -> None:
    if cut := sum(reply.finish_reason == "length" for reply in replies):
        logger.info("%d of %d replies were cut short (see `eval_max_new_tokens`).", cut, len(replies))


def _by_name(names: Sequence[str], scores: Sequence[float]) -> dict[str, float | None]:
    return {name: None if math.isnan(score) else score for name, score in zip(names, scores, strict=True)}


def _last_words(prompt: str | list[Any]) -> str:
    return prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt[-1:])
