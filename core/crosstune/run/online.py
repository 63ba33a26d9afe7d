"""An online trainer's part of a run: from prompts to rollouts, and from rollouts to rounds."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from crosstune.backend.engine import Cluster, Tensor
from crosstune.backend.objective import REFERENCE
from crosstune.data.examples import Example, Tokens
from crosstune.data.feeds.feed import generator
from crosstune.data.formats.cells import brief
from crosstune.data.images.reader import KeyedIds
from crosstune.data.samples import IGNORE, Sample, Step, digest_of
from crosstune.data.tokens.prompt_encoder import unpack
from crosstune.errors import UserError
from crosstune.layout.rounds import Layout, Round
from crosstune.run.plan import Plan
from crosstune.run.processes import on_all
from crosstune.run.reference import with_references
from crosstune.run.rollouts import Drawn, Online, Prompts, Rollouts, sampled, stand_in


@attrs.frozen(kw_only=True, eq=False)
class Drawer:
    """Its methods are collective."""

    plan: Plan
    online: Online
    cluster: Cluster
    layout: Layout
    rollout: Callable[[Prompts], Rollouts]
    reference: Callable[[Sequence[Sample]], list[Tensor]] | None

    def draw(
        self, prompts: Step, sources: Sequence[str], step: int, before: Drawn, *, batch: int | None = None
    ) -> Drawn:
        """Have the trainer answer these prompts, to train on or as that `batch` of an evaluation."""
        purpose, number = ("rollouts", step) if batch is None else ("evaluation", batch)
        contents, rows = zip(*map(unpack, prompts.samples), strict=True)
        known = self.plan.encoder.images.remember
        given = Prompts(
            token_ids=[KeyedIds(s.sequences[0].keyed_ids.tolist(), known(s.images)) for s in prompts.samples],
            contents=list(contents),
            rows=list(rows),
            row_numbers=[sample.row for sample in prompts.samples],
            places=[f"{sources[sample.source]}, row {sample.row}" for sample in prompts.samples],
            step=step,
            total_steps=self.plan.total_steps,
            seed=int(generator(self.plan.config.seed, purpose, number).integers(2**31)),
            training=batch is None,
            state=json.loads(json.dumps(before.state)),
        )
        rollouts, checked = self.rollout(given), list[Drawn]()

        def check() -> list[Any]:
            checked.append(self._checked(rollouts, prompts, training=given.training))
            values = [{n: v.tolist() for n, v in sample.values.items()} for sample in checked[0].samples]
            return [digest_of(checked[0].samples), checked[0].steps, json.dumps(values)]

        first, *others = on_all(self.cluster, check)
        if any(each != first for each in others):
            raise UserError(
                "The trainer's `rollout` gave different examples on different processes. Take random numbers "
                "from `prompts.seed`, and run anything else that may differ with `learner.on_main`."
            )
        return attrs.evolve(checked[0], samples=self._with_references(checked[0].samples))

    def samples(self, examples: Sequence[Example]) -> list[Sample]:
        return sampled(examples, self.online.temperature, self.plan.encoder)

    def next_step(self, drawn: Drawn, position: Mapping[str, Any]) -> tuple[Step, list[Round], float]:
        """The step, its rounds, and how many units it has, computed or not."""
        samples = [drawn.samples[index] for index in drawn.steps[0]]
        step = Step(samples, drawn.epoch, drawn.ends_epoch and len(drawn.steps) == 1, position)
        units = float(sum(map(self.layout.reading.unit_count, samples)))
        if computed := [sample for sample in samples if sample.target_count]:
            return step, self.layout.rounds(computed), units
        # The optimiser still takes its step, as it would with a gradient of 0.
        return step, [self.layout.idle_round(stand_in(drawn.samples[0]))], units

    def _checked(self, rollouts: Rollouts, prompts: Step, *, training: bool) -> Drawn:
        if not isinstance(rollouts, Rollouts):
            raise UserError(f"The trainer's `rollout` must return `Rollouts`, not {brief(rollouts)}.")
        samples, count = self.samples(rollouts.examples), self.online.steps_per_rollout if training else 1
        steps = rollouts.steps if training and rollouts.steps is not None else [range(len(samples))] * count
        if len(steps) != count or any(not 0 <= index < len(samples) for each in steps for index in each):
            raise UserError(
                f"`Rollouts.steps` must be {count} lists of indices into its {len(samples)} examples."
            )
        try:
            # Through JSON at once, so that a resumed run gets what an unbroken one does.
            state, lines = json.loads(json.dumps([dict(rollouts.state), list(rollouts.completions)]))
        except TypeError as error:
            raise UserError(f"The `state` and `completions` of `Rollouts` must be JSON: {error}.") from None
        return Drawn(
            samples=samples or self.samples([Example(Tokens([0], [IGNORE]))]),
            steps=[list(map(int, each)) for each in steps],
            epoch=prompts.epoch,
            ends_epoch=prompts.ends_epoch,
            metrics={name: float(value) for name, value in rollouts.metrics.items()},
            completions=lines,
            state=state,
        )

    def _with_references(self, samples: list[Sample]) -> list[Sample]:
        if self.reference is None or REFERENCE in samples[0].sequences[0].token_values:
            return samples
        return with_references(samples, self.reference(samples))


def mean_metrics(batches: Sequence[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """The mean of each metric over the batches that have a number for it, by their sizes."""
    means = {}
    for name in dict.fromkeys(name for _, metrics in batches for name in metrics):
        known = [(each[name], size) for size, each in batches if not math.isnan(each.get(name, math.nan))]
        values, sizes = zip(*known or [(math.nan, 1)], strict=True)
        means[name] = float(np.average(values, weights=sizes))
    return means
