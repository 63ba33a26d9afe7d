"""The contract of a trainer that learns from the model's own replies."""

from typing import Any

from crosstune.data.examples import Chat, Example, Row, Text, Tokens
from crosstune.data.formats.rows import RowView
from crosstune.data.tokens.prompts import prompt_of_row
from crosstune.errors import UserError
from crosstune.run.learner import Learner
from crosstune.run.rollouts import Online, Prompts, Rollouts
from crosstune.trainers.base import Trainer


class OnlineTrainer(Trainer):
    """Its dataset holds prompts. Subclass this, and write `rollout` and `loss`.

    `configure` may set these attributes, and `needs_reference`.
    """

    prompts_per_rollout: int | None = None
    """By default, `batch_size`."""
    prompts_per_evaluation: int | None = None
    """For each call of `rollout` in an evaluation. By default, as many as in training."""
    steps_per_rollout: int = 1
    max_new_tokens: int = 1
    """The room that a prompt must leave within `max_length`."""
    temperature: float = 1.0
    """What divides the logits, in all the log-probabilities that the loss and the learner give."""

    def transform(self, row: Row) -> Example | None:
        """The prompt of a row: a `Chat`, a `Text` or `Tokens`. By default, the row without its last reply."""
        prompt = prompt_of_row(row if isinstance(row, RowView) else RowView(row, {}))
        if isinstance(prompt, Chat):
            return Example(prompt)
        return Example(Text(prompt) if isinstance(prompt, str) else Tokens(prompt))

    def rollout(self, learner: Learner, prompts: Prompts) -> Rollouts:
        """Sample replies, and say what to learn from them. Every process calls it, and must agree."""
        raise NotImplementedError(f"{type(self).__name__} must define `rollout`.")

    def fingerprint_parts(self) -> list[Any]:
        return [] if type(self).transform is OnlineTrainer.transform else super().fingerprint_parts()

    def _online(self) -> Online:
        if self.config.packing or self.config.eval_packing:
            raise UserError(
                f"The trainer {self.config.trainer} learns from the replies that it samples, so `packing` "
                "has nothing to act on. Remove it: samples run end to end anyway."
            )
        prompts = self.prompts_per_rollout or self.config.batch_size
        return Online(
            rollout=self.rollout,
            prompts_per_rollout=prompts,
            prompts_per_evaluation=self.prompts_per_evaluation or prompts,
            steps_per_rollout=self.steps_per_rollout,
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
        )
