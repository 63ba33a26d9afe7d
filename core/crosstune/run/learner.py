"""The loaded model: a plan and an engine. Every command that computes starts from one."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from crosstune.backend.engine import Engine, LossScalingEngine, Tensor, Totals
from crosstune.backend.features import features, require_features
from crosstune.config.components import build_component
from crosstune.config.schema import changed
from crosstune.console import activity
from crosstune.data.chat.template import ChatTemplate
from crosstune.data.examples import Example, Message
from crosstune.data.feeds.feed import Feed
from crosstune.data.feeds.given import GivenRows
from crosstune.data.feeds.prefetch import prefetch
from crosstune.data.samples import Sample, Step, digest_of
from crosstune.data.tokens.follow_up import follow_up_ids
from crosstune.errors import DivergedError, UserError
from crosstune.layout.rounds import Collator, Layout, Round, total_weight
from crosstune.monitor.events import StepResult
from crosstune.registry import Registry
from crosstune.run.devices import Devices, explaining_memory
from crosstune.run.experts import balance_arguments, take_expert_metrics
from crosstune.run.images import expect_images, refuse_images
from crosstune.run.loss_scale import LossScale
from crosstune.run.online import Drawer, mean_metrics
from crosstune.run.options import TrainerConfig
from crosstune.run.output import Writer
from crosstune.run.plan import Plan, takes_features
from crosstune.run.processes import everywhere, on_all, on_main
from crosstune.run.reference import References, with_references
from crosstune.run.rollouts import Drawn
from crosstune.run.sampling import Sampler, SamplingOptions, prompt_tokens, stop_ids
from crosstune.run.whole_step import add_totals, step_values, with_values
from crosstune.sampling.responses import Respond
from crosstune.sampling.rollout import Reply
from crosstune.storage.base_digest import warn_of_changed_base
from crosstune.storage.store import Store, open_store

logger = logging.getLogger(__name__)

T = TypeVar("T")


@attrs.frozen
class Position:
    """The last step that the weights have taken."""

    step: int = 0
    data: Mapping[str, Any] = attrs.field(factory=dict)
    """Where the feed continues."""
    ends_epoch: bool = False
    drawn: Drawn = attrs.field(factory=Drawn)
    """What an online trainer's last rollouts have left for later steps."""


class Learner:
    """A model with its optimiser and its trainer's loss, on any backend. `crosstune.load` makes one.

    With several processes, each makes the same calls with the same arguments, and gets the same results.
    """

    def __init__(self, plan: Plan, devices: Devices, loaded: "Learner | None" = None) -> None:
        """Load the plan's model, unless `loaded` already holds it."""
        plan = attrs.evolve(plan, vision=loaded.plan.vision) if loaded else plan
        config, task, collator = plan.config, plan.task(), _collator(plan.config)
        require_features(config.backend, plan.needs)
        Registry.get_or_raise("optimizer", config.optim, backend=config.backend)
        _refuse_sharing(config, plan.why_no_trees)
        has_own_reference = task.objective.live_reference or plan.recipe.online
        stores_reference = plan.recipe.needs_reference and not has_own_reference
        if stores_reference and config.streaming and plan.data.train:
            raise UserError(
                f"The trainer {config.trainer} compares with the model as it was, whose log-probabilities "
                "are stored before step 1. A stream can't be read ahead: remove `streaming`, or train a new "
                "adapter with `lora_r`, whose reference is the base model."
            )
        with activity("Loading the model"), explaining_memory(config):
            if loaded is None and devices.cluster.rank == 0:
                warn_of_changed_base(plan.spec)
            self.engine: Engine = loaded.engine if loaded else devices.backend.load(task, devices.cluster)
        _refuse_sharing(config, self.engine.why_no_trees)
        if plan.vision:
            refuse_images(config.backend, self.engine, plan.encoder.images, plan.data)
        has_trees = "prefix_trees" in features(config.backend) and not self.engine.why_no_trees

        self.plan: Plan = plan
        self.devices, self.cluster = devices, devices.cluster
        self.layout = Layout(
            reading=plan.reading,
            collator=collator,
            micro_batch_tokens=self.engine.budget.micro_batch_tokens,
            stretch_tokens=self.engine.budget.stretch_tokens,
            replicas=self.cluster.replicas,
            share=config.share_prefixes if has_trees and not plan.why_no_trees else False,
            on_round=partial(expect_images, plan.vision, self.cluster),
        )
        if plan.recipe.online and config.micro_batch_tokens == "auto" and self.cluster.device_memory is None:
            self.layout = _sized_for_rollouts(self.layout)
        self.writer = Writer(plan, self.engine, self.cluster)
        self.sampler = Sampler(plan, self.engine, self.cluster)
        self.references = References() if stores_reference else None
        """The feeds' log-probabilities before training, if they are needed and there is no new adapter."""
        self.position = Position()
        self.updating = False
        """The weights and the optimiser's state may be partly changed, and so belong to no step."""
        self.results: Mapping[str, Any] = {}
        """For the model card, once a run has ended with these weights."""
        self._loss_scale = LossScale() if config.precision == "fp16" else None
        self._rows = GivenRows(config, plan.encoder)
        self._untrained: Learner | None = None
        self._initial: dict[str, Tensor] = {}
        """An online trainer's reference, where that is an adapter, or a model that has no name to load by."""
        swaps_weights = self.engine.adapter or plan.spec.native is not None
        if plan.recipe.online and plan.recipe.needs_reference and swaps_weights:
            self._initial = self._copy_of_weights()

    # What a user calls. The rest is the core's own, and may change.

    @property
    def config(self) -> TrainerConfig:
        """With every default filled in."""
        return self.plan.config

    @property
    def tokenizer(self) -> Any:
        return self.plan.tokenizer

    @property
    def model(self) -> Any:
        """The backend's native model."""
        return self.engine.native

    def step(self, rows: Iterable[Any], learning_rate: float | None = None) -> StepResult:
        """One update on exactly these rows. The rate is by default the config's, with no schedule."""
        began = time.perf_counter()
        rate = self.config.learning_rate
        if learning_rate is not None:
            rate = changed(self.config, learning_rate=learning_rate).learning_rate  # That checks its range.
        assert rate is not None
        with explaining_memory(self.config):
            samples = self._samples(rows)
            if online := self.plan.recipe.online:
                if online.steps_per_rollout > 1:
                    raise UserError(f"`step` takes one step, and this config draws {online}. Use `train`.")
                return self.update_online(iter([Step(samples)]), rate, [GivenRows.NAME])
            if self.references and not self._untrained:
                self._untrained = self._copy_for_reference()
            return self.update(Step(samples), self._rounds(samples), rate, began, [GivenRows.NAME])

    def evaluate(self, rows: Iterable[Any]) -> dict[str, float]:
        """`eval_loss` and the trainer's metrics on these rows, without dropout."""
        with explaining_memory(self.config):
            if self.plan.recipe.online:
                scores = self.score_online([Step(self._samples(rows))], [GivenRows.NAME])
            else:
                scores = self.score([self._rounds(self._samples(rows))])
        return {f"eval_{name}": value for name, value in scores.items()}

    def logprobs(self, rows: Iterable[Any]) -> list[Tensor]:
        """For each row, the log-probability of each of its targets, in order. Without dropout.

        An online trainer's rows have no targets, so it gives the `Example`s of its rollouts.
        """
        self.plan.spec.head.require_tokens("give log-probabilities of targets", "Use `evaluate`.")
        return self._by_row(
            self._drawer.samples(list(rows)) if self.plan.recipe.online else self._samples(rows)
        )

    def reference_logprobs(self, examples: Iterable[Example]) -> list[Tensor]:
        """As `logprobs`, from the model as it was loaded. For an online trainer that `needs_reference`."""
        if not (self.plan.recipe.online and self.plan.recipe.needs_reference):
            raise UserError("`reference_logprobs` is for an `OnlineTrainer` with `needs_reference = True`.")
        return self.predict_untrained(self._drawer.samples(list(examples)))

    def logits(self, rows: Iterable[Any]) -> list[Tensor]:
        """For each row, a classifier's logits [sequences, classes], or a tagger's [words, classes]."""
        if self.plan.spec.head.predicts_tokens:
            raise UserError("`logits` is for a classifier. A language model has `logprobs`.")
        return self._by_row(self._samples(rows))

    def sample(
        self,
        prompts: Iterable[Any],
        n: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        *,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
    ) -> list[list[Reply]]:
        """`n` replies for each prompt: messages, plain text, token ids, or a row without its last reply."""
        rules = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "stop": stop}
        rules |= {"max_new_tokens": max_new_tokens, "repetition_penalty": repetition_penalty}
        return [
            [turns[0] for turns in group] for group in self.converse(prompts, None, n=n, seed=seed, **rules)
        ]

    def converse(
        self, prompts: Iterable[Any], respond: Respond | None, *, n: int = 1, seed: int = 0, **rules: Any
    ) -> list[list[list[Reply]]]:
        """As `sample`, with its keywords, but each of a prompt's `n` rollouts is a list of turns.

        After a turn that stops, `respond` gives the ids that come before the next, or None if none follows.
        """
        options = SamplingOptions(**{"temperature": 1.0, **rules, "top_k": rules.get("top_k") or None})
        rollouts = self.sampler.rollouts(prompts, options, n=n, seed=seed, has_turns=respond is not None)
        turns = [each.turns for each in self.sampler.finished(rollouts, options, respond)]
        return [turns[at : at + n] for at in range(0, len(turns), n)]

    def encode_prompt(self, prompt: Any) -> list[int]:
        """The ids from which `sample` would start."""
        return prompt_tokens(self.plan, prompt)

    def encode_response(self, messages: Sequence[Message]) -> list[int]:
        """For `converse`, the ids that follow a turn: tools' results or the user's words, and the header."""
        return follow_up_ids(self._template, self.stop_ids, messages)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply."""
        return stop_ids(self.plan)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the main process alone. All get its result, which must be JSON, or its error."""
        return on_main(self.cluster, action)

    def save(self, output_dir: str | Path) -> None:
        """Write the model, or with LoRA the adapter, as `train` leaves it in its `output_dir`."""
        self.write(open_store(str(output_dir)))

    # What the core calls.

    def write(self, store: Store, repository: str | None = None) -> None:
        self.writer.model(
            store, self.position.step, self.results or {"steps": self.position.step}, repository
        )

    def under(self, plan: Plan) -> "Learner":
        """The same weights, to be scored as another plan says."""
        other = copy.copy(self)
        other.plan = plan
        return other

    def laid_out(self, steps: Iterable[Step], feed: Feed) -> Iterator[tuple[Step, list[Round]]]:
        """Each step with its rounds, prepared while the one before it runs."""

        def rounds(step: Step) -> list[Round]:
            return self.layout.rounds(
                self.references.attach(feed, step.samples) if self.references else step.samples
            )

        yield from prefetch((step, rounds(step)) for step in steps)

    def update(
        self,
        step: Step,
        rounds: list[Round],
        learning_rate: float,
        began: float,
        sources: Sequence[str],
        units: float | None = None,
        left: Drawn | None = None,
    ) -> StepResult:
        """Take one step. `sources` names where its samples came from, in case it isn't finite.

        An online step has `units` that aren't in its rounds, and rollouts that are `left` after it.
        """
        engine, number = self.engine, self.position.step + 1
        # Weigh the whole step first and divide once, so that its layout can't matter.
        weight = units or total_weight(rounds) or 1.0
        values = self._step_values(rounds)
        rounds = with_values(rounds, values)
        balance = balance_arguments(self.plan, engine, rounds, weight)
        totals, grad_norm, computed = self._descend(rounds, weight, learning_rate, balance)
        if applied := np.isfinite(totals["loss"]) and math.isfinite(grad_norm):
            self.position = Position(number, step.position, step.ends_epoch, left or Drawn())
        self.updating = False
        if not applied:
            error = self._diverged(rounds, values, float(totals["loss"]) / weight, grad_norm, sources)
            raise everywhere(self.cluster, error)

        of_experts = take_expert_metrics(totals, weight, balanced=bool(balance))
        metrics = self._summarize(totals, weight) | of_experts
        return StepResult(
            step=number,
            epoch=step.epoch,
            ends_epoch=step.ends_epoch,
            loss=metrics.pop("loss"),
            grad_norm=grad_norm,
            learning_rate=learning_rate,
            tokens=sum(sample.token_count for sample in step.samples),
            target_tokens=sum(sample.target_count for sample in step.samples),
            computed_tokens=computed,
            step_seconds=time.perf_counter() - began,
            metrics=metrics,
            position=step.position,
        )

    def update_online(
        self, prompts: Iterator[Step], learning_rate: float, sources: Sequence[str]
    ) -> StepResult:
        """Take one step on the rollouts that are left, or else on new ones for the next `prompts`."""
        began, drawn, position = time.perf_counter(), self.position.drawn, self.position.data
        if not drawn.steps:
            asked = next(prompts)
            drawn, position = self._drawer.draw(asked, sources, self.position.step, drawn), asked.position
        step, rounds, units = self._drawer.next_step(drawn, position)
        result = self.update(step, rounds, learning_rate, began, ["rollouts"], units, drawn.after_a_step())
        return attrs.evolve(
            result, metrics={**drawn.metrics, **result.metrics}, completions=drawn.completions
        )

    def score_online(self, prompts: Iterable[Step], sources: Sequence[str]) -> dict[str, float]:
        """The loss and the trainer's metrics, on new rollouts for each batch of prompts."""
        batches = []
        for batch, asked in enumerate(prompts):
            drawn = self._drawer.draw(asked, sources, self.position.step, self.position.drawn, batch=batch)
            _, rounds, units = self._drawer.next_step(drawn, {})
            batches.append((len(asked.samples), self.score([rounds], units or 1.0) | drawn.metrics))
        return mean_metrics(batches)

    def score(self, steps: Iterable[list[Round]], units: float | None = None) -> dict[str, float]:
        """The loss and the trainer's metrics, over all the units of these steps, or over so many."""
        totals: Totals = {}
        weight = 0.0
        for rounds in steps:
            weight += total_weight(rounds)
            add_totals(totals, self.engine, with_values(rounds, self._step_values(rounds)))
        return self._summarize(totals, units or weight)

    def predict(self, samples: Sequence[Sample]) -> list[Tensor]:
        """For each sample, its targets' log-probabilities [N] or its sequences' logits [S, classes]."""
        count = self.plan.spec.head.output_count
        found = {id(sample): np.empty(0, np.float32) for sample in samples}
        wanted = [sample for sample in samples if count(sample)]
        for each in self.layout.rounds(wanted) if wanted else ():
            for members, values in zip(each.samples, self.engine.predict(each.batches), strict=True):
                ends = np.cumsum(list(map(count, members)), dtype=int)
                found.update(zip(map(id, members), np.split(values, ends), strict=False))
        return [found[id(sample)] for sample in samples]

    def predict_untrained(self, samples: Sequence[Sample]) -> list[Tensor]:
        if not self.position.step:
            return self.predict(samples)
        if not self._initial:
            self._untrained = self._untrained or self._copy_for_reference()
            return self._untrained.predict(samples)
        current, self.updating = self._copy_of_weights(), True
        try:
            self.engine.load_weights(self._initial)
            return self.predict(samples)
        finally:
            self.engine.load_weights(current)
            self.updating = False

    def _step_values(self, rounds: list[Round]) -> dict[str, Tensor]:
        return step_values(self.engine, self.plan.recipe.objective, rounds, self.position.step)

    def _descend(
        self, rounds: list[Round], weight: float, learning_rate: float, balance: Mapping[str, Any]
    ) -> tuple[Totals, float, int]:
        """The step's totals, gradient norm and computed tokens. This leaves `updating` set."""
        engine, scaling = self.engine, self._loss_scale
        computed, scale = 0, (scaling.value if scaling else 1) / weight
        for index, each in enumerate(rounds):
            seed = _dropout_seed(self.config.seed, self.position.step + 1, index)
            last = each is rounds[-1]
            computed += engine.accumulate(each.batches, scale=scale, seed=seed, last=last, **balance)

        self.updating = True
        if not scaling:
            return *engine.update(learning_rate), computed
        totals, grad_norm = cast(LossScalingEngine, engine).update(learning_rate, scaling.value)
        if np.isfinite(totals["loss"]) and not math.isfinite(grad_norm) and scaling.halve():
            self.updating = False
            return self._descend(rounds, weight, learning_rate, balance)
        scaling.count_step()
        return totals, grad_norm, computed

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.config.chat_template_kwargs)

    @property
    def _drawer(self) -> Drawer:
        recipe = self.plan.recipe
        assert recipe.online is not None
        return Drawer(
            plan=self.plan,
            online=recipe.online,
            cluster=self.cluster,
            layout=self.layout,
            rollout=partial(recipe.online.rollout, self),
            reference=self.predict_untrained if recipe.needs_reference else None,
        )

    def _by_row(self, samples: list[Sample]) -> list[Tensor]:
        by_row: dict[int, list[Tensor]] = {}
        with explaining_memory(self.config):
            for sample, values in zip(samples, self.predict(samples), strict=True):
                by_row.setdefault(sample.row, []).append(values)
        return [np.concatenate(by_row[row]) for row in sorted(by_row)]

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: np.array(tensor) for name, tensor in self.engine.weights()}

    def _samples(self, rows: Iterable[Any]) -> list[Sample]:
        samples: list[Sample] = []

        def read() -> str:
            samples.extend(self._rows.samples(rows))
            return digest_of(samples)

        if len(set(on_all(self.cluster, read))) > 1:
            raise UserError(
                "The processes gave different rows. Give each all of them: the learner divides them."
            )
        return samples

    def _rounds(self, samples: list[Sample]) -> list[Round]:
        if self.references:
            samples = with_references(samples, (self._untrained or self).predict(samples))
        return self.layout.rounds(samples)

    def _copy_for_reference(self) -> "Learner":
        """Rows that come one step at a time can't be scored before training, as a feed's are."""
        advice = "A new adapter (`lora_r`) needs no copy."
        if self.plan.spec.native is not None:
            raise UserError(
                f"The reference needs a second copy of the model, so give `model` by name. {advice}"
            )
        logger.info("A second copy of the model is held, as the reference. %s", advice)
        return Learner(self.plan, self.devices)

    def _summarize(self, totals: Totals, weight: float) -> dict[str, float]:
        means = {name: np.asarray(total, np.float64) / weight for name, total in totals.items()}
        metrics = self.plan.recipe.summarize(means)
        return {"loss": float(means["loss"]), **{name: float(value) for name, value in metrics.items()}}

    def _diverged(
        self, rounds: list[Round], values: dict[str, Tensor], loss: float, norm: float, sources: Sequence[str]
    ) -> DivergedError:
        def is_bad(sample: Sample) -> bool:
            alone = with_values(self.layout.rounds([sample]), values)
            return not all(np.isfinite(self.engine.evaluate(each.batches)["loss"]) for each in alone)

        samples = [sample for each in rounds for members in each.samples for sample in members]
        culprits = [sample for sample in samples if is_bad(sample)]
        rows: dict[str, set[int]] = {}
        for sample in culprits or samples:
            rows.setdefault(sources[sample.source], set()).add(sample.row)
        named = "; ".join(f"{name}: {', '.join(map(str, sorted(found)))}" for name, found in rows.items())
        return DivergedError(
            f"Step {self.position.step + 1} is not finite (loss {loss}, gradient norm {norm}), so it was not "
            f"applied. {'These rows give it' if culprits else 'Its rows are'}, counting from 0: {named}. "
            "Look at them with `crosstune inspect`, lower `learning_rate`, or try `precision: fp32`.",
            suspect_step=self.position.step,
        )


def _dropout_seed(*numbers: int) -> int:
    """It follows from the step, so a resumed run needs no stored generator."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)


def _collator(config: TrainerConfig) -> Collator:
    shapes = config.collator is not None and not takes_features(config.collator, config.backend)
    if not shapes and not Registry.exists("collator", "default", backend=config.backend):
        return lambda batch: batch
    collator: Collator = build_component("collator", config.collator if shapes else "default", config.backend)
    return collator


def _sized_for_rollouts(layout: Layout) -> Layout:
    """Rollouts fill any micro-batch, and its size sets the peak memory. Only long prompts are worth more."""
    return attrs.evolve(layout, micro_batch_tokens=layout.micro_batch_tokens // 4, worthwhile_stretch=1.3)


def _refuse_sharing(config: TrainerConfig, reason: str | None) -> None:
    if config.share_prefixes is True and reason:
        raise UserError(f"`share_prefixes: true` can't work here: {reason}. Set it to auto.")
