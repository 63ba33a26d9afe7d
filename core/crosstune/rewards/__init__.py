"""Rewards: functions with TRL's signature that score a model's replies."""

from crosstune.rewards.inputs import reward_columns, reward_inputs
from crosstune.rewards.scoring import Rewards

__all__ = ["Rewards", "reward_columns", "reward_inputs"]
