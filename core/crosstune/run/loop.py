"""The training loop. Logging, evaluation and checkpoints act on what it yields."""

import time
from collections.abc import Generator
from contextlib import closing
from itertools import islice

from crosstune.backend.optimization import schedule
from crosstune.data.feeds.prefetch import prefetch
from crosstune.monitor.events import StepResult
from crosstune.run.learner import Learner
from crosstune.run.processes import in_lockstep


def train_steps(learner: Learner) -> Generator[StepResult, None, None]:
    """The steps of the plan that the learner has not taken yet."""
    feed, total, start = learner.plan.data.train, learner.plan.total_steps, learner.position
    assert feed is not None and total is not None
    rate, sources = schedule(learner.config, total), [report.name for report in feed.reports]
    if learner.plan.recipe.online:
        # Rollouts can't be made ahead: each needs the weights of the step before it.
        with closing(prefetch(feed.steps(start.data))) as upcoming:
            prompts = in_lockstep(learner.cluster, upcoming)
            for number in range(start.step, total):
                yield learner.update_online(prompts, rate(number), sources)
        return
    steps = learner.laid_out(islice(feed.steps(start.data), total - start.step), feed)
    began = time.perf_counter()
    for step, rounds in in_lockstep(learner.cluster, steps):
        yield learner.update(step, rounds, rate(learner.position.step), began, sources)
        began = time.perf_counter()
