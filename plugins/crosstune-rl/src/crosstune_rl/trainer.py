"""GRPO (Shao et al., 2024) and RLOO (Ahmadian et al., 2024): replies to one prompt, each against the rest."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import attrs
import numpy as np

import crosstune
from crosstune import Chat, Example, Learner, OnlineTrainer, Outputs, Prompts, Rollouts, TrainerConfig
from crosstune_rl.advantages import Floats, group_relative, leave_one_out, scales, weighted
from crosstune_rl.config import GRPOConfig, RLOOConfig, resolved
from crosstune_rl.episodes import Episode, builtin_sampler, play, play_custom
from crosstune_rl.loss import policy_loss
from crosstune_rl.monitor import Monitor, completion_lines, rollout_metrics
from crosstune_rl.scoring import Scorer
from crosstune_rl.tools import Toolbox, function_of

logger = logging.getLogger(__name__)

_DATA = ("train_dataset", "eval_dataset", "processing_class", "reward_processing_classes")
_TRL_ORDER = ("model", "reward_funcs", "args", *_DATA, "callbacks")
_EASYDEL_ORDER = ("arguments", "model", "reward_funcs", *_DATA)
_CODE_KEYS = ("reward_funcs", "tools", "environment_factory", "rollout_func")
_BLANK = [{"role": "user", "content": ""}]


class GRPOTrainer(OnlineTrainer):
    """Takes its arguments as TRL's does, the model first, or as EasyDeL's does, the config first.

    For a `rollout_func`, it has `learner`, `processing_class` and the step's `seed`.
    """

    config_class: ClassVar[Any] = GRPOConfig
    unit = "sample"

    def __init__(self, *ordered: Any, **given: Any) -> None:
        names = _EASYDEL_ORDER if ordered and isinstance(ordered[0], TrainerConfig) else _TRL_ORDER
        given = dict(**dict(zip(names[: len(ordered)], ordered, strict=True)), **given)
        tokenizers = given.pop("reward_processing_classes", None)
        self._reward_tokenizers = tokenizers if isinstance(tokenizers, list | tuple) else [tokenizers]
        keys = {key: value for key in _CODE_KEYS if (value := given.pop(key, None)) is not None}
        super().__init__(**given)
        config = attrs.evolve(self.arguments, **keys)
        if config.dataset is None and config.environment_factory and config.max_steps:
            config = attrs.evolve(config, dataset=[{"prompt": _BLANK}] * 1024)
        self.arguments = self.config = config

    def configure(self, rows: Iterator[Mapping[str, Any]], model_config: Any) -> Any:
        config = resolved(self.config, self.arguments)
        at_once, self._group = config.generation_batch_size, config.num_generations
        self._evaluation_group = config.num_generations_eval or self._group
        self.prompts_per_rollout = at_once // self._group
        self.prompts_per_evaluation = max(1, at_once // self._evaluation_group)
        self.steps_per_rollout = at_once // config.batch_size * config.num_iterations
        self.max_new_tokens, self.temperature = config.max_completion_length, config.temperature
        self.needs_reference = config.beta > 0

        self._sampler = crosstune.build_component("sampler", config.sampler, offered={"config": config})
        self._custom = config.rollout_func and function_of(config.rollout_func, "rollout_func")
        self._toolbox, self._monitor = Toolbox(config), Monitor()
        self._scorer = Scorer(config, self._toolbox, self._reward_tokenizers)
        if not (self._custom or self.formatting_func):  # Either may add columns.
            self._scorer.check(rows, config)
        self._fresh, self._has_kl_term = self.steps_per_rollout == 1, config.beta and config.variant != "rloo"
        self._corrects = self._sampler is not builtin_sampler and config.vllm_importance_sampling_correction
        # Where every ratio is 1, the gradient is known beforehand, and the head needs only one pass.
        is_plain = type(self).loss is GRPOTrainer.loss and not (self._has_kl_term or self._corrects)
        if self._fresh and is_plain:
            self.loss = crosstune.linear_loss(partial(self.loss))  # type: ignore[method-assign]
        if config.variant == "bnpo":
            logger.info("bnpo divides by the tokens of a whole step here. TRL's does so in each micro-batch.")
        return config

    def transform(self, row: Mapping[str, Any]) -> Example | None:
        """With an environment, a row needs no prompt: `reset` gives it."""
        is_blank = self.config.environment_factory and not (row.get("prompt") or row.get("messages"))
        example = Example(Chat(_BLANK)) if is_blank else super().transform(row)
        return example and Example(self._toolbox.shown(example.contents[0], row))

    def fingerprint_parts(self) -> list[Any]:
        return [self._toolbox.schemas, self._toolbox.has_environments]

    def rollout(self, learner: Learner, prompts: Prompts) -> Rollouts:
        self.learner, self.processing_class, self.seed = learner, learner.tokenizer, prompts.seed
        config, group = self.config, self._group if prompts.training else self._evaluation_group
        prompts = prompts.repeated(group)
        if self._custom:
            played = play_custom(learner, prompts, lambda asked: self._custom(asked, self))
        else:
            played = play(learner, prompts, self._sampler, self._toolbox)
        scores, metrics, extra = self._scorer.score(learner, prompts, played)
        self._toolbox.close(played.sessions, prompts.rows)

        episodes = played.each
        for each in episodes:
            each.learned = not (config.mask_truncated_completions and each.truncated)
        lengths = np.array([sum(each.own) if each.learned else 0 for each in episodes])
        advantages = self._advantages(scores.reshape(-1, group, scores.shape[1]), episodes, metrics).ravel()
        if not self._has_kl_term:  # Then no advantage means no loss.
            for index in np.flatnonzero(advantages == 0):
                episodes[index].learned = False
        if not self._fresh and "old" not in episodes[0].values:
            self._note_old_logprobs(episodes)
        # A step gets whole groups where they fit, so that it computes each prompt once.
        parts = config.generation_batch_size // config.batch_size if prompts.training else 1
        steps = [part.tolist() for part in np.array_split(np.arange(len(episodes)), parts)]
        triples = zip(episodes, advantages, scales(lengths, steps, config), strict=True)

        rewards, total = (
            dict(zip(self._scorer.names, scores.T, strict=True)),
            weighted(scores, self._scorer.weights),
        )
        metrics |= learner.on_main(lambda: rollout_metrics(played, rewards, total, group, prompts.training))
        lines = (
            completion_lines(prompts, episodes, rewards, advantages, extra) if config.log_completions else ()
        )
        return Rollouts(
            [Example(each.tokens(), advantage=advantage, scale=scale) for each, advantage, scale in triples],
            steps=steps * config.num_iterations,
            metrics=metrics,
            completions=lines,
            state=self._monitor.watch(prompts, total, advantages, lengths),
        )

    def loss(self, outputs: Outputs, xp: Any) -> Any:
        return policy_loss(outputs, xp, self.config, fresh=self._fresh, corrects=self._corrects)

    def summarize(self, means: Mapping[str, Any]) -> Mapping[str, Any]:
        """Means over the tokens that were computed, if any were."""
        names = [name for name in means if name not in ("loss", "tokens")] if means["tokens"] else []
        metrics = {name: means[name] / means["tokens"] for name in names}
        self._monitor.watch_sampler(metrics.get("sampling/out_of_bounds", 0))
        return metrics

    def _advantages(self, scores: Floats, episodes: list[Episode], metrics: dict[str, float]) -> Floats:
        return group_relative(scores, self._scorer.weights, self.config)

    def _note_old_logprobs(self, episodes: list[Episode]) -> None:
        """The sampler's, unless its rounding would pass for a change of the policy, and be clipped."""
        if self._sampler is builtin_sampler and not self._custom and self.config.precision == "fp32":
            for each in episodes:
                each.values["old"] = each.values["sampled"]
        else:
            _note(episodes, "old", self.learner.logprobs)


class RLOOTrainer(GRPOTrainer):
    """A reply's baseline is the mean of the others, its KL comes off its reward, and it has one ratio."""

    config_class = RLOOConfig

    def _advantages(self, scores: Floats, episodes: list[Episode], metrics: dict[str, float]) -> Floats:
        config = self.config
        rewards = np.clip(weighted(scores, self._scorer.weights), *config.reward_clip_range or (None, np.inf))
        if config.beta:
            # Not the sampler's: where the KL is truly 0, Adam would make a full step of their rounding.
            old = _note(episodes, "old", self.learner.logprobs)
            reference = _note(episodes, "reference_logprobs", self.learner.reference_logprobs)
            kl = np.array([np.sum(now - was, dtype=float) for now, was in zip(old, reference, strict=True)])
            rewards -= config.beta * kl.reshape(rewards.shape)
            metrics["kl"] = kl.sum() / max(sum(map(len, old)), 1)
        return leave_one_out(rewards, normalize=config.normalize_advantages)


def _note(episodes: list[Episode], name: str, logprobs_of: Any) -> Any:
    found = logprobs_of(Example(each.tokens()) for each in episodes)
    for each, logprobs in zip(episodes, found, strict=True):
        each.values[name] = np.zeros(len(each.ids), np.float32)
        each.values[name][each.own if each.learned else []] = logprobs
    return found
