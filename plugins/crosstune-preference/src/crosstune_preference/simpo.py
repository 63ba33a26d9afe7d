"""SimPO (Meng et al., 2024): the reward is an answer's mean log-probability, so there is no reference."""

from typing import Any

from crosstune import Outputs, option, options
from crosstune_preference.base import PreferenceConfig, PreferenceTrainer, log_sigmoid, reward_metrics


@options
class SimPOConfig(PreferenceConfig):
    """SimPO"""

    beta: float = option(default=2.0, help="The scale of the reward.", above=0)
    simpo_gamma: float = option(default=0.5, help="The margin to reach between the rewards.", at_least=0)


class SimPOTrainer(PreferenceTrainer):
    config_class = SimPOConfig

    def loss(self, outputs: Outputs, xp: Any) -> Any:
        chosen, rejected = outputs.members(self.config.beta * outputs.mean(outputs.logprobs))
        losses = -log_sigmoid(chosen - rejected - self.config.simpo_gamma, xp)
        return losses, reward_metrics(chosen, rejected)
