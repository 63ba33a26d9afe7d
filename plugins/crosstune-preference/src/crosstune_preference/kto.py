"""KTO (Ethayarajh et al., 2024): learns from single answers that are labelled good or bad.

Its KL term scores each step's answers against other prompts of the step, before the update. An online trainer
is given a whole step and the model, so this is one, although it samples nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import attrs
import numpy as np

from crosstune import (
    Chat,
    Completion,
    Example,
    Learner,
    OnlineTrainer,
    Outputs,
    Prompts,
    Rollouts,
    RowEncoder,
    Text,
    Tokens,
    TrainerConfig,
    UserError,
    option,
    options,
)
from crosstune.compat import Difference, ForeignKeys, Ignored
from crosstune_preference.base import PreferenceConfig, sigmoid
from crosstune_preference.pairs import Row
from crosstune_preference.unpaired import read_rated

IGNORE = -100


@options
class KTOConfig(PreferenceConfig):
    """KTO"""

    beta: float = option(default=0.1, help="Higher keeps the model nearer to the reference.", above=0)
    loss_type: Literal["kto", "apo_zero_unpaired"] = option(
        default="kto", help="apo_zero_unpaired is kto without its KL term."
    )
    desirable_weight: float = option(default=1.0, help="The weight of a good answer's loss.", at_least=0)
    undesirable_weight: float = option(default=1.0, help="The weight of a bad answer's loss.", at_least=0)

    foreign_keys: ClassVar[ForeignKeys] = ForeignKeys(
        rules={"train_sampling_strategy": Ignored("`shuffle` sets the order, and the KL term suits any")},
        defaults={"trl": [Difference("learning_rate", "2e-5 (2e-4 with LoRA)", "1e-6 in TRL's KTOConfig")]},
    )

    def __attrs_post_init__(self) -> None:
        for key in ("packing", "eval_packing", "split_turns"):
            if getattr(self, key):
                raise UserError(f"KTO takes one answer from each row, so it has no `{key}`. Remove that.")
        if not (self.completion_only_loss and self.assistant_only_loss):
            raise UserError(
                "KTO judges the answer alone. Leave `completion_only_loss` and `assistant_only_loss` true."
            )


class KTOTrainer(OnlineTrainer):
    """Raises a good answer's log-ratio to the reference above the step's KL, and lowers a bad one's below."""

    config_class = KTOConfig
    unit = "sample"
    needs_reference = True
    _encoder: RowEncoder | None = None

    def configure(self, rows: Iterator[Row], model_config: Any) -> TrainerConfig:
        if self.config.loss_type == "kto" and self.config.batch_size < 2:
            raise UserError(
                "KTO's KL term pairs each prompt with another answer of its step, so `batch_size` must be at "
                "least 2. Raise it, or set `loss_type: apo_zero_unpaired`."
            )
        self._encoder = None
        return super().configure(rows, model_config)

    def transform(self, row: Row) -> Example | None:
        """The part of a row that must fit in `max_length`: all of it, unless its answer may be cut."""
        whole = self.config.overlong != "truncate"
        match content := read_rated(row).contents[0]:
            case Completion(prompt, answer):
                content = Text(prompt + answer if whole else prompt)
            case Chat(messages) if not whole:
                content = attrs.evolve(content, messages=messages[: content.prompt_messages])
            case Tokens() if not whole:
                content = Tokens(_prompt(content))
        return Example(content)

    def fingerprint_parts(self) -> list[Any]:
        return [self.config.overlong]

    def rollout(self, learner: Learner, prompts: Prompts) -> Rollouts:
        self._encoder = self._encoder or RowEncoder(learner, read_rated)
        examples = self._encoder.encode(prompts)
        if self.config.loss_type != "kto":
            return Rollouts([example.with_values(kl=0.0) for example in examples])
        kl = self._kl(learner, [example.contents[0] for example in examples])
        return Rollouts([example.with_values(kl=kl) for example in examples], metrics={"kl": kl})

    def loss(self, outputs: Outputs, xp: Any) -> Any:
        config, good = self.config, outputs["desirable"] != 0
        log_ratios = outputs.sum(outputs.logprobs - outputs.reference_logprobs)
        gains = config.beta * (log_ratios - outputs["kl"])
        losses = xp.where(
            good,
            config.desirable_weight * sigmoid(-gains, xp),
            config.undesirable_weight * sigmoid(gains, xp),
        )
        sides = xp.astype(xp.stack([good, ~good], axis=1), xp.float32)
        return losses, {"shares": sides, "rewards": config.beta * log_ratios[:, None] * sides}

    def summarize(self, means: Mapping[str, Any]) -> Mapping[str, Any]:
        """Each side's mean reward, where there is an answer of that side."""
        sides = zip(("reward_chosen", "reward_rejected"), means["rewards"], means["shares"], strict=True)
        rewards = {name: total / share for name, total, share in sides if share}
        if len(rewards) == 2:
            rewards["reward_margin"] = rewards["reward_chosen"] - rewards["reward_rejected"]
        return rewards

    def _kl(self, learner: Learner, sequences: Sequence[Any]) -> float:
        """The mean log-ratio, or 0 if that is less, of each prompt with the answer of the row before it."""
        crossed = [
            Example(_crossed(asked, sequences[index - 1], self.config.max_length))
            for index, asked in enumerate(sequences)
        ]
        scored = zip(learner.logprobs(crossed), learner.reference_logprobs(crossed), strict=True)
        return max(0.0, float(np.mean([np.sum(now - was, dtype=float) for now, was in scored])))


def _answer(tokens: Tokens) -> slice:
    """From the first target to the last."""
    targets = np.flatnonzero(np.asarray(tokens.labels) != IGNORE)
    return slice(targets[0], targets[-1] + 1)


def _prompt(tokens: Tokens) -> Any:
    return np.asarray(tokens.input_ids)[: _answer(tokens).start]


def _crossed(asked: Tokens, answered: Tokens, max_length: int) -> Tokens:
    prompt, answer = _prompt(asked), _answer(answered)
    ids = np.concatenate([prompt, np.asarray(answered.input_ids)[answer]])
    labels = np.concatenate([np.full(len(prompt), IGNORE), np.asarray(answered.labels)[answer]])
    return Tokens(ids[:max_length], labels[:max_length])
