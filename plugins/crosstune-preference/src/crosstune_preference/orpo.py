"""Odds ratio preference optimisation (Hong et al., 2024)."""

from typing import Any

from crosstune import Outputs, option, options
from crosstune_preference.base import PreferenceConfig, PreferenceTrainer, log_sigmoid, reward_metrics


@options
class ORPOConfig(PreferenceConfig):
    """ORPO"""

    beta: float = option(default=0.1, help="The weight of the odds ratio; the paper's lambda.", at_least=0)


class ORPOTrainer(PreferenceTrainer):
    """Fine-tunes on the chosen answer, and lowers the odds of the rejected one. It needs no reference."""

    config_class = ORPOConfig

    def loss(self, outputs: Outputs, xp: Any) -> Any:
        beta, means = self.config.beta, outputs.mean(outputs.logprobs)
        # An answer that has become certain in fp32 would have infinite odds.
        log_odds = means - xp.log(-xp.expm1(xp.clip(means, max=-1e-7)))
        (chosen, rejected), (chosen_odds, rejected_odds) = outputs.members(means), outputs.members(log_odds)
        losses = -chosen - beta * log_sigmoid(chosen_odds - rejected_odds, xp)
        return losses, {"nll_loss": -chosen, **reward_metrics(beta * chosen, beta * rejected)}
